"""Cuts a graph into stages at each reduction, and says in which stage each output is made.

An output that no later stage needs is delayed to a pass that already loads its inputs: in bfloat16,
LAMB writes its moments in the second pass. An in-place write waits for the last read of its buffer.
"""

import collections
import dataclasses
from collections.abc import Iterable, Mapping, Sequence

from jaxfused.fusion.planning import jobs
from jaxfused.fusion.planning.graph import Graph, Kind, Node, Value, live
from jaxfused.fusion.planning.jobs import Sink


@dataclasses.dataclass(eq=False)
class _Placed:
    sink: Sink
    stage: int
    can_wait: bool  # Whether only the function's results depend on it.
    reads: list[Value] = dataclasses.field(default_factory=list)


def _as_early_as_possible(graph: Graph) -> tuple[dict[Node, int], list[_Placed]]:
    """The stage of each ordinary node that works on arrays, and of each sink."""
    uniform = graph.uniform
    for_xla = {v for n in graph.nodes if n.on_xla for v in n.inputs}
    on_arrays = [n for n in graph.nodes if n.kind is not Kind.REDUCE and n.arrays]
    awaited = set(live(graph.nodes, [v for n in on_arrays for v in n.inputs]))
    wanted = for_xla.union(graph.outputs) - uniform
    nodes, placed = {}, []
    stage_of: dict[Value, int] = {}
    for node in graph.nodes:
        stage = 0
        for value in node.inputs:
            ready = stage_of.get(value, 0)
            if node.kind is Kind.REDUCE and value.is_array:
                placed.append(_Placed(Sink(value, node), ready, node not in awaited))
                ready += 1
            elif node.on_xla and value.is_mapped and value not in uniform:
                ready += 1  # A launch has to store it first.
            stage = max(stage, ready)
        if node.on_xla and node.arrays:
            nodes[node] = stage
        elif node.kind is Kind.MAP and (result := node.outputs[0]) in wanted:
            placed.append(_Placed(Sink(result), stage, result not in for_xla))
        stage_of.update(dict.fromkeys(node.outputs, stage))
    return nodes, placed


def _find_reads(placed: Sequence[_Placed]) -> None:
    stored: set[Value] = set()
    for stage in sorted({p.stage for p in placed}):
        here = [p for p in placed if p.stage == stage]
        for p in here:
            p.reads = jobs.reads(p.sink, stored)
        stored.update(p.sink.value for p in here if p.sink.total is None)


def _read_by_stage(placed: Iterable[_Placed]) -> dict[int, set[Value]]:
    read = collections.defaultdict(set)
    for p in placed:
        read[p.stage].update(p.reads)
    return read


def _join_later_passes(placed: Sequence[_Placed], last: int) -> None:
    """Delays each output that can wait to the stage that already loads most of its inputs."""
    read, must_read = _read_by_stage(placed), _read_by_stage(p for p in placed if not p.can_wait)
    for p in placed:
        if p.can_wait:
            passes = [must_read[p.stage], *(read[later] for later in range(p.stage + 1, last + 1))]
            shared = [sum(v.dtype.itemsize for v in p.reads if v in arrays) for arrays in passes]
            p.stage += shared.index(max(shared))


def _wait_for_buffers(
    nodes: Mapping[Node, int],
    placed: Sequence[_Placed],
    spare: set[Value],
    aliases: Mapping[Value, Value],
) -> bool:
    """Delays each store to the last stage that reads its buffer. Returns whether any moved."""
    last_read: dict[Value, int] = collections.defaultdict(int)
    readers = [(n.inputs, stage) for n, stage in nodes.items()]
    for values, stage in readers + [(p.reads, p.stage) for p in placed]:
        last_read.update((v, stage) for v in values if stage > last_read[v])
    moved = False
    for p in placed:
        if p.can_wait and p.sink.total is None:
            value = p.sink.value
            kind = value.dtype, value.size
            fitting = [v for v in p.reads if v in spare and (v.dtype, v.size) == kind]
            buffers = [aliases[value]] if value in aliases else fitting
            stage = min((last_read[v] for v in buffers), default=0)
            if stage > p.stage:
                p.stage, moved = stage, True
    return moved


def schedule(
    graph: Graph, donated: Sequence[Value], aliases: Mapping[Value, Value]
) -> list[tuple[list[Node], list[Sink]]]:
    """Each stage's ordinary nodes and sinks. See `plan.Donation` for `donated` and `aliases`."""
    nodes, placed = _as_early_as_possible(graph)
    last = max([*nodes.values(), *(p.stage for p in placed)], default=0)
    if any(p.can_wait and p.stage < last for p in placed):
        _find_reads(placed)
        _join_later_passes(placed, last)
        _find_reads(placed)
        while _wait_for_buffers(nodes, placed, set(donated) - set(aliases.values()), aliases):
            _find_reads(placed)
    stages: list[tuple[list[Node], list[Sink]]] = [([], []) for _ in range(last + 1)]
    for node, stage in nodes.items():
        stages[stage][0].append(node)
    for p in placed:
        stages[p.stage][1].append(p.sink)
    return stages
