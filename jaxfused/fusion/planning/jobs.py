"""Splits one stage's work into jobs: all that is computed, element by element, for one leaf."""

from collections.abc import Container, Hashable, Sequence
from typing import NamedTuple

from jax.sharding import NamedSharding

from jaxfused.fusion.planning import shards
from jaxfused.fusion.planning.classify import fold_of
from jaxfused.fusion.planning.graph import Node, UnionFind, Value
from jaxfused.pallas.multi_tensor import ops
from jaxfused.pallas.multi_tensor.program import Instruction, Reduction

# Work that shares an array shares a job, up to this many arrays. Past it registers would spill,
# as when one array enters the update of every leaf.
MAX_ARRAYS = 24


class Sink(NamedTuple):
    """An output of a stage: an array to store or, if `total` is given, to fold into that node."""

    value: Value
    total: Node | None = None


class Job(NamedTuple):
    """One leaf's work as a program over numbered registers, and the values that they stand for."""

    arrays: list[Value]
    scalars: list[Value]
    instructions: tuple[Instruction, ...]
    stores: dict[Value, int]
    reductions: list[tuple[Node, Reduction]]
    sharding: NamedSharding | None
    position_scalars: int  # They follow the others. See `shards.position_scalars`.
    group: int
    grouped: frozenset[int]


def _walk(roots: Sequence[Value], stored: Container[Value]) -> tuple[list[Value], list[Value]]:
    """The operands that the roots come from, and the values between, each after its inputs.

    The order follows the expressions' structure alone, so equal work gives equal programs.
    """
    operands, computed, seen = [], [], set()
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        value, finished = stack.pop()
        if finished:
            computed.append(value)
        elif value not in seen:
            seen.add(value)
            if value.node is not None and value.is_mapped and value not in stored:
                stack.append((value, True))
                stack.extend((v, False) for v in reversed(value.node.inputs))
            else:
                operands.append(value)
    return operands, computed


def reads(sink: Sink, stored: Container[Value]) -> list[Value]:
    """The arrays in memory that a sink is computed from."""
    return [v for v in _walk([sink.value], stored)[0] if v.is_array]


def split(sinks: Sequence[Sink], stored: Container[Value], leaves: UnionFind) -> list[Job]:
    """A job for each set of sinks that read the same shards. `stored` is what earlier stages wrote.

    The sums over one leaf share a job too, so that its next job waits for a single launch.
    """
    groups: dict[int, tuple[list[Sink], set[Value], set[Hashable]]] = {}
    owners: dict[NamedSharding | None, dict[Hashable, int]] = {}
    for number, sink in enumerate(sinks):
        arrays, owner = reads(sink, stored), owners.setdefault(sink.value.sharding, {})
        wanted = [*arrays, *[("sum", leaves.find(sink.value))] * bool(sink.total)]
        members, loaded, keys = list[Sink](), set(arrays), set(wanted)
        for other in dict.fromkeys(owner[key] for key in wanted if key in owner):
            if len(loaded | groups[other][1]) <= MAX_ARRAYS:
                its_members, its_loaded, its_keys = groups.pop(other)
                members, loaded, keys = members + its_members, loaded | its_loaded, keys | its_keys
        groups[number] = [*members, sink], loaded, keys
        owner.update(dict.fromkeys(keys, number))
    return [_number_registers(members, stored) for members, _, _ in groups.values()]


def _number_registers(sinks: Sequence[Sink], stored: Container[Value]) -> Job:
    operands, computed = _walk([sink.value for sink in sinks], stored)
    arrays = [v for v in operands if v.is_array]
    scalars = [v for v in operands if not v.is_array]
    sharding = sinks[0].value.sharding
    nodes = [v.node for v in computed if v.node]
    extra = 0
    if any(node.op is ops.POSITION for node in nodes):
        extra = shards.count_position_scalars(sinks[0].value.aval.shape, sharding)
    known = len(arrays) + len(scalars)
    register = {v: i for i, v in enumerate([*arrays, *scalars])}
    register |= {v: i for i, v in enumerate(computed, known + extra)}
    instructions = []
    for node in nodes:
        assert node.op is not None
        args = [register[v] for v in node.inputs]
        if node.op is ops.POSITION:
            args += range(known, known + extra)
        params = tuple((name, node.eqn.params[name]) for name in node.op.params)
        instructions.append(Instruction(node.op, tuple(args), node.outputs[0].dtype, params))
    stores = {s.value: register[s.value] for s in sinks if s.total is None}
    reductions = [
        (s.total, Reduction(register[s.value], fold_of(s.total))) for s in sinks if s.total
    ]
    sizes = [v.size for v in (*arrays, *(sink.value for sink in sinks))]
    sizes += [v.size for node in nodes if node.op is ops.GROUP_MAX for v in node.arrays]
    grouped = frozenset(register[v] for v in (*arrays, *stores) if v.size < max(sizes))
    group = max(sizes) // min(sizes)
    return Job(
        arrays, scalars, tuple(instructions), stores, reductions, sharding, extra, group, grouped
    )
