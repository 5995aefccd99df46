"""Orders a jaxpr's equations in turns: each has some of the model, and then some of the optimizer.

A plain step has one turn and then its logging. A GAN's has two, since the generator's gradient
needs the new discriminator.
"""

from collections.abc import Set

from jaxfused.fusion.finding.roles import Content, size
from jaxfused.fusion.finding.scope import Scope, Step


def find(scope: Scope, members: Set[Step]) -> list[tuple[list[Step], list[Step]]]:
    """Of each turn, the equations that stay as they are and those that are fused."""
    turn: dict[Step, int] = {}
    last_effect = 0
    for step in scope.steps:
        waits = (turn[x] + (x in members and step not in members) for x in scope.makers_for(step))
        turn[step] = max(waits, default=0)
        if Content.EFFECT in step.content:
            turn[step] = last_effect = max(turn[step], last_effect)
    # `b1 * m` could be done at once, but would then be stored until its gradient is there.
    for step in reversed(scope.steps):
        users = list(scope.users_of(step))
        is_inner = step in members and scope.outputs.isdisjoint(step.results)
        is_unary = len({v for v in step.operands if size(v) > 1}) <= 1
        if is_inner and is_unary and users and all(user in members for user in users):
            turn[step] = min(turn[user] for user in users)
    turns: list[tuple[list[Step], list[Step]]] = [([], []) for _ in range(max(turn.values()) + 1)]
    for step in scope.steps:
        turns[turn[step]][step in members].append(step)
    return turns
