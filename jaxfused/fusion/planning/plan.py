"""Runs the passes, from a jaxpr to stages of launches. Leaves with equal programs share one."""

import collections
import dataclasses
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from jax.sharding import NamedSharding

from jaxfused._trees import even_parts
from jaxfused._types import Jaxpr
from jaxfused.fusion.planning import (
    classify,
    copies,
    cuts,
    jobs,
    loops,
    matrices,
    shards,
    stacks,
    views,
)
from jaxfused.fusion.planning.graph import Graph, Node, Value, build, find_leaves
from jaxfused.fusion.planning.jobs import Job
from jaxfused.fusion.planning.rewrites import REWRITES
from jaxfused.fusion.planning.schedule import schedule
from jaxfused.fusion.planning.stacks import Stack
from jaxfused.fusion.planning.views import Layout, Shape
from jaxfused.pallas.multi_tensor import tiling
from jaxfused.pallas.multi_tensor.program import Grid, Per, Program, Scalar, Store


@dataclasses.dataclass(frozen=True)
class Donation:
    """Which of a function's buffers may be reused. A wrong entry costs a copy, never a value."""

    donated: frozenset[int]  # The inputs that are dead after the function.
    aliases: Mapping[int, int]  # From an output to the input whose buffer it has to end up in.

    def with_stacks(self, found: Sequence[Stack]) -> "Donation":
        """A layer is free for its own replacement alone, since the next turn reads the stack."""
        own = {x.result: x.position for x in found if x.result is not None}
        taken = {x.position for x in found}
        others = {o: i for o, i in self.aliases.items() if i not in taken}
        return Donation(self.donated.difference(taken).union(own.values()), others | own)


@dataclasses.dataclass(frozen=True)
class Launch:
    """A program and its leaves. Each list of lists holds columns over the leaves."""

    program: Program
    grid: Grid  # On one device.
    shapes: list[Shape]  # On a mesh, those that the shardings belong to.
    shardings: list[NamedSharding | None]
    scalars: list[list[tuple[Value, Layout]]]
    arrays: list[list[Value]]
    stores: list[list[Value]]
    reductions: list[list[tuple[Node, Layout]]]

    @property
    def sizes(self) -> list[int]:
        """Of each leaf, on one device."""
        return self.grid.sizes


@dataclasses.dataclass(frozen=True)
class Stage:
    """Ordinary JAX on arrays, and then one pass over memory. Scalars are made where needed."""

    nodes: list[Node]
    launches: list[Launch]
    tied: Sequence[Value] = ()  # From here on, what reads one of these waits for all.
    is_cut: bool = False  # Whether writing is cut into parts. The launches then follow their turns.


@dataclasses.dataclass(frozen=True)
class Plan:
    graph: Graph
    stages: list[Stage]
    stacks: Sequence[Stack] = ()
    # The values that launches find or leave in a stack.
    in_stack: Mapping[Value, Stack] = dataclasses.field(default_factory=dict)

    @property
    def launches(self) -> list[Launch]:
        return [launch for stage in self.stages for launch in stage.launches]

    @property
    def bytes_copied(self) -> int:
        """What XLA reads and writes to bring layers from their stacks to launches, and back."""
        moved = {v for x in self.launches for column in (*x.arrays, *x.stores) for v in column}
        ends = [(x.layer, x) for x in self.stacks]
        ends += ((self.graph.outputs[x.result], x) for x in self.stacks if x.result is not None)
        copied = (v for v, stack in ends if v in moved and self.in_stack.get(v) is not stack)
        return sum(2 * v.size // shards.count(v.sharding) * v.dtype.itemsize for v in copied)


def _last_readers(
    graph: Graph, stages: Sequence[tuple[list[Node], list[Job]]]
) -> dict[Value, Job | None]:
    """For each array, the one job after which nothing reads it, if there is such a job."""
    last: dict[Value, Job | None] = {}
    for nodes, work in stages:
        last.update((v, None) for node in nodes for v in node.inputs)
        readers = collections.Counter(v for job in work for v in job.arrays)
        last.update((v, job if readers[v] == 1 else None) for job in work for v in job.arrays)
    last.update(dict.fromkeys(graph.outputs))
    return last


class _Allocator:
    """Chooses the operand that each result overwrites: only one that is dead after the job."""

    def __init__(
        self,
        graph: Graph,
        donated: Sequence[Value],
        aliases: Mapping[Value, Value],
        last: Mapping[Value, Job | None],
        found: Sequence[Stack],
    ) -> None:
        self.in_stack = {x.layer: x for x in found if x.has_offset}
        self._last = last
        self._position = {v: i for i, v in enumerate(donated)}
        self._result_position = {v: i for i, v in enumerate(graph.outputs)}
        self._aliases = aliases
        self._claimed = set(self._aliases.values())

    def stores(self, job: Job) -> tuple[Store, ...]:
        dead = [v for v in job.arrays if self._last[v] is job]
        dead = [v for v in dead if v in self._position or v.node is not None]
        dead = [v for v in dead if not matrices.may_share_a_buffer(v)]
        # Results without an alias pair with operands in order, as JAX pairs donated arguments.
        dead.sort(key=lambda v: self._position.get(v, np.inf))
        chosen: dict[Value, int] = {}
        for value in sorted(job.stores, key=lambda v: self._result_position.get(v, np.inf)):
            alias = self._aliases.get(value)
            for operand in dead:
                fits = operand not in self._claimed if alias is None else operand is alias
                if fits and (operand.dtype, operand.size) == (value.dtype, value.size):
                    chosen[value] = job.arrays.index(operand)
                    dead.remove(operand)
                    if operand in self.in_stack:
                        self.in_stack[value] = self.in_stack[operand]
                    break
        return tuple(Store(register, chosen.get(v)) for v, register in job.stores.items())


def _columns(rows: Iterator[Any]) -> list[list[Any]]:
    return [list(column) for column in zip(*rows, strict=True)]


def _scalar(column: Sequence[tuple[Value, Layout]]) -> Scalar:
    (first, layout), per = column[0], views.per(column[0][1])
    if per is not Per.SEGMENT or any(v is not first for v, _ in column):
        return Scalar(first.dtype, per_leaf=True, per=per)
    if first.size > 1:
        return Scalar(first.dtype, per_leaf=any(x != layout for _, x in column))
    if first.constant is None:
        return Scalar(first.dtype)
    return Scalar(first.dtype, np.asarray(first.constant, first.dtype).tobytes())


def _in_order(work: list[Job]) -> list[Job]:
    """Leaves with the same replicas and statistics stand together, and so share XLA's work."""
    kinds: dict[Hashable, int] = {}

    def key(job: Job) -> tuple[str, int]:
        kind = job.view if job.view.in_strips else job.view.layouts[()]
        replicas = str(job.sharding and shards.axes_of(job.sharding))
        return replicas, kinds.setdefault(kind, len(kinds))

    return sorted(work, key=key)


def _launches(
    program: Program, work: list[Job], in_stack: Mapping[Value, Stack]
) -> Iterator[Launch]:
    """As few launches, of even length, as hold leaves that do the same work."""
    for part in even_parts(_in_order(work), tiling.max_leaves(program)):
        columns, view = _columns(job.scalars for job in part), part[0].view
        scalars = tuple(map(_scalar, columns))
        numbers = {in_stack[job.arrays[i]].number for job in part for i in program.stacked}
        assert len(numbers) <= 1, "a function works on one layer of all its stacks"
        yield Launch(
            dataclasses.replace(program, scalars=scalars + program.scalars[len(scalars) :]),
            Grid(view.segments, tuple(job.view.extent for job in part), view.in_strips),
            [job.view.shape for job in part],
            [job.sharding for job in part],
            [[(number, view.layouts[()])] for number in numbers]
            + [
                column if scalar.per_leaf else column[:1]
                for scalar, column in zip(scalars, columns, strict=True)
                if scalar.constant is None
            ],
            _columns(job.arrays for job in part),
            _columns(job.stores for job in part),
            _columns(job.totals for job in part),
        )


def _stage(nodes: list[Node], work: list[Job], allocator: _Allocator, cutter: cuts.Cutter) -> Stage:
    groups: dict[tuple[Program, int, bool], list[Job]] = collections.defaultdict(list)
    for job in work:
        program = Program(
            tuple(v.dtype for v in job.arrays),
            tuple(Scalar(v.dtype, per=views.per(layout)) for v, layout in job.scalars)
            + (Scalar(np.dtype(np.uint32), per_leaf=True),) * job.position_scalars,
            job.instructions,
            allocator.stores(job),
            job.reductions,
            job.group,
            job.grouped,
            frozenset(i for i, v in enumerate(job.arrays) if v in allocator.in_stack),
        )
        groups[program, job.view.segments, job.view.in_strips].append(job)
    parts = [(key[0], part) for key, group in groups.items() for part in cutter.parts(group)]
    is_cut = sum(bool(x.stores) for x, _ in parts) > sum(bool(x.stores) for x, *_ in groups)
    if is_cut:
        parts.sort(key=lambda part: max(map(cutter.turn, part[1])))
    launches = [launch for part in parts for launch in _launches(*part, allocator.in_stack)]
    return Stage(nodes, launches, is_cut=is_cut)


def make(
    jaxpr: Jaxpr,
    donation: Donation,
    arrivals: Sequence[cuts.Arrival] = (),
    placement: shards.Placement | None = None,
    *,
    always_launch: bool = False,
    members: int = 1,
) -> Plan:
    """The plan of a pure closed jaxpr, whose inputs are made at these `arrivals`."""
    graph = build(jaxpr, REWRITES, members)
    found = stacks.separate(graph)
    donation = donation.with_stacks(found)
    loops.follow_guards(graph)
    matrices.separate_rounds(graph, arrivals, placement)
    classify.classify(graph, always_launch=always_launch, on_mesh=placement is not None)
    if placement is not None:
        shards.assign(graph, placement)
    classify.merge_reductions(graph)
    copies.of_arrays(graph, donation.aliases)
    copies.of_scalars(graph, placement.mesh if placement else None)
    buffers = loops.last_in_buffer(graph)
    donated = [v for i, v in enumerate(buffers) if i in donation.donated]
    aliases = {graph.outputs[o]: buffers[i] for o, i in donation.aliases.items()}
    stored: set[Value] = set()
    stages, leaves = [], find_leaves(graph)
    for nodes, sinks in schedule(graph, donated, aliases):
        work = jobs.split(sinks, stored, leaves)
        stored.update(v for job in work for v in job.stores)
        stages.append((nodes, work))
    allocator = _Allocator(graph, donated, aliases, _last_readers(graph, stages), found)
    cutter = cuts.Cutter(graph, arrivals)
    planned = [_stage(nodes, work, allocator, cutter) for nodes, work in stages]
    return Plan(graph, planned, found, allocator.in_stack)


def without_barriers(jaxpr: Jaxpr) -> Plan:
    """A plan that leaves all to XLA, and only drops the barriers on scalars."""
    graph = build(jaxpr, {"optimization_barrier": REWRITES["optimization_barrier"]})
    return Plan(graph, [Stage(graph.nodes, [])])
