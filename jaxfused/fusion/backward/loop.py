"""Traces a step anew, with the work on each layer inside the passes of its backward `scan`."""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from jaxfused import _intrinsics
from jaxfused._types import Atom, Equation, Jaxpr, Operand, PyTree
from jaxfused.fusion import primitive
from jaxfused.fusion.backward import layers, program
from jaxfused.fusion.backward.flow import Flow, Part, Step
from jaxfused.fusion.finding import casts, roles
from jaxfused.fusion.route import Route
from jaxfused.internals import editing, jaxprs


def _run(
    steps: Sequence[Step], parts: dict[Part, Operand], count: int, number: jax.Array
) -> dict[Part, Operand]:
    """Adds one layer's results to its `parts`, and returns its shares of folds."""
    shares: dict[Part, Operand] = {}
    for eqn, split in steps:
        pairs = zip(eqn.invars, split.operands, strict=True)
        operands = [parts[v, axis] if editing.is_variable(v) else v.val for v, axis in pairs]
        results = layers.on_one(eqn, operands, split=split, layers=count, number=number)
        made = zip(zip(eqn.outvars, split.results, strict=True), results, strict=True)
        (shares if split.is_fold else parts).update(made)
    return shares


def _model_and_optimizer(steps: Sequence[Step]) -> tuple[list[Step], list[Step]]:
    """What the backward pass does to a stack stays on XLA, but for the cast that ends it."""
    model, optimizer, read = list[Step](), list[Step](), set[Atom]()
    for eqn, split in reversed(steps):
        is_model = roles.is_model(eqn) and not casts.widens(eqn) and not split.is_fold
        if is_model or not read.isdisjoint(eqn.outvars):
            read.update(editing.variables(eqn.invars))
            model.append((eqn, split))
        else:
            optimizer.append((eqn, split))
    return model[::-1], optimizer[::-1]


def _joined(parts: jax.Array, whole: Atom, axis: int) -> jax.Array:
    return jnp.moveaxis(parts, 0, axis).reshape(whole.aval.shape)


class _Pass:
    """One run of the loop. Only the last carries the stacks that it writes."""

    def __init__(self, flow: Flow, values: program.Values, number: int, route: Route) -> None:
        self._flow, self._values, self._route = flow, values, route
        stored = flow.stored if number == flow.passes - 1 else {}
        self._new = [(v, flow.axis[v]) for v in stored]
        self._old: list[Part] = [(old, flow.axis[v]) for v, old in stored.items()]
        self._collected = [part for part, turn in flow.collected.items() if turn == number]
        self._recipe = flow.recipe([*self._new, *self._collected])
        self._operands = program.scan_operands(flow.scan, flow.scan.invars)
        self._results = program.scan_results(flow.scan, flow.scan.outvars)
        self._is_first = number == 0
        # Such as the gradient of a scan's activations. That of a frozen leaf is not used.
        others = (v for v in self._results.stacks if v in flow.used and v not in flow.axis)
        self._others = list(others) if self._is_first else []

    def _part(self, whole: Operand, axis: int | None, number: jax.Array) -> Operand:
        return whole if axis is None else _intrinsics.layer(whole, number, axis, self._flow.layers)

    def _wholes(self, parts: Iterable[Part], old: Sequence[Operand]) -> dict[Part, Operand]:
        stacks = dict(zip(self._old, old, strict=True))
        return {x: stacks[x] if x in stacks else self._values[x[0]] for x in parts}

    def _layer(
        self, gradients: Sequence[Operand], old: Sequence[Operand], number: jax.Array
    ) -> tuple[list[Operand], list[Operand]]:
        """The new stacks, and the parts to collect."""
        recipe, count = self._recipe, self._flow.layers
        model, optimizer = _model_and_optimizer(recipe.steps)
        pairs = (zip(eqn.invars, split.operands, strict=True) for eqn, split in model)
        read = {(v, axis) for v, axis in itertools.chain(*pairs) if editing.is_variable(v)}
        early = self._wholes(filter(read.__contains__, recipe.operands), old)
        copies = [self._part(x, axis, number) for (_, axis), x in early.items()]
        if not read.isdisjoint(self._old):
            copies, old = program.barrier((copies, old))
        parts = dict(zip([*recipe.gradients, *early], [*gradients, *copies], strict=True))
        _run(model, parts, count, number)
        wholes = self._wholes([*self._old, *recipe.operands], old)

        def work(number: jax.Array, *operands: Operand) -> list[Operand]:
            stacks = dict(zip(wholes, operands, strict=False))
            own = dict(zip(parts, operands[len(stacks) :], strict=True))
            own |= {x: self._part(stacks[x], x[1], number) for x in recipe.operands}
            own |= _run(optimizer, own, count, number)
            pairs = zip(self._old, self._new, strict=True)
            new = [_intrinsics.with_layer(stacks[a], number, own[b], b[1]) for a, b in pairs]
            return new + [own[part] for part in self._collected]

        operands = number, *wholes.values(), *parts.values()
        results = primitive.as_function(jax.make_jaxpr(work)(*operands), self._route)(*operands)
        return results[: len(old)], results[len(old) :]

    def _body(self, carried: PyTree, number: jax.Array) -> tuple[PyTree, PyTree]:
        (carry, old), scan = carried, self._flow.scan
        stacks = self._wholes(((v, 0) for v in self._operands.stacks), old)
        items = (self._part(stacks[v, 0], 0, number) for v in self._operands.stacks)
        items = (lax.squeeze(x, (0,)) for x in items)
        backward = core.jaxpr_as_fun(*jaxprs.called(scan))
        results = backward(*self._values.read(self._operands.consts), *carry, *items)
        _, carry, made = program.scan_results(scan, results)
        by_stack = dict(zip(self._results.stacks, made, strict=True))
        gradients = [by_stack[v] for v, _ in self._recipe.gradients]
        others = [by_stack[v] for v in self._others]
        # All reads of a weight must end before it is overwritten, or XLA copies its whole stack.
        carry, gradients, others, old = program.barrier((carry, gradients, others, old))
        new, parts = self._layer([lax.expand_dims(x, (0,)) for x in gradients], old, number)
        return (carry, new), (parts, others)

    def run(self, earlier: list[Operand]) -> None:
        """The `earlier` values are made first."""
        flow, values, params = self._flow, self._values, self._flow.scan.params
        start = values.read(self._operands.carry), values.read(v for v, _ in self._old)
        with editing.named_as(flow.scan):
            start, _ = program.barrier((start, earlier))
            numbers = lax.iota(jnp.int32, flow.layers)
            (carry, new), (parts, others) = lax.scan(
                self._body, start, numbers, reverse=params["reverse"], unroll=params["unroll"]
            )
        if self._is_first:
            values.update(zip(self._results.carry, carry, strict=True))
            values.update(zip(self._others, others, strict=True))
        for (v, axis), x in zip(self._collected, parts, strict=True):
            if axis is None:
                values[v] = layers.FOLDS[flow.maker[v].primitive.name](x, 0).astype(x.dtype)
            else:
                values[v] = _joined(x, v, axis)
        values.update(zip((v for v, _ in self._new), new, strict=True))


def _reads_of_old_stacks(flow: Flow, eqns: Sequence[Equation], jaxpr: Jaxpr) -> list[Atom]:
    """Such as a logged norm of the parameters. XLA copies them if that might come later."""
    large, outputs = set(flow.stored.values()), set(editing.variables(jaxpr.outvars))
    ends: list[Atom] = []
    for eqn in eqns:
        if not roles.is_model(eqn) and not large.isdisjoint(editing.variables(eqn.invars)):
            large.update(v for v in eqn.outvars if program.is_large(v))
            ends += (v for v in eqn.outvars if v in outputs or not program.is_large(v))
    return ends


def with_updates_inside(closed: Jaxpr, flow: Flow, route: Route) -> Jaxpr:
    if flow.passes > 1 and jaxprs.has_effects(flow.scan):
        raise program.refusal(program.EFFECT_TWICE)
    route = dataclasses.replace(route, layers=flow.layers, passes=flow.passes)

    def step(*args: Operand) -> list[Operand]:
        values, done = program.Values.of(closed, args), list[Equation]()
        for number in range(flow.passes + 1):
            for eqn in flow.whole:
                # An array that the loop makes by layer is made whole too, if that is possible.
                is_optional = not flow.axis.keys().isdisjoint(eqn.outvars)
                is_possible = values.keys() >= set(editing.variables(eqn.invars))
                if flow.waits(eqn) == number and (is_possible or not is_optional):
                    values.run(eqn)
                    done.append(eqn)
            if number < flow.passes:
                earlier = _reads_of_old_stacks(flow, done, closed.jaxpr)
                _Pass(flow, values, number, route).run(values.read(earlier))
        return values.read(closed.jaxpr.outvars)

    return program.traced(step, closed)
