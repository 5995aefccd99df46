"""Puts each optimizer of a train step, at whatever depth, into a fused function of its own."""

from collections.abc import Callable, Iterator, Sequence, Set
from typing import Any, NamedTuple

from jax.extend import core

from jaxfused._types import Atom, Equation, Jaxpr
from jaxfused.fusion import primitive, report
from jaxfused.fusion.finding import casts, members, roles, turns
from jaxfused.fusion.finding.roles import NO_TRAIT, UPDATED, Content, Role, Trait
from jaxfused.fusion.finding.scope import Scope, Step
from jaxfused.fusion.planning import census
from jaxfused.fusion.route import Route
from jaxfused.internals import editing, jaxprs

_MORE_THAN_AN_OPTIMIZER = roles.FIXED | Content.PRODUCT | Content.SCOPE


class _Found(NamedTuple):
    fused: Jaxpr | None  # None if the jaxpr has no optimizer.
    traits: list[Trait]  # Of its results.


def _search_bodies(
    step: Step, operands: Sequence[Trait], route: Route
) -> tuple[Equation, list[Trait]]:
    """The equation with the optimizers in its bodies fused, and the traits of its results."""
    eqn, is_loop = step.eqn, step.eqn.primitive.name in ("scan", "while")
    inputs = operands[len(operands) - len(jaxprs.bodies(eqn)[0].invars) :]
    inputs = tuple(x | Trait.CARRIED if is_loop else x for x in inputs)
    found = [_search(body, inputs, route, may_inline=True) for body in editing.called(eqn)]
    traits = list(map(roles.union, zip(*(x.traits for x in found), strict=True)))
    # Products in a loop that takes no gradient are layers, a rollout or Muon's iteration.
    has_layers = Content.PRODUCT in step.content and Content.BACKWARD_PASS not in step.content
    if (is_loop and has_layers) or all(x.fused is None for x in found):
        return eqn, [x & Trait.GRADIENT for x in traits] if is_loop else traits
    return editing.calling(eqn, [x.fused for x in found]), traits


def _read_by_kernel_work(steps: Sequence[Step]) -> Iterator[Atom]:
    return (v for x in steps if x.role is Role.ONE_PASS for v in x.operands if roles.size(v) > 1)


def _read(
    jaxpr: Jaxpr, inputs: Sequence[Trait], route: Route, may_inline: bool
) -> tuple[Scope, bool]:
    """A jaxpr with all that is nested in it searched, and whether that had an optimizer."""
    traits = dict(zip(jaxpr.invars, inputs, strict=True))
    traits.update(dict.fromkeys(jaxpr.constvars, Trait.CARRIED))
    todo = list(map(Step, reversed(editing.live(jaxpr.eqns, jaxpr.outvars))))
    continued, renamed = set(_read_by_kernel_work(todo)), dict[Atom, Atom]()
    steps, has_optimizer = [], False
    while todo:
        step = todo.pop()
        if not renamed.keys().isdisjoint(step.operands):
            step = Step(step.eqn.replace(invars=editing.rename(step.eqn.invars, renamed)))
        eqn = step.eqn
        if eqn.primitive is report.missed_p and eqn.params["cause"] == report.EFFECTS:
            renamed[eqn.outvars[0]] = eqn.invars[0]  # Here an effect costs an optimizer nothing.
            continue
        operands = [NO_TRAIT if isinstance(v, core.Literal) else traits[v] for v in eqn.invars]
        if step.role is Role.NESTED or (step.role is Role.ONE_PASS and step.content):
            step.eqn, results = _search_bodies(step, operands, route)
        else:
            results = roles.traits_of_results(eqn, step.role, operands)
        goes_on = step.eqn is not eqn and not continued.isdisjoint(eqn.outvars)
        if goes_on and may_inline and editing.is_plain_jit(eqn):
            # An optimizer that goes on after its `jit` must become one function with the rest.
            eqns, stand_ins = editing.inline(eqn)
            renamed |= stand_ins
            todo += (inner := list(map(Step, reversed(eqns))))
            continued.update(_read_by_kernel_work(inner))
            continued.update(editing.variables([stand_ins[v] for v in continued & {*stand_ins}]))
        else:
            has_optimizer |= step.eqn is not eqn
            traits.update(zip(eqn.outvars, results, strict=True))
            steps.append(step)
    return Scope(steps, editing.rename(jaxpr.outvars, renamed), traits), has_optimizer


def _fused(scope: Scope, steps: list[Step], around: Jaxpr, route: Route) -> list[Equation]:
    """One equation for the optimizer's steps of a turn, unless they work on scalars alone."""
    eqns, own = [step.eqn for step in steps], set(steps)
    if not any(step.arrays for step in steps):
        return eqns
    made = (v for step in steps for v in step.results)
    wanted = {v for v in made if v in scope.outputs or not own.issuperset(scope.users[v])}
    jaxpr, operands, results = editing.outline(eqns, wanted, around)
    jaxpr, route = primitive.agree(jaxpr, route)
    params = {"jaxpr": jaxpr, "route": route}
    return [eqns[-1].replace(operands, results, primitive.fused_p, params, jaxpr.effects)]


def _equations(scope: Scope, chosen: Set[Step], around: Jaxpr, route: Route) -> Iterator[Equation]:
    for kept, fused in turns.find(scope, chosen):
        yield from (step.eqn for step in kept)
        yield from _fused(scope, fused, around, route)


# Outside `jit`, a nested `jit` would be compiled at each call if its jaxpr were new.
@editing.cache
def _search(called: Jaxpr, inputs: Sequence[Trait], route: Route, *, may_inline: bool) -> _Found:
    jaxpr = jaxprs.opened(called)
    scope, has_optimizer = _read(jaxpr, inputs, route, may_inline)
    traits = list(map(scope.trait, scope.outvars))
    if chosen := members.find(scope):
        scope = casts.absorb(scope, chosen)
    elif not has_optimizer:
        return _Found(None, traits)
    eqns = list(_equations(scope, chosen, jaxpr, route))
    return _Found(editing.replace(called, eqns=eqns, outvars=scope.outvars), traits)


def _with_optimizers_fused(closed: Jaxpr, route: Route) -> Jaxpr | None:
    # In a function that takes no gradient, any argument may be one.
    takes_gradients = Content.BACKWARD_PASS in roles.held_by(closed.jaxpr)
    inputs = (Trait.CARRIED if takes_gradients else UPDATED,) * len(closed.in_avals)
    return _search(closed, inputs, route, may_inline=jaxprs.is_staging()).fused


def as_function(closed: Jaxpr, route: Route) -> Callable[..., list[Any]]:
    """A traced function with its optimizers fused or, if it can hold no model, fused as a whole."""
    held = roles.held_by(closed.jaxpr)
    if not held & _MORE_THAN_AN_OPTIMIZER:
        return primitive.as_function(closed, route)
    if route.implementation is not None:
        closed = primitive.impose(closed, route.implementation)
    if (fused := _with_optimizers_fused(closed, route)) is not None:
        return core.jaxpr_as_fun(fused)
    if not held & roles.FIXED and (route.is_forced or Content.PRODUCT not in held):
        return primitive.as_function(closed, route)
    run = core.jaxpr_as_fun(closed)
    return lambda *args: report.mark_missed(run(*args), route, report.NO_OPTIMIZER)


def _fused_functions(jaxpr: Jaxpr) -> Iterator[Jaxpr]:
    for eqn in editing.live(jaxpr.eqns, jaxpr.outvars):
        if eqn.primitive is primitive.fused_p:
            yield eqn.params["jaxpr"]
        elif roles.role(eqn, roles.content(eqn)) is not Role.MODEL:
            yield from (x for body in jaxprs.bodies(eqn) for x in _fused_functions(body))


def count_parameters(closed: Jaxpr) -> int:
    """That a step updates, with whichever optimizers."""
    optimizers = [closed]
    if roles.held_by(closed.jaxpr) & _MORE_THAN_AN_OPTIMIZER:
        fused = _with_optimizers_fused(closed, Route(None))
        optimizers = [] if fused is None else list(_fused_functions(fused.jaxpr))
    return sum(census.count(primitive.impose(jaxpr, None)) for jaxpr in optimizers)
