"""Runs the passes, from a jaxpr to stages of launches. Leaves with equal programs share one."""

import collections
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from jaxfused._trees import even_parts
from jaxfused._types import Jaxpr
from jaxfused.fusion.planning import classify, cuts, jobs, shards
from jaxfused.fusion.planning.graph import Builder, Graph, Kind, Node, Value, build, find_leaves
from jaxfused.fusion.planning.jobs import Job
from jaxfused.fusion.planning.rewrites import REWRITES
from jaxfused.fusion.planning.schedule import schedule
from jaxfused.pallas.multi_tensor import tiling
from jaxfused.pallas.multi_tensor.program import Program, Scalar, Store


@dataclasses.dataclass(frozen=True)
class Donation:
    """Which of a function's buffers may be reused. A wrong entry costs a copy, never a value."""

    donated: frozenset[int]  # The inputs that are dead after the function.
    aliases: Mapping[int, int]  # From an output to the input whose buffer it has to end up in.


@dataclasses.dataclass(frozen=True)
class Launch:
    """A program and its leaves. Each list of lists holds columns over the leaves."""

    program: Program
    shardings: list[NamedSharding | None]
    scalars: list[list[Value]]
    arrays: list[list[Value]]
    stores: list[list[Value]]
    reductions: list[list[Node]]

    @property
    def sizes(self) -> list[int]:
        """Of each leaf, on one device."""
        leaves = zip(self.arrays[0], self.shardings, strict=True)
        return [v.size * self.program.span(0) // shards.count(sharding) for v, sharding in leaves]

    @property
    def first_blocks(self) -> list[int]:
        """See `tiling.first_blocks`."""
        return tiling.first_blocks(self.sizes, tiling.choose(self.program))


@dataclasses.dataclass(frozen=True)
class Stage:
    """Ordinary JAX on arrays, and then one pass over memory. Scalars are made where needed."""

    nodes: list[Node]
    launches: list[Launch]


@dataclasses.dataclass(frozen=True)
class Plan:
    graph: Graph
    stages: list[Stage]

    @property
    def launches(self) -> list[Launch]:
        return [launch for stage in self.stages for launch in stage.launches]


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
    ) -> None:
        self._last = last
        self._position = {v: i for i, v in enumerate(donated)}
        self._result_position = {v: i for i, v in enumerate(graph.outputs)}
        self._aliases = aliases
        self._claimed = set(self._aliases.values())

    def stores(self, job: Job) -> tuple[Store, ...]:
        dead = [v for v in job.arrays if self._last[v] is job]
        dead = [v for v in dead if v in self._position or v.node is not None]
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
                    break
        return tuple(Store(register, chosen.get(v)) for v, register in job.stores.items())


def _columns(rows: Iterator[Any]) -> list[list[Any]]:
    return [list(column) for column in zip(*rows, strict=True)]


def _scalar(column: Sequence[Value]) -> Scalar:
    first = column[0]
    if any(v is not first for v in column):
        return Scalar(first.dtype, per_leaf=True)
    if first.constant is None:
        return Scalar(first.dtype)
    return Scalar(first.dtype, np.asarray(first.constant, first.dtype).tobytes())


def _launches(program: Program, work: list[Job]) -> Iterator[Launch]:
    """As few launches, of even length, as hold leaves that do the same work."""
    # Leaves with the same replicas stand together, and so share a subtotal.
    work = sorted(work, key=lambda job: str(job.sharding and shards.axes_of(job.sharding)))
    for part in even_parts(work, tiling.max_leaves(program)):
        columns = _columns(job.scalars for job in part)
        scalars = tuple(map(_scalar, columns))
        yield Launch(
            dataclasses.replace(program, scalars=scalars + program.scalars[len(scalars) :]),
            [job.sharding for job in part],
            [
                column if scalar.per_leaf else column[:1]
                for scalar, column in zip(scalars, columns, strict=True)
                if scalar.constant is None
            ],
            _columns(job.arrays for job in part),
            _columns(job.stores for job in part),
            _columns([total for total, _ in job.reductions] for job in part),
        )


def _group(work: Sequence[Job], allocator: _Allocator, cutter: cuts.Cutter) -> list[Launch]:
    groups: dict[Program, list[Job]] = collections.defaultdict(list)
    for job in work:
        program = Program(
            tuple(v.dtype for v in job.arrays),
            tuple(Scalar(v.dtype) for v in job.scalars)
            + (Scalar(np.dtype(np.uint32), per_leaf=True),) * job.position_scalars,
            job.instructions,
            allocator.stores(job),
            tuple(reduction for _, reduction in job.reductions),
            job.group,
            job.grouped,
        )
        groups[program].append(job)
    return [
        launch
        for program, group in groups.items()
        for part in cutter.parts(group)
        for launch in _launches(program, part)
    ]


def _fuse_output_copies(graph: Graph, aliases: Mapping[int, int]) -> None:
    """If an output is a copy of a value that a kernel holds, stores it from that kernel.

    Adan's last gradient is such an output. XLA would copy it in a pass of its own.
    """
    loaded = {v for node in graph.nodes if node.kind is Kind.MAP for v in node.inputs}
    placed: set[Value] = set()
    for position, alias in sorted(aliases.items()):
        value = graph.outputs[position]
        moves = value.node is None and value in loaded and value is not graph.inputs[alias]
        if value.is_array and (moves or (value.is_mapped and value in placed)):
            builder = Builder({})
            copy = graph.outputs[position] = builder.call(jnp.copy, value)
            copy.sharding = value.sharding
            if value in graph.uniform:
                graph.uniform.add(copy)
            graph.nodes += builder.nodes
            for node in builder.nodes:
                node.kind = Kind.MAP
        placed.add(value)


def make(
    jaxpr: Jaxpr,
    donation: Donation,
    arrivals: Sequence[cuts.Arrival] = (),
    placement: shards.Placement | None = None,
    *,
    always_launch: bool = False,
) -> Plan:
    """The plan of a pure closed jaxpr, whose inputs are made at these `arrivals`.

    Without `always_launch`, XLA keeps the work for which a launch would add a pass over memory.
    """
    graph = build(jaxpr, REWRITES)
    classify.classify(graph)
    if not always_launch:
        classify.avoid_extra_passes(graph)
    if placement is not None:
        shards.assign(graph, placement)
    classify.merge_reductions(graph)
    _fuse_output_copies(graph, donation.aliases)
    donated = [v for i, v in enumerate(graph.inputs) if i in donation.donated]
    aliases = {graph.outputs[o]: graph.inputs[i] for o, i in donation.aliases.items()}
    stored: set[Value] = set()
    stages, leaves = [], find_leaves(graph)
    for nodes, sinks in schedule(graph, donated, aliases):
        work = jobs.split(sinks, stored, leaves)
        stored.update(v for job in work for v in job.stores)
        stages.append((nodes, work))
    allocator = _Allocator(graph, donated, aliases, _last_readers(graph, stages))
    cutter = cuts.Cutter(graph, arrivals)
    return Plan(graph, [Stage(nodes, _group(work, allocator, cutter)) for nodes, work in stages])


def without_barriers(jaxpr: Jaxpr) -> Plan:
    """A plan that leaves all to XLA, and only drops the barriers on scalars."""
    graph = build(jaxpr, {"optimization_barrier": REWRITES["optimization_barrier"]})
    return Plan(graph, [Stage(graph.nodes, [])])
