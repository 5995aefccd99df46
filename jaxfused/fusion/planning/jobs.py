"""Splits one stage's work into jobs: all that is computed, element by element, for one leaf."""

import dataclasses
from collections.abc import Container, Hashable, Sequence
from typing import NamedTuple

from jax.sharding import NamedSharding

from jaxfused.fusion.planning import shards
from jaxfused.fusion.planning.classify import fold_of
from jaxfused.fusion.planning.graph import Graph, Kind, Node, Regions, Value
from jaxfused.pallas.multi_tensor.program import Op, Reduction

# Work that shares an array shares a job, up to this many arrays. Past it registers would spill,
# as when one array enters the update of every leaf.
MAX_ARRAYS = 24


class Sink(NamedTuple):
    """A value that a stage must store or, if `total` is given, fold into that reduction."""

    value: Value
    total: Node | None = None


@dataclasses.dataclass(eq=False)
class Job:
    """Sinks, and the arrays in memory that they are computed from."""

    sinks: list[Sink]
    reads: set[Value]


class Recipe(NamedTuple):
    """A job as a program over numbered registers, and the values that the registers stand for."""

    arrays: list[Value]
    scalars: list[Value]
    ops: tuple[Op, ...]
    stores: dict[Value, int]
    reductions: list[tuple[Node, Reduction]]
    sharding: NamedSharding | None
    position_scalars: int  # They follow the others. See `positions`.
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


def leaves(graph: Graph) -> Regions:
    """The arrays that elementwise work ties together."""
    regions = Regions()
    for node in graph.nodes:
        for value in node.inputs if node.kind is Kind.MAP else ():
            if value.size == node.outputs[0].size and value not in graph.uniform:
                regions.join(value, node.outputs[0])
    return regions


def split(sinks: Sequence[Sink], stored: Container[Value], leaves: Regions) -> list[Job]:
    """Groups the sinks that read the same shards. `stored` is what earlier stages wrote.

    The sums over one leaf share a job too, so that its next job waits for a single launch.
    """
    jobs: dict[Job, set[Hashable]] = {}
    holders: dict[NamedSharding | None, dict[Hashable, Job]] = {}
    for sink in sinks:
        arrays, holder = reads(sink, stored), holders.setdefault(sink.value.sharding, {})
        wanted = [*arrays, *[("sum", leaves.of(sink.value))] * bool(sink.total)]
        job, keys = Job([], set(arrays)), set(wanted)
        for other in dict.fromkeys(holder[key] for key in wanted if key in holder):
            if len(job.reads | other.reads) <= MAX_ARRAYS:
                job.sinks += other.sinks
                job.reads |= other.reads
                keys |= jobs.pop(other)
        job.sinks.append(sink)
        jobs[job] = keys
        holder.update(dict.fromkeys(keys, job))
    return list(jobs)


def describe(job: Job, stored: Container[Value]) -> Recipe:
    """Numbers a job's registers."""
    operands, computed = _walk([sink.value for sink in job.sinks], stored)
    arrays = [v for v in operands if v.is_array]
    scalars = [v for v in operands if not v.is_array]
    sharding = job.sinks[0].value.sharding
    nodes = [v.node for v in computed if v.node]
    extra = 0
    if any(node.name == "position" for node in nodes):
        extra = shards.count_position_scalars(job.sinks[0].value.aval.shape, sharding)
    known = len(arrays) + len(scalars)
    register = {v: i for i, v in enumerate([*arrays, *scalars])}
    register |= {v: i for i, v in enumerate(computed, known + extra)}
    ops = []
    for node in nodes:
        name, dtype = node.name, node.outputs[0].dtype
        args = [register[v] for v in node.inputs]
        if name == "position":
            args += range(known, known + extra)
        exponent = node.eqn.params["y"] if name == "integer_pow" else None
        ops.append(Op(name, tuple(args), dtype, exponent))
    stores = {s.value: register[s.value] for s in job.sinks if s.total is None}
    reductions = [
        (s.total, Reduction(register[s.value], fold_of(s.total))) for s in job.sinks if s.total
    ]
    sizes = [v.size for v in (*arrays, *(sink.value for sink in job.sinks))]
    sizes += [v.size for node in nodes if node.name == "group_max" for v in node.arrays]
    grouped = frozenset(register[v] for v in (*arrays, *stores) if v.size < max(sizes))
    group = max(sizes) // min(sizes)
    return Recipe(arrays, scalars, tuple(ops), stores, reductions, sharding, extra, group, grouped)
