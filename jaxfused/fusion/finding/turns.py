"""Orders a jaxpr's equations in turns: each has some of the model, and then some of the optimizer.

A plain step has one turn and then its logging. A GAN's has two, since the generator's gradient
needs the new discriminator.
"""

import math
from collections.abc import Container, Set

from jaxfused._types import Atom, Equation, Jaxpr
from jaxfused.fusion import primitive
from jaxfused.fusion.finding.roles import Content, size
from jaxfused.fusion.finding.scope import Scope, Step
from jaxfused.fusion.route import Route
from jaxfused.internals import editing


def _turns(scope: Scope, members: Set[Step]) -> list[tuple[list[Step], list[Step]]]:
    """Of each turn, the equations that stay as they are and those that are fused."""
    turn: dict[Step, int] = {}
    last_effect = 0
    for step in scope.steps:
        waits = (turn[x] + (x in members and step not in members) for x in scope.makers_for(step))
        turn[step] = max(waits, default=0)
        if Content.EFFECT in step.content:
            turn[step] = last_effect = max(turn[step], last_effect)
    uniform = {v for x in members if all(size(v) <= 1 for v in x.operands) for v in x.results}
    # `b1 * m` could be done at once, but would then be stored until its gradient is there.
    for step in reversed(scope.steps):
        users = list(scope.users_of(step))
        is_inner = step in members and scope.outputs.isdisjoint(step.results)
        is_unary = len({v for v in step.operands if size(v) > 1} - uniform) <= 1
        if is_inner and is_unary and users and all(user in members for user in users):
            turn[step] = min(turn[user] for user in users)
    turns: list[tuple[list[Step], list[Step]]] = [([], []) for _ in range(max(turn.values()) + 1)]
    for step in scope.steps:
        turns[turn[step]][step in members].append(step)
    return turns


class _Places(dict[Atom, float]):
    """For each array, the position of the argument that it is a new value of.

    Where JAX leaves the aliasing to XLA, a launch pairs its results with its operands in order. Any
    other order than the arguments' would put a moment into a parameter's buffer, and cost a copy.
    """

    def __missing__(self, _: Atom) -> float:
        return math.inf

    def follow(self, steps: list[Step], results: Container[Atom]) -> None:
        """A parameter's new value reads the new moments too, but those have taken their places."""
        taken = {math.inf}
        for step in steps:
            result, *others = step.results
            alike = {self[v] for v in step.operands if size(v) == size(result)}
            if not others and (free := alike - taken):
                self[result] = min(free)
                if result in results:
                    taken.add(self[result])


def _interface(
    scope: Scope, steps: list[Step], outvars: list[Atom], places: _Places
) -> tuple[list[Atom], list[Atom], list[Atom]]:
    """The operands of some steps, and their results inside and outside the fused function.

    Each of the `outvars` that they have at hand is replaced by a result. So a kernel can also store
    what XLA would copy, such as the gradient that Adan keeps.
    """
    made, own = dict.fromkeys(v for step in steps for v in step.results), set(steps)
    operands = dict.fromkeys(v for step in steps for v in step.operands if v not in made)
    inside = [v for v in made if not own.issuperset(scope.users[v])]
    places.follow(steps, {*inside, *scope.outputs})
    inside.sort(key=places.__getitem__)
    outside = list(inside)
    for i, v in enumerate(outvars):
        if editing.is_variable(v) and (v in made or (v in operands and size(v) > 1)):
            (outvars[i],) = editing.fresh([v])
            inside.append(v)
            outside.append(outvars[i])
    return sorted(operands, key=places.__getitem__), inside, outside


def fuse(
    scope: Scope, members: Set[Step], around: Jaxpr, route: Route
) -> tuple[list[Equation], list[Atom]]:
    """The new equations and results of a jaxpr."""
    eqns, outvars = list[Equation](), list(scope.outvars)
    places = _Places((v, i) for i, v in enumerate(around.invars))
    for kept, fused in _turns(scope, members):
        eqns += (step.eqn for step in kept)
        own = [step.eqn for step in fused]
        if any(step.arrays for step in fused):
            operands, inside, outside = _interface(scope, fused, outvars, places)
            jaxpr, agreed = primitive.agree(editing.outline(own, operands, inside, around), route)
            params = {"jaxpr": jaxpr, "route": agreed}
            own = [own[-1].replace(operands, outside, primitive.fused_p, params, jaxpr.effects)]
        eqns += own
    return eqns, outvars
