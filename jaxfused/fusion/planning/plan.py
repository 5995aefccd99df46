"""Turns a jaxpr into launches: groups leaves that do the same work, and picks their buffers."""

import collections
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from jaxfused._trees import even_parts
from jaxfused.fusion.lowering.arrivals import Arrival
from jaxfused.fusion.planning import classify, cuts, jobs, shards
from jaxfused.fusion.planning.graph import Builder, Graph, Kind, Node, Value, build
from jaxfused.fusion.planning.jobs import Recipe
from jaxfused.fusion.planning.rewrites import REWRITES
from jaxfused.fusion.planning.schedule import schedule
from jaxfused.pallas.multi_tensor import tiling
from jaxfused.pallas.multi_tensor.program import Program, Scalar, Store


@dataclasses.dataclass(frozen=True)
class Buffers:
    """What the surrounding program does with a function's buffers, by position.

    `free` lists the inputs that may be overwritten. `homes` maps an output to the input whose
    buffer it has to end up in. `arrivals` says when each input is made. A wrong entry costs a copy
    or memory, never a wrong value.
    """

    free: frozenset[int]
    homes: Mapping[int, int]
    arrivals: Sequence[Arrival] = ()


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
    graph: Graph, stages: Sequence[tuple[list[Node], list[Recipe]]]
) -> dict[Value, Recipe | None]:
    """For each array, the one job after which nothing reads it, if there is such a job."""
    last: dict[Value, Recipe | None] = {}
    for nodes, recipes in stages:
        last.update((v, None) for node in nodes for v in node.inputs)
        readers = collections.Counter(v for recipe in recipes for v in recipe.arrays)
        last.update((v, r if readers[v] == 1 else None) for r in recipes for v in r.arrays)
    last.update(dict.fromkeys(graph.outputs))
    return last


class _Allocator:
    """Chooses the operand that each result overwrites: only one that is dead after the job."""

    def __init__(
        self,
        graph: Graph,
        free: Sequence[Value],
        homes: Mapping[Value, Value],
        last: Mapping[Value, Recipe | None],
    ) -> None:
        self._last = last
        self._position = {v: i for i, v in enumerate(free)}
        self._result_position = {v: i for i, v in enumerate(graph.outputs)}
        self._homes = homes
        self._claimed = set(self._homes.values())

    def stores(self, recipe: Recipe) -> tuple[Store, ...]:
        dead = [v for v in recipe.arrays if self._last[v] is recipe]
        dead = [v for v in dead if v in self._position or v.node is not None]
        # Results without a home pair with operands in order, as JAX pairs donated arguments.
        dead.sort(key=lambda v: self._position.get(v, np.inf))
        chosen: dict[Value, int] = {}
        for value in sorted(recipe.stores, key=lambda v: self._result_position.get(v, np.inf)):
            home = self._homes.get(value)
            for operand in dead:
                fits = operand not in self._claimed if home is None else operand is home
                if fits and (operand.dtype, operand.size) == (value.dtype, value.size):
                    chosen[value] = recipe.arrays.index(operand)
                    dead.remove(operand)
                    break
        return tuple(Store(register, chosen.get(v)) for v, register in recipe.stores.items())


def _columns(rows: Iterator[Any]) -> list[list[Any]]:
    return [list(column) for column in zip(*rows, strict=True)]


def _scalar(column: Sequence[Value]) -> Scalar:
    first = column[0]
    if any(v is not first for v in column):
        return Scalar(first.dtype, per_leaf=True)
    if first.constant is None:
        return Scalar(first.dtype)
    return Scalar(first.dtype, np.asarray(first.constant, first.dtype).tobytes())


def _launches(program: Program, recipes: list[Recipe]) -> Iterator[Launch]:
    """As few launches, of even length, as hold leaves that do the same work."""
    # Leaves with the same replicas stand together, and so share a subtotal.
    recipes = sorted(recipes, key=lambda r: str(r.sharding and shards.axes_of(r.sharding)))
    for part in even_parts(recipes, tiling.max_leaves(program)):
        columns = _columns(r.scalars for r in part)
        scalars = tuple(map(_scalar, columns))
        yield Launch(
            dataclasses.replace(program, scalars=scalars + program.scalars[len(scalars) :]),
            [r.sharding for r in part],
            [
                column if scalar.per_leaf else column[:1]
                for scalar, column in zip(scalars, columns, strict=True)
                if scalar.constant is None
            ],
            _columns(r.arrays for r in part),
            _columns(r.stores for r in part),
            _columns([total for total, _ in r.reductions] for r in part),
        )


def _group(recipes: Sequence[Recipe], allocator: _Allocator, cutter: cuts.Cutter) -> list[Launch]:
    groups: dict[Program, list[Recipe]] = collections.defaultdict(list)
    for recipe in recipes:
        program = Program(
            tuple(v.dtype for v in recipe.arrays),
            tuple(Scalar(v.dtype) for v in recipe.scalars)
            + (Scalar(np.dtype(np.uint32), per_leaf=True),) * recipe.position_scalars,
            recipe.ops,
            allocator.stores(recipe),
            tuple(reduction for _, reduction in recipe.reductions),
            recipe.group,
            recipe.grouped,
        )
        groups[program].append(recipe)
    return [
        launch
        for program, group in groups.items()
        for part in cutter.parts(group)
        for launch in _launches(program, part)
    ]


def _copy_in_passing(graph: Graph, homes: Mapping[int, int]) -> None:
    """Lets a job that holds a result write it to a further buffer, as Adan's last gradient.

    XLA would make that copy in a pass of its own.
    """
    loaded = {v for node in graph.nodes if node.kind is Kind.MAP for v in node.inputs}
    placed: set[Value] = set()
    for position, home in sorted(homes.items()):
        value = graph.outputs[position]
        moves = value.node is None and value in loaded and value is not graph.inputs[home]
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
    jaxpr: Any,
    buffers: Buffers,
    placement: shards.Placement | None = None,
    *,
    always_launch: bool = False,
) -> Plan:
    """The plan of a pure closed jaxpr.

    Without `always_launch`, XLA keeps the work for which a launch would add a pass over memory.
    """
    graph = build(jaxpr, REWRITES)
    classify.classify(graph)
    if not always_launch:
        classify.avoid_extra_passes(graph)
    if placement is not None:
        shards.assign(graph, placement)
    classify.merge_reductions(graph)
    _copy_in_passing(graph, buffers.homes)
    free = [v for i, v in enumerate(graph.inputs) if i in buffers.free]
    homes = {graph.outputs[o]: graph.inputs[i] for o, i in buffers.homes.items()}
    stored: set[Value] = set()
    stages, leaves = [], jobs.leaves(graph)
    for nodes, sinks in schedule(graph, free, homes):
        recipes = [jobs.describe(job, stored) for job in jobs.split(sinks, stored, leaves)]
        stored.update(v for recipe in recipes for v in recipe.stores)
        stages.append((nodes, recipes))
    allocator = _Allocator(graph, free, homes, _last_readers(graph, stages))
    cutter = cuts.Cutter(graph, buffers.arrivals)
    return Plan(graph, [Stage(nodes, _group(work, allocator, cutter)) for nodes, work in stages])


def without_barriers(jaxpr: Any) -> Plan:
    """A plan that leaves all to XLA, and only drops the barriers on scalars."""
    graph = build(jaxpr, {"optimization_barrier": REWRITES["optimization_barrier"]})
    return Plan(graph, [Stage(graph.nodes, [])])
