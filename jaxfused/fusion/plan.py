"""Cuts a graph into stages at each reduction, and groups leaves that do the same work."""

import collections
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxfused.fusion import classify, jobs
from jaxfused.fusion.graph import Graph, Kind, Node, Value, build
from jaxfused.fusion.jobs import Recipe, Sink
from jaxfused.pallas import tiling
from jaxfused.pallas.spec import Program, Scalar, Store


@dataclasses.dataclass(frozen=True)
class Buffers:
    """What the surrounding program does with a function's buffers, by position.

    `free` lists the inputs that may be overwritten. `homes` maps an output to the input whose
    buffer it has to end up in. A wrong entry costs a copy, never a wrong value.
    """

    free: frozenset[int]
    homes: Mapping[int, int]


@dataclasses.dataclass(frozen=True)
class Launch:
    """A program and its leaves. Each field after `program` is a list of columns over leaves."""

    program: Program
    scalars: list[list[Value]]
    arrays: list[list[Value]]
    stores: list[list[Value]]
    sums: list[list[Node]]

    @property
    def sizes(self) -> list[int]:
        return [v.size for v in self.arrays[0]]


@dataclasses.dataclass(frozen=True)
class Stage:
    """Ordinary JAX, which also finishes earlier stages' sums, and then one pass over memory."""

    nodes: list[Node]
    launches: list[Launch]


@dataclasses.dataclass(frozen=True)
class Plan:
    graph: Graph
    stages: list[Stage]


def _schedule(graph: Graph) -> list[tuple[list[Node], list[Sink]]]:
    """Each stage's ordinary nodes and sinks. Everything is done as early as it can be."""
    uniform = classify.uniform_values(graph.nodes)
    wanted = {*graph.outputs, *(v for n in graph.nodes if n.kind is Kind.XLA for v in n.inputs)}
    nodes: dict[int, list[Node]] = collections.defaultdict(list)
    sinks: dict[int, list[Sink]] = collections.defaultdict(list)
    stage_of: dict[Value, int] = {}
    for node in graph.nodes:
        stage = 0
        for value in node.inputs:
            ready = stage_of.get(value, 0)
            if node.kind is Kind.SUM and value.is_array:
                sinks[ready].append(Sink(value, node))
                ready += 1
            elif node.kind is Kind.XLA and value.is_mapped and value not in uniform:
                ready += 1  # A launch has to store it first.
            stage = max(stage, ready)
        if node.kind is not Kind.MAP:
            nodes[stage].append(node)
        elif node.outputs[0] in wanted and node.outputs[0] not in uniform:
            sinks[stage].append(Sink(node.outputs[0]))
        stage_of.update(dict.fromkeys(node.outputs, stage))
    return [(nodes[i], sinks[i]) for i in range(max([*nodes, *sinks], default=0) + 1)]


def _last_readers(
    graph: Graph, stages: Sequence[tuple[list[Node], list[Recipe]]]
) -> dict[Value, Recipe | None]:
    """For each array, the one job after which nothing reads it, if there is such a job."""
    last: dict[Value, Recipe | None] = {}
    for nodes, recipes in stages:
        last.update((v, None) for node in nodes if node.kind is Kind.XLA for v in node.inputs)
        readers = collections.Counter(v for recipe in recipes for v in recipe.arrays)
        last.update((v, r if readers[v] == 1 else None) for r in recipes for v in r.arrays)
    last.update(dict.fromkeys(graph.outputs))
    return last


class _Allocator:
    """Chooses the operand that each result overwrites: only one that is dead after the job."""

    def __init__(self, graph: Graph, buffers: Buffers, last: Mapping[Value, Recipe | None]) -> None:
        self._last = last
        self._position = {v: i for i, v in enumerate(graph.inputs) if i in buffers.free}
        self._result_position = {v: i for i, v in enumerate(graph.outputs)}
        self._homes = {graph.outputs[o]: graph.inputs[i] for o, i in buffers.homes.items()}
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
                if fits and operand.dtype == value.dtype:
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
    count = -(-len(recipes) // tiling.max_leaves(program))
    for i in range(count):
        part = recipes[i * len(recipes) // count : (i + 1) * len(recipes) // count]
        columns = _columns(r.scalars for r in part)
        scalars = tuple(map(_scalar, columns))
        yield Launch(
            dataclasses.replace(program, scalars=scalars),
            [
                column if scalar.per_leaf else column[:1]
                for scalar, column in zip(scalars, columns, strict=True)
                if scalar.constant is None
            ],
            _columns(r.arrays for r in part),
            _columns(r.stores for r in part),
            _columns([total for total, _ in r.sums] for r in part),
        )


def _group(recipes: Sequence[Recipe], allocator: _Allocator) -> list[Launch]:
    groups: dict[Program, list[Recipe]] = collections.defaultdict(list)
    for recipe in recipes:
        program = Program(
            tuple(v.dtype for v in recipe.arrays),
            tuple(Scalar(v.dtype) for v in recipe.scalars),
            recipe.ops,
            allocator.stores(recipe),
            tuple(register for _, register in recipe.sums),
        )
        groups[program].append(recipe)
    return [launch for program, group in groups.items() for launch in _launches(program, group)]


def make(jaxpr: Any, buffers: Buffers) -> Plan:
    """The plan of a closed jaxpr that has no effects."""
    graph = build(jaxpr)
    classify.classify(graph)
    stored: set[Value] = set()
    stages = []
    for nodes, sinks in _schedule(graph):
        recipes = [jobs.describe(job, stored) for job in jobs.split(sinks, stored)]
        stored.update(v for recipe in recipes for v in recipe.stores)
        stages.append((nodes, recipes))
    allocator = _Allocator(graph, buffers, _last_readers(graph, stages))
    return Plan(graph, [Stage(nodes, _group(recipes, allocator)) for nodes, recipes in stages])
