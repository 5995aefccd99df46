"""Puts each optimizer of a train step, at whatever depth, into a fused function of its own."""

import collections
import enum
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from jax.extend import core

from jaxfused._types import Atom, Equation, Jaxpr
from jaxfused.fusion import primitive, report
from jaxfused.fusion.finding import branches, casts, members, roles, turns
from jaxfused.fusion.finding.roles import NO_TRAIT, UPDATED, Content, Role, Trait
from jaxfused.fusion.finding.scope import Scope, Step
from jaxfused.fusion.planning import census
from jaxfused.fusion.route import Route
from jaxfused.internals import editing, jaxprs

_MORE_THAN_AN_OPTIMIZER = roles.FIXED | Content.PRODUCT | Content.SCOPE


class _Place(enum.Enum):
    """Of a jaxpr."""

    EAGER = enum.auto()  # It runs one equation at a time, so its `jit`s must stay.
    LOOP = enum.auto()
    OTHER = enum.auto()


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
    place = _Place.LOOP if is_loop else _Place.OTHER
    found = [_search(body, inputs, route, place) for body in jaxprs.called(eqn)]
    traits = list(map(roles.union, zip(*(x.traits for x in found), strict=True)))
    # Products in a loop that takes no derivative are layers, a rollout or Muon's iteration.
    has_layers = Content.PRODUCT in step.content and Content.DERIVATIVE not in step.content
    if (is_loop and has_layers) or all(x.fused is None for x in found):
        return eqn, [x & Trait.GRADIENT for x in traits] if is_loop else traits
    return editing.calling(eqn, [x.fused for x in found]), traits


class _Reader:
    """Goes through a jaxpr, finds each value's traits, and searches what is nested in it."""

    def __init__(self, jaxpr: Jaxpr, inputs: Sequence[Trait], route: Route, place: _Place) -> None:
        self._route, self._place, self._outvars = route, place, jaxpr.outvars
        self._traits = dict(zip(jaxpr.invars, inputs, strict=True))
        self._traits.update(dict.fromkeys(jaxpr.constvars, Trait.CARRIED))
        self._stand_ins: dict[Atom, Atom] = {}
        # None stands for the jaxpr's results.
        self._users: dict[Atom, list[Step | None]] = collections.defaultdict(list)
        self._users.update((v, [None]) for v in editing.variables(jaxpr.outvars))
        self._todo: list[Step] = []  # The next is last.
        self._moved: set[Step] = set()
        self._steps: list[Step] = []
        self._ends_a_backward_pass = False
        self.has_nested_optimizer = False
        self._read_next(editing.live(jaxpr.eqns, jaxpr.outvars))

    def scope(self) -> Scope:
        while self._todo:
            if (step := self._todo.pop()) not in self._moved:
                self._read(self._resolved(step))
        return Scope(self._steps, editing.resolve(self._outvars, self._stand_ins), self._traits)

    def _read_next(self, eqns: Sequence[Equation]) -> None:
        for step in map(Step, reversed(eqns)):
            self._todo.append(step)
            for v in step.operands:
                self._users[v].append(step)

    def _replace(self, old: Atom, new: Atom) -> None:
        self._stand_ins[old] = new
        if editing.is_variable(new):
            self._users[new] += self._users[old]

    def _resolved(self, step: Step) -> Step:
        if self._stand_ins and not self._stand_ins.keys().isdisjoint(step.operands):
            step.eqn = step.eqn.replace(editing.resolve(step.eqn.invars, self._stand_ins))
        return step

    def _read(self, step: Step) -> None:
        eqn = step.eqn
        if report.marks_an_effect(eqn):
            self._replace(eqn.outvars[0], eqn.invars[0])
            return
        operands = [self._traits[v] if editing.is_variable(v) else NO_TRAIT for v in eqn.invars]
        if step.role is Role.NESTED or (step.role is Role.ONE_PASS and step.content):
            step.eqn, results = _search_bodies(step, operands, self._route)
        else:
            results = roles.traits_of_results(eqn, step.role, operands)
        if step.eqn is not eqn:
            # An optimizer that goes on afterwards must become one function with the rest.
            if self._extend(eqn) if eqn.primitive.name == "cond" else self._inline(eqn):
                return
            self.has_nested_optimizer = True
        if self._ends_a_backward_pass and roles.is_zeros(eqn):
            results = [Trait.GRADIENT]  # Of a parameter that the loss does not read.
        else:
            self._ends_a_backward_pass = Content.BACKWARD_PASS in step.content
        self._traits.update(zip(eqn.outvars, results, strict=True))
        self._steps.append(step)

    def _followers(self, value: Atom) -> Iterator[Step]:
        while len(users := self._users[value]) == 1 and users[0]:
            if not branches.can_follow(self._resolved(users[0]), value, self._traits):
                return
            yield users[0]
            (value,) = users[0].results

    def _extend(self, cond: Equation) -> bool:
        if moved := [step for v in cond.outvars for step in self._followers(v)]:
            self._moved.update(moved)
            self._read_next([branches.extended(cond, moved)])
        return bool(moved)

    def _inline(self, call: Equation) -> bool:
        users = (x for v in call.outvars if roles.size(v) > 1 for x in self._users[v])
        goes_on = any(x and x.role is Role.ONE_PASS for x in users)
        if not goes_on or self._place is _Place.EAGER or not editing.is_plain_jit(call):
            return False
        eqns, results = editing.inline(call)
        self._read_next(eqns)
        for old, new in zip(call.outvars, results, strict=True):
            self._replace(old, new)
        return True


# Outside `jit`, a nested `jit` would be compiled at each call if its jaxpr were new.
@editing.cache
def _search(called: Jaxpr, inputs: Sequence[Trait], route: Route, place: _Place) -> _Found:
    jaxpr = jaxprs.opened(called)
    scope = (reader := _Reader(jaxpr, inputs, route, place)).scope()
    traits = list(map(scope.trait, scope.outvars))
    if chosen := members.find(scope, in_loop=place is _Place.LOOP):
        scope = casts.absorb(scope, chosen)
    elif not reader.has_nested_optimizer:
        return _Found(None, traits)
    eqns, outvars = turns.fuse(scope, chosen, jaxpr, route)
    return _Found(editing.replace(called, eqns=eqns, outvars=outvars), traits)


def _with_optimizers_fused(closed: Jaxpr, route: Route) -> Jaxpr | None:
    # In a function that takes no gradient, any argument may be one.
    takes_gradients = Content.BACKWARD_PASS in roles.held_by(closed.jaxpr)
    inputs = (Trait.CARRIED if takes_gradients else UPDATED,) * len(closed.in_avals)
    place = _Place.OTHER if jaxprs.is_staging() else _Place.EAGER
    return _search(closed, inputs, route, place).fused


def as_function(closed: Jaxpr, route: Route) -> Callable[..., list[Any]]:
    """A traced function with its optimizers fused or, if it can hold no model, fused as a whole."""
    held = roles.held_by(closed.jaxpr)
    if not held & _MORE_THAN_AN_OPTIMIZER:
        return primitive.as_function(closed, route)
    if route.implementation is not None:
        closed = primitive.impose(closed, route.implementation)
    if (fused := _with_optimizers_fused(closed, route)) is not None:
        return core.jaxpr_as_fun(fused)
    # With no optimizer, work beside a product is on activations. It gets kernels only on request.
    if not held & roles.FIXED and (route.is_forced or Content.PRODUCT not in held):
        return primitive.as_function(closed, route)
    run = core.jaxpr_as_fun(closed)
    if primitive.updates_layers(closed):
        return run
    return lambda *args: report.mark_missed(run(*args), route, report.NO_OPTIMIZER)


def _fused_functions(jaxpr: Jaxpr) -> Iterator[tuple[Jaxpr, int]]:
    """Each with the number of layers on which it runs."""
    for eqn in editing.live(jaxpr.eqns, jaxpr.outvars):
        if eqn.primitive is primitive.fused_p:
            yield eqn.params["jaxpr"], eqn.params["route"].layers
        else:
            is_model = roles.role(eqn, roles.content(eqn)) is Role.MODEL
            found = (x for body in jaxprs.bodies(eqn) for x in _fused_functions(body))
            yield from (x for x in found if not is_model or x[1] > 1)


def count_parameters(closed: Jaxpr) -> int:
    """That a step updates, with whichever optimizers."""
    optimizers = [(closed, 1)]
    if roles.held_by(closed.jaxpr) & _MORE_THAN_AN_OPTIMIZER:
        fused = _with_optimizers_fused(closed, Route(None))
        has_optimizer = fused or primitive.updates_layers(closed)
        optimizers = list(_fused_functions((fused or closed).jaxpr)) if has_optimizer else []
    return sum(census.count(primitive.impose(x, None)) * layers for x, layers in optimizers)
