"""Leads XLA to update each layer of an unrolled model once the backward pass has left it.

XLA tries three schedules, and keeps the one with the lowest estimate of memory. The greedy one
makes all gradients before any launch, since it counts what a launch writes in place as new. So does
the estimate, whose peak is therefore the launch of the largest leaf. If that is a large embedding,
it hides the gradients: all schedules tie, and the greedy one wins.

Three things set that right, and none of them runs on the device:

- The launches wait for each other in the order of their gradients. So the schedule that follows
  operands in their order is the one that we want.
- A weight is overwritten only after a gradient that follows its last read. XLA would otherwise copy
  each weight whose launch comes before the backward pass has multiplied by it.
- A decoy breaks the tie. Schedules that would hold the gradients allocate it before the largest
  launch, and the one that we want after it.

Where no launch hides the gradients XLA is left alone. It finds a good schedule, and with these
barriers it can miss that, depending on which products its autotuner has fused.
"""

import collections
import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from jaxfused._types import Atom, Jaxpr, Operand
from jaxfused.fusion.lowering.arrivals import is_inlined_by_xla
from jaxfused.fusion.planning import pipeline, shards
from jaxfused.fusion.planning.cuts import AT_THE_START, Arrival
from jaxfused.fusion.planning.graph import Value
from jaxfused.fusion.planning.plan import Plan
from jaxfused.internals import jaxprs
from jaxfused.internals.surroundings import Level, Surroundings

# It must outweigh what waits for the step's end, such as logits for a metric, and it may take room.
_MOST_DECOY_BYTES = 2**27

Tie = Sequence[Value]  # Whatever reads one of these is to wait for all.


@dataclasses.dataclass(frozen=True)
class Order:
    first: Sequence[Tie]  # Before any launch.
    chain: Mapping[Value, Tie]  # Each after the launch that stores its key.
    largest: Value | None  # The result that waits for the decoy.


FREE = Order([], {}, None)


class _Flat:
    """The program around a fused function as XLA sees it, with a new object for each value."""

    def __init__(self, around: Surroundings) -> None:
        levels = around.levels
        # A loop or a branch is scheduled apart from what is around it.
        apart = (i + 1 for i, (_, eqn) in enumerate(levels[:-1]) if not is_inlined_by_xla(eqn))
        first = max(apart, default=0)
        self.operands: list[object] = []  # Of the fused function.
        self.operations: list[tuple[set[object], list[object]]] = []  # The others, with results.
        self._walk(levels[first].jaxpr, [], levels[first:])

    def _walk(self, jaxpr: Jaxpr, inputs: Sequence[object], path: Sequence[Level]) -> list[object]:
        found: dict[Atom, object] = collections.defaultdict(object)
        found.update(zip(reversed(jaxpr.invars), reversed(inputs), strict=False))

        def read(atoms: Iterable[Atom]) -> list[object]:
            return [None if isinstance(x, core.Literal) else found[x] for x in atoms]

        for eqn in jaxpr.eqns:
            operands, results = read(eqn.invars), read(eqn.outvars)
            if path and eqn is path[0].eqn:
                if len(path) == 1:
                    self.operands = operands
                else:
                    results = self._walk(path[1].jaxpr, operands, path[1:])
            elif is_inlined_by_xla(eqn):
                results = self._walk(jaxprs.bodies(eqn)[0], operands, ())
            else:
                self.operations.append((set(operands) - {None}, results))
            found.update(zip(eqn.outvars, results, strict=False))
        return read(jaxpr.outvars)

    def reads(self, watched: Iterable[object]) -> tuple[Mapping[object, int], Mapping[object, int]]:
        """The operations that read each watched value, and those of them that lead to each value.

        Both are sets of bits. XLA folds a cast or a transpose into what reads it, so whatever is
        made from a watched value alone stands for that value.
        """
        source, count = {x: x for x in watched}, 0
        readers: dict[object, int] = collections.defaultdict(int)
        before: dict[object, int] = collections.defaultdict(int)
        for operands, results in self.operations:
            bits, sources = 0, [source[x] for x in operands if x in source]
            if sources:
                bits, count = 1 << count, count + 1
            for x in sources:
                readers[x] |= bits
            for x in operands:
                bits |= before[x]
            before.update(dict.fromkeys(results, bits))
            if len(sources) == len(operands) == 1:
                for x in results:
                    source.setdefault(x, sources[0])
        return readers, before


def _after_reads(around: Surroundings, plan: Plan, arrivals: Sequence[Arrival]) -> list[Tie]:
    """Gradients, each with the operands whose reads elsewhere it is the first to follow.

    There are none if an operand has a reader that no gradient follows, such as a logged norm.
    """
    flat, inputs = _Flat(around), plan.graph.inputs
    loaded = {v for launch in plan.launches for column in launch.arrays for v in column}
    numbers = sorted((i for i, v in enumerate(inputs) if v in loaded), key=arrivals.__getitem__)
    operands = {inputs[i]: flat.operands[i] for i in numbers}
    readers, before = flat.reads(operands.values())
    gradients = {v: before[x] for v, x in operands.items() if before[x]}
    waiting: dict[Value, list[Value]] = collections.defaultdict(list)
    for value, operand in operands.items():
        if needed := readers[operand]:
            later = next((v for v, bits in gradients.items() if bits & needed == needed), None)
            if later is None:
                return []
            waiting[later].append(value)
    return [[later, *values] for later, values in waiting.items()]


def _chain(plan: Plan) -> dict[Value, Tie]:
    """With several stages there is none, since depth first one would end before the next began."""
    if sum(bool(stage.launches) for stage in pipeline.stages(plan)) > 1:
        return {}
    # XLA visits operands in order, and is to meet the earlier launch before the later's gradient.
    pairs = itertools.pairwise(x for x in plan.launches if x.stores and x.arrays)
    return {a.stores[0][0]: [a.stores[0][0], b.arrays[0][0]] for a, b in pairs}


def _hides_gradients(plan: Plan, arrivals: Sequence[Arrival]) -> bool:
    """Whether one launch writes as many bytes as all other launches' gradients have.

    Where a `scan` makes most gradients, no order frees them early, and ours would keep the
    gradient of the logits through the loop.
    """
    loaded = {v for launch in plan.launches for column in launch.arrays for v in column}
    pairs = zip(plan.graph.inputs, arrivals, strict=True)
    late = {v: x for v, x in pairs if v in loaded and x != AT_THE_START}
    if 2 * _local_bytes(v for v, x in late.items() if x.is_stack) > _local_bytes(late):
        return False
    largest = max(plan.launches, key=lambda x: _local_bytes(itertools.chain(*x.stores)))
    others = set(late).difference(*largest.arrays)
    return _local_bytes(itertools.chain(*largest.stores)) >= _local_bytes(others)


def find(around: Surroundings, plan: Plan, arrivals: Sequence[Arrival]) -> Order:
    """For the equation that is being lowered."""
    if not any(stage.is_cut for stage in plan.stages) or not _hides_gradients(plan, arrivals):
        return FREE
    if not (first := _after_reads(around, plan, arrivals)):
        return FREE
    stored = {v for launch in plan.launches for column in launch.stores for v in column}
    results = (v for v in plan.graph.outputs if v in stored)
    return Order(first, _chain(plan), max(results, key=_local_size, default=None))


def _local_size(value: Value) -> int:
    return value.size // shards.count(value.sharding)


def _local_bytes(values: Iterable[Value]) -> int:
    return sum(_local_size(v) * v.dtype.itemsize for v in values)


def after_decoy(array: jax.Array, value: Value, chained: Sequence[Operand]) -> jax.Array:
    """The array of a value, once it has waited for a buffer that is never written or read."""
    # At a byte an element, the greedy schedule finds it cheaper than the value's launch.
    decoy = lax.empty((min(_local_size(value), _MOST_DECOY_BYTES),), jnp.uint8)
    # The third schedule starts with the operand that has most behind it, and so runs up a chain
    # from its end, making all gradients first. With the chain behind it, the decoy is first too.
    decoy, _ = lax.optimization_barrier((decoy, chained))
    for _ in range(2):  # XLA drops what only one barrier uses.
        array, _ = lax.optimization_barrier((array, decoy))
    return array
