"""Passes that decide which nodes of a graph the kernels take, and say why they leave the rest."""

import collections
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxfused._types import Aval
from jaxfused.fusion.planning import grouping
from jaxfused.fusion.planning.graph import Graph, Kind, Node, UnionFind, Value, live
from jaxfused.pallas.multi_tensor import ops
from jaxfused.pallas.multi_tensor.program import Operation

# Each reduction, and the primitive that does the same to a pair.
REDUCTIONS = {
    "reduce_sum": "add",
    "reduce_max": "max",
    "reduce_min": "min",
    "reduce_and": "and",
    "reduce_or": "or",
}
_FOLDS = {"add": "add", "max": "max", "min": "min", "and": "min", "or": "max"}
_COMPLEX = frozenset(map(np.dtype, (np.complex64, np.complex128)))
# XLA fuses nothing with these, so it too has their operands and results in memory.
_UNFUSIBLE = {"dot_general", "conv_general_dilated", "sort", "while", "scan", "opaque"}

_NO_SUCH_OPERATION = "not one of the kernels' elementwise operations or whole-leaf reductions"
_REASONS = {
    "jaxfused": "it asked for implementation='xla'",
    **{x.name: "kernels take one group size a leaf, and no sum over groups" for x in ops.ON_GROUPS},
    "cond": "it spares work on some steps, or its branches hold work that kernels cannot do",
}


def can_map(op: Operation | None, operands: Sequence[Aval], results: Sequence[Aval]) -> bool:
    """Whether a kernel takes an operation on these types: scalars, and arrays of one shape."""
    if op is None or not all(hasattr(a, "dtype") for a in (*operands, *results)):
        return False
    (result,) = results
    if not all(isinstance(a.size, int) for a in (*operands, result)) or result.size <= 1:
        return False
    return all(
        a.size == 1 or (a.shape == result.shape and op is not ops.BROADCAST) or op in ops.ON_GROUPS
        for a in operands
    ) and op.accepts([a.dtype for a in operands], result.dtype)


def is_one_pass(node: Node) -> bool:
    """Whether a node is elementwise or a whole-leaf reduction, whatever its dtypes."""
    if node.name in REDUCTIONS:
        return node.outputs[0].size == 1
    has_one_shape = len({v.aval.shape for v in node.arrays}) == 1
    return node.op in ops.ON_GROUPS or (node.op is not None and has_one_shape)


def _uniform_values(nodes: Sequence[Node]) -> set[Value]:
    uniform: set[Value] = set()
    for node in nodes:
        if node.kind is Kind.MAP and all(v in uniform or not v.is_array for v in node.inputs):
            uniform.update(node.outputs)
    return uniform


def _complex_work(nodes: Sequence[Node]) -> dict[Node, Any]:
    """The nodes that work only on complex arrays or on their parts, with the complex dtype."""
    found: dict[Any, Any] = {}
    for node in nodes:
        origins = [
            v.dtype if v.dtype in _COMPLEX else found.get(v.node) for v in node.inputs if v.is_array
        ]
        if origins and all(dtype is not None for dtype in origins):
            found[node] = origins[0]
    return found


def _keep_booleans_in_registers(graph: Graph) -> None:
    """Hands back to XLA each node that would have to load or store a boolean array."""
    changed = True
    while changed:
        changed = False
        in_memory = {v for n in graph.nodes if n.kind is Kind.XLA for v in n.inputs + n.outputs}
        in_memory.update(graph.inputs, graph.outputs)
        for node in graph.nodes:
            if node.kind is not Kind.XLA and any(
                v.is_array and v.dtype not in ops.STORABLE and (v in in_memory or v.node is None)
                for v in node.inputs + node.outputs
            ):
                node.kind, changed = Kind.XLA, True


def fold_of(node: Node) -> str:
    """How a reduction, or a pair of reductions, is folded. See `ops.FOLDS`."""
    return _FOLDS[REDUCTIONS.get(node.name, node.name)]


def _is_whole_reduction(node: Node, uniform: set[Value]) -> bool:
    if node.name not in REDUCTIONS or node.outputs[0].aval.shape != ():
        return False
    (array,) = node.inputs
    if not array.is_array or array in uniform:
        return False
    if array.dtype in ops.BOOLS:
        return array.is_mapped and node.name != "reduce_sum"
    return array.dtype in ops.NUMBERS and node.name not in ("reduce_and", "reduce_or")


def classify(graph: Graph) -> None:
    """Marks each node that a kernel can do."""
    # A kernel for the real steps in a complex leaf's update would only force them into memory.
    on_complex = _complex_work(graph.nodes)
    candidates = [node for node in graph.nodes if node not in on_complex]
    is_map = functools.cache(can_map)  # Leaves of one shape ask the same.
    for node in candidates:
        operands, results = (tuple([v.aval for v in vs]) for vs in (node.inputs, node.outputs))
        if is_map(node.op, operands, results) and node.eqn.params.get("accuracy") is None:
            node.kind = Kind.MAP
    graph.uniform = _uniform_values(graph.nodes)
    for node in candidates:
        if _is_whole_reduction(node, graph.uniform):
            node.kind = Kind.REDUCE
    while True:
        _keep_booleans_in_registers(graph)
        graph.uniform = _uniform_values(graph.nodes)
        if not (misfits := grouping.misfits(graph)):
            return
        for node in misfits:
            node.kind = Kind.XLA


def merge_reductions(graph: Graph) -> None:
    """Makes one node of `sum(a) + sum(b) + c`, so that a global norm is one reduction."""
    uses = collections.Counter([*graph.outputs, *(v for n in graph.nodes for v in n.inputs)])
    for node in graph.nodes:
        if node.name not in _FOLDS or node.outputs[0].aval.shape != ():
            continue
        if node.name in ("and", "or") and node.outputs[0].dtype not in ops.BOOLS:
            continue
        terms: list[Value] = []
        for value in node.inputs:
            part = value.node
            alone = uses[value] == 1
            if part and part.kind is Kind.REDUCE and alone and fold_of(part) == fold_of(node):
                node.kind = Kind.REDUCE
                terms += part.inputs
                part.inputs = []
            else:
                terms.append(value)
        node.inputs = terms
    graph.nodes = live(graph.nodes, graph.outputs)


def _unfusible_nodes(graph: Graph) -> set[Node]:
    """`_UNFUSIBLE`, collectives, and changes of sharding on the way into or out of the function."""
    ends = {*graph.inputs, *graph.outputs}
    return {
        node
        for node in graph.nodes
        if node.name in _UNFUSIBLE
        or (node.eqn.effects and node.name != "cond")
        or (node.name in ("reshard", "sharding_constraint") and not ends.isdisjoint(node.arrays))
    }


def _looped_over(node: Node) -> list[Value]:
    """The arrays that XLA could keep in registers between this node and its neighbours."""
    if node.name == "cond":  # XLA moves work on the results into the branches.
        return [v for v in node.outputs if v.is_array]
    return node.arrays


def avoid_extra_passes(graph: Graph) -> None:
    """Gives back to XLA what it would fuse with work that only XLA can do.

    XLA does elementwise work in the same loop as a broadcast, a row sum or the random numbers next
    to it, as in Adafactor. A kernel in the middle would force its operands and results into memory.
    """
    uniform, unfusible = graph.uniform, _unfusible_nodes(graph)
    nodes = [node for node in graph.nodes if node not in unfusible]
    if all(uniform.issuperset(_looped_over(n)) for n in nodes if n.kind is Kind.XLA):
        return
    arrays = {n: [v for v in _looped_over(n) if v not in uniform] for n in nodes}
    nodes = [node for node in nodes if arrays[node]]
    fusions = UnionFind()
    for node in nodes:
        for value in arrays[node]:
            if value.node is not None and value.node not in unfusible:
                fusions.union(node, value.node)
    # Fusions that write also merge over a common operand. A norm has a pass of its own.
    on_xla = [node for node in nodes if node.kind is Kind.XLA]
    in_memory = {*graph.outputs, *(v for n in graph.nodes if n.kind is Kind.XLA for v in n.arrays)}
    writers = [n for n in nodes if any(v.is_array and v in in_memory for v in n.outputs)]
    writing = set(map(fusions.find, on_xla + writers))
    for node in [node for node in nodes if fusions.find(node) in writing]:
        for value in arrays[node]:
            fusions.union(node, value)
    lost = set(map(fusions.find, on_xla))
    for node in nodes:
        if node.kind is not Kind.XLA and fusions.find(node) in lost:
            node.kind = Kind.XLA_FUSION


def left_to_xla(graph: Graph) -> tuple[list[str], list[str]]:
    """What works on arrays outside the kernels: because of a dtype, and for any other reason."""
    on_complex = _complex_work(graph.nodes)
    by_dtype: dict[str, set[str]] = collections.defaultdict(set)
    by_operation: collections.Counter[str] = collections.Counter()
    for node in graph.nodes:
        arrays = [v for v in node.arrays if v not in graph.uniform]
        if node.kind is not Kind.XLA or not arrays or node.name == "opaque":
            continue
        name = node.name
        usable = ops.NUMBERS if node.op or name in REDUCTIONS else ops.STORABLE
        refused = next((v.dtype for v in arrays if v.dtype not in usable), on_complex.get(node))
        if refused is not None:
            by_dtype[str(refused)].add(name)
        else:
            by_operation[name] += 1
    dtype_notes = [
        f"{', '.join(sorted(names))}: kernels do not work on {dtype} arrays"
        for dtype, names in by_dtype.items()
    ]
    other_notes = [
        f"{count} x {name}: {_REASONS.get(name, _NO_SUCH_OPERATION)}"
        for name, count in by_operation.items()
    ]
    if count := sum(node.kind is Kind.XLA_FUSION for node in graph.nodes):
        reason = "a launch for them would add a pass over memory"
        other_notes.append(f"{count} x other operations on the same leaves: {reason}")
    return dtype_notes, other_notes
