"""Applies the rewrites to a step, and to the loops, branches and `shard_map`s that hold one."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
from jax.extend import core

from jaxfused._types import Equation, Jaxpr, Operand
from jaxfused.fusion.backward import leftovers, loop, program, stacks, unrolled
from jaxfused.fusion.backward.flatten import Flattener
from jaxfused.fusion.backward.flow import Flow
from jaxfused.fusion.finding import roles
from jaxfused.fusion.route import Route
from jaxfused.internals import editing, jaxprs


def _refuse_accumulation(eqn: Equation) -> None:
    """Unlike a loop over microbatches, one of whole steps carries what its model reads."""
    (body,) = jaxprs.bodies(eqn)
    carry = body.invars[-len(body.outvars) :]
    if eqn.primitive.name == "scan":
        carry = program.scan_operands(eqn, body.invars).carry
    model = (x for x in body.eqns if roles.Content.DERIVATIVE in roles.content(x))
    read = program.ancestors(body.eqns, (v for x in model for v in x.invars))
    carries_parameters = any(program.is_large(v) and v in read for v in carry)
    if any(map(program.is_large, eqn.outvars)) and not carries_parameters:
        raise program.refusal(
            f"a `{eqn.primitive.name}` takes gradients and updates no parameter, as in a sum over "
            "microbatches."
        )


class _Mover:
    def __init__(self, route: Route) -> None:
        self.route, self.has_changed = route, False

    def _nested(self, eqn: Equation, operands: list[Operand]) -> Sequence[Operand]:
        name, called = eqn.primitive.name, jaxprs.called(eqn)
        if name == "shard_map":  # Its body can be traced only inside one.
            names, are_checked = jaxprs.manual_axes(eqn)
            return jax.shard_map(
                lambda *args: tuple(core.jaxpr_as_fun(self.moved(called[0]))(*args)),
                mesh=eqn.params["mesh"],
                in_specs=eqn.params["in_specs"],
                out_specs=eqn.params["out_specs"],
                axis_names=names,
                check_vma=are_checked,
            )(*operands)
        if name in ("scan", "while"):
            _refuse_accumulation(eqn)
        if called:
            eqn = editing.calling(eqn, list(map(self.moved, called)))
        return jaxprs.bind(eqn, operands)

    def moved(self, jaxpr: Jaxpr) -> Jaxpr:
        flatten = Flattener(self._nested)
        flat = program.traced(functools.partial(flatten, jaxpr), jaxpr)
        asked = (x for x in ("pallas", "xla") if x in flatten.implementations)
        implementation = self.route.implementation or next(asked, None)
        self.route, moved = dataclasses.replace(self.route, implementation=implementation), 0
        while found := stacks.first(flat.jaxpr):
            flat = loop.with_updates_inside(flat, Flow(flat.jaxpr, *found), self.route)
            self.has_changed, moved = True, moved + sum(map(roles.size, found[1]))
        whole = leftovers.gradients(flat.jaxpr)
        leftovers.check(flat.jaxpr, whole, moved)
        is_mostly_unrolled = leftovers.beside_the_largest(whole) > moved
        if is_mostly_unrolled and (twice := unrolled.with_second_pass(flat)):
            self.route, self.has_changed = dataclasses.replace(self.route, passes=2), True
            return twice
        return flat


def into_backward_pass(closed: Jaxpr, route: Route) -> tuple[Jaxpr, Route]:
    """The step and its route. Unrolled layers that wait for nothing need no change."""
    mover = _Mover(route)
    moved = mover.moved(closed)
    return (moved, mover.route) if mover.has_changed else (closed, route)
