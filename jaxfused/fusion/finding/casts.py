"""Gives the optimizer the cast that ends a backward pass, so that kernels load 16-bit gradients."""

from collections.abc import Container

from jaxfused._types import Atom, Equation, Jaxpr
from jaxfused.fusion.finding.roles import Content
from jaxfused.fusion.finding.scope import Scope, Step
from jaxfused.internals import editing, jaxprs
from jaxfused.pallas.multi_tensor import ops

_CALLS = ("jit", "remat2", "closed_call")


def widens(eqn: Equation) -> bool:
    if eqn.primitive.name != "convert_element_type":
        return False
    narrow, wide = eqn.invars[0].aval.dtype, eqn.outvars[0].aval.dtype
    return narrow in ops.FLOATS and narrow.itemsize < wide.itemsize


@editing.cache
def _without_casts(
    called: Jaxpr, wanted: tuple[int, ...]
) -> tuple[Jaxpr | None, dict[int, Equation]]:
    """The jaxpr with what its `wanted` results were cast from, and those casts by position."""
    jaxpr = jaxprs.opened(called)
    outvars = list(jaxpr.outvars)
    results = {i: outvars[i] for i in wanted if editing.is_variable(outvars[i])}
    inner = set(results.values())
    eqns = [x for eqn in jaxpr.eqns for x in _peeled(eqn, inner)]
    cast_to = {eqn.outvars[0]: eqn for eqn in eqns if widens(eqn)}
    casts = {i: cast_to[v] for i, v in results.items() if v in cast_to}
    for i, cast in casts.items():
        (outvars[i],) = cast.invars
    eqns = editing.live(eqns, outvars)
    return editing.replace(called, eqns=eqns, outvars=outvars) if casts else None, casts


def _peeled(eqn: Equation, wanted: Container[Atom]) -> list[Equation]:
    """An equation and then, if it is a call, the casts that made its `wanted` results inside it."""
    positions = tuple(i for i, v in enumerate(eqn.outvars) if v in wanted)
    if eqn.primitive.name not in _CALLS or not positions:
        return [eqn]
    body, casts = _without_casts(*jaxprs.called(eqn), positions)
    results, after = list(eqn.outvars), []
    for i, cast in casts.items():
        (results[i],) = editing.fresh(cast.invars)
        after.append(cast.replace(invars=[results[i]], outvars=[eqn.outvars[i]]))
    return [editing.calling(eqn, [body]).replace(outvars=results), *after]


def absorb(scope: Scope, members: set[Step]) -> Scope:
    """The scope with those casts outside their calls. It adds them to the `members`."""
    read = {v for step in members for v in step.operands} - scope.outputs
    wanted = {v for v in read if members.issuperset(scope.users[v])}
    steps: list[Step] = []
    for step in scope.steps:
        if Content.BACKWARD_PASS in step.content:
            step.eqn, *casts = _peeled(step.eqn, wanted)
            own = [step, *map(Step, casts)]
            members.update(x for x in own if widens(x.eqn) and x.results[0] in wanted)
            steps += own
        else:
            steps.append(step)
    return Scope(steps, scope.outvars, scope.traits)
