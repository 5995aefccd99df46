"""Splits one stage's work into jobs: all that is computed, element by element, for one leaf."""

from collections.abc import Container, Hashable, Iterable, Sequence
from typing import NamedTuple

from jax.sharding import NamedSharding

from jaxfused.fusion.planning import axes, shards, views
from jaxfused.fusion.planning.classify import fold_of
from jaxfused.fusion.planning.graph import Node, UnionFind, Value
from jaxfused.fusion.planning.views import Layout, Pattern, View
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
    scalars: list[tuple[Value, Layout]]
    instructions: tuple[Instruction, ...]
    stores: dict[Value, int]
    reductions: tuple[Reduction, ...]
    totals: list[tuple[Node, Layout]]  # What each reduction goes into.
    view: View
    sharding: NamedSharding | None
    position_scalars: int  # They follow the others. See `shards.position_scalars`.
    group: int
    grouped: frozenset[int]


def _is_table(value: Value) -> bool:
    """Whether an array is the broadcast of a statistic, which the kernel reads in its place."""
    node = value.node
    if node is None or node.op is not ops.BROADCAST or not value.is_mapped:
        return False
    return node.inputs[0].size > 1 and not node.inputs[0].is_array


def _is_buffer(value: Value) -> bool:
    return value.is_array and not _is_table(value)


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
            if (
                value.node is not None
                and value.is_mapped
                and not (value in stored or _is_table(value))
            ):
                stack.append((value, True))
                stack.extend((v, False) for v in reversed(value.node.inputs))
            else:
                operands.append(value)
    return operands, computed


def reads(sink: Sink, stored: Container[Value]) -> list[Value]:
    """The arrays in memory that a sink is computed from."""
    return [v for v in _walk([sink.value], stored)[0] if _is_buffer(v)]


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


def _source(scalar: Value) -> tuple[Value, Pattern]:
    if scalar.node is None or not scalar.is_array:
        return scalar, ()
    return scalar.node.inputs[0], axes.pattern_of(scalar.node, scalar)


def _view(
    like: Value,
    sharding: NamedSharding | None,
    size: int,
    patterns: Iterable[Pattern],
    group: int,
    members: int,
) -> View:
    """Of a leaf of this size. On a mesh it has the axes of `like`, which is one of its buffers.

    The sharding is the job's, since a buffer may be split less finely than what is made from it.
    """
    patterns = frozenset([(), *patterns])
    if sharding is None:
        view = views.choose(views.coarsest(size, patterns), patterns, group, members)
    else:
        shape = (*like.aval.shape[:-1], *(n * size // like.size for n in like.aval.shape[-1:]))
        view = views.choose(shape, patterns, group, members, shards.splits(sharding, len(shape)))
    assert view is not None, "`axes.misfits` leaves no leaf without a view"
    return view


def _number_registers(sinks: Sequence[Sink], stored: Container[Value]) -> Job:
    operands, computed = _walk([sink.value for sink in sinks], stored)
    arrays = [v for v in operands if _is_buffer(v)]
    scalars = {v: _source(v) for v in operands if not _is_buffer(v)}
    totals = [(s.total, s.value, axes.pattern_of(s.total, s.value)) for s in sinks if s.total]
    nodes, sharding = [v.node for v in computed if v.node], sinks[0].value.sharding
    sizes = [v.size for v in (*arrays, *(sink.value for sink in sinks))]
    sizes += [v.size for node in nodes if node.op in ops.ON_GROUPS for v in node.arrays]
    size, group = max(sizes), max(sizes) // min(sizes)
    patterns = [x for _, x in scalars.values()] + [x for _, _, x in totals]
    members = max((node.members for node in (*nodes, *(x for x, _, _ in totals))), default=1)
    view, extra = _view([*arrays, sinks[0].value][0], sharding, size, patterns, group, members), 0
    if any(node.op is ops.POSITION for node in nodes):
        extra = shards.count_position_scalars(view.shape, sharding)
    known = len(arrays) + len(scalars)
    register = {v: i for i, v in enumerate([*arrays, *scalars])}
    instructions: list[Instruction] = []
    for node in nodes:
        args = [register[v] for v in node.inputs]
        if node.op is None or axes.is_reshape(node):  # A register has no shape.
            (register[node.outputs[0]],) = args
            continue
        if node.op is ops.POSITION:
            args += range(known, known + extra)
        register[node.outputs[0]] = known + extra + len(instructions)
        params = tuple((name, node.eqn.params[name]) for name in node.op.params)
        instructions.append(Instruction(node.op, tuple(args), node.outputs[0].dtype, params))
    stores = {s.value: register[s.value] for s in sinks if s.total is None}
    return Job(
        arrays=arrays,
        scalars=[(value, view.layouts[pattern]) for value, pattern in scalars.values()],
        instructions=tuple(instructions),
        stores=stores,
        reductions=tuple(
            Reduction(register[value], fold_of(total), views.per(view.layouts[pattern]))
            for total, value, pattern in totals
        ),
        totals=[(total, view.layouts[pattern]) for total, _, pattern in totals],
        view=view,
        sharding=sharding,
        position_scalars=extra,
        group=group,
        grouped=frozenset(register[v] for v in (*arrays, *stores) if v.size < size),
    )
