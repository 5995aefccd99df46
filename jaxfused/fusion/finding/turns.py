"""Orders a jaxpr's equations in turns: each has some of the model, and then some of the optimizer.

A plain step has one turn and then its logging. A GAN's has two, since the generator's gradient
needs the new discriminator.
"""

from collections.abc import Set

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


def _fused(
    scope: Scope, steps: list[Step], outvars: list[Atom], around: Jaxpr, route: Route
) -> Equation:
    """One equation for some steps. Each of the `outvars` that it has at hand becomes a result.

    So a kernel can also store what XLA would copy, such as the gradient that Adan keeps.
    """
    made, own = dict.fromkeys(v for step in steps for v in step.results), set(steps)
    operands = dict.fromkeys(v for step in steps for v in step.operands if v not in made)
    inner = [v for v in made if not own.issuperset(scope.users[v])]
    results = list(inner)
    for i, v in enumerate(outvars):
        if editing.variables([v]) and (v in made or (v in operands and size(v) > 1)):
            (outvars[i],) = editing.fresh([v])
            inner.append(v)
            results.append(outvars[i])
    eqns = [step.eqn for step in steps]
    jaxpr, route = primitive.agree(editing.outline(eqns, list(operands), inner, around), route)
    params = {"jaxpr": jaxpr, "route": route}
    return eqns[-1].replace(list(operands), results, primitive.fused_p, params, jaxpr.effects)


def fuse(
    scope: Scope, members: Set[Step], around: Jaxpr, route: Route
) -> tuple[list[Equation], list[Atom]]:
    """The new equations and results of a jaxpr."""
    eqns, outvars = list[Equation](), list(scope.outvars)
    for kept, fused in _turns(scope, members):
        eqns += (step.eqn for step in kept)
        if any(step.arrays for step in fused):
            eqns.append(_fused(scope, fused, outvars, around, route))
        else:
            eqns += (step.eqn for step in fused)
    return eqns, outvars
