"""Passes that decide which nodes of a graph the kernels take, and say why they leave the rest."""

import collections
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxfused._types import Aval
from jaxfused.fusion.planning import axes, extra_passes, grouping, misfits
from jaxfused.fusion.planning.graph import MATRICES, REDUCTIONS, Graph, Kind, Node, Value, live
from jaxfused.internals import jaxprs
from jaxfused.pallas.multi_tensor import ops
from jaxfused.pallas.multi_tensor.program import Operation

_FOLDS = {"add": "add", "max": "max", "min": "min", "and": "min", "or": "max"}
_COMPLEX = frozenset(map(np.dtype, (np.complex64, np.complex128)))

_NO_SUCH_OPERATION = "not one of the kernels' elementwise operations or reductions"
_MISFIT_GROUPS = "kernels take one group size a leaf, and no sum over groups"
_REASONS = {
    "jaxfused": "it asked for implementation='xla'",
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
    """Whether a node is elementwise, a broadcast, a reshape or a reduction, whatever its dtypes."""
    return node.op is not None or node.name in REDUCTIONS or axes.is_reshape(node)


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
        in_memory = {v for n in graph.nodes if n.on_xla for v in n.arrays} - graph.uniform
        in_memory.update(graph.inputs, graph.outputs)
        for node in graph.nodes:
            if not node.on_xla and any(
                v.dtype not in ops.STORABLE and (v in in_memory or not v.is_mapped)
                for v in node.arrays
            ):
                node.kind, changed = Kind.XLA, True


def fold_of(node: Node) -> str:
    """How a reduction, or a pair of reductions, is folded. See `ops.FOLDS`."""
    return _FOLDS[REDUCTIONS.get(node.name, node.name)]


def _can_reduce(node: Node) -> bool:
    if node.name not in REDUCTIONS or not 0 < node.outputs[0].size < node.inputs[0].size:
        return False
    if node.inputs[0].dtype in ops.BOOLS:
        return node.name != "reduce_sum"
    return node.inputs[0].dtype in ops.NUMBERS and node.name not in ("reduce_and", "reduce_or")


def _by_types(graph: Graph) -> dict[Node, Kind]:
    """The nodes that a kernel could do, to go by each alone."""
    # A kernel for the real steps in a complex leaf's update would only force them into memory.
    on_complex, kinds = _complex_work(graph.nodes), {}
    is_map = functools.cache(can_map)  # Leaves of one shape ask the same.
    for node in graph.nodes:
        if node in on_complex or not node.arrays:
            continue
        operands, results = (tuple([v.aval for v in vs]) for vs in (node.inputs, node.outputs))
        if is_map(node.op, operands, results):
            if node.eqn.params.get("accuracy") is None:
                kinds[node] = Kind.MAP
        elif axes.is_spread(node) or axes.is_reshape(node):
            if node.outputs[0].dtype in ops.DTYPES:
                kinds[node] = Kind.MAP
        elif _can_reduce(node):
            kinds[node] = Kind.REDUCE
    return kinds


def _settle(graph: Graph) -> None:
    """Hands back what cannot stay on the kernels, now that other nodes have left them."""
    graph.uniform = _uniform_values(graph.nodes)
    for node in graph.nodes:
        if node.kind is Kind.REDUCE and node.inputs[0] in graph.uniform:
            node.kind = Kind.XLA
    _keep_booleans_in_registers(graph)
    graph.uniform = _uniform_values(graph.nodes)


def classify(graph: Graph, *, always_launch: bool = True, on_mesh: bool = False) -> None:
    """Marks each node that the kernels take.

    Without `always_launch`, XLA keeps the work for which a launch would add a pass over memory.
    """
    kinds = _by_types(graph)
    while True:
        for node in graph.nodes:
            node.kind = Kind.XLA if node in graph.refused else kinds.get(node, Kind.XLA)
        graph.uniform = _uniform_values(graph.nodes)
        axes.mark_statistics(graph)
        _settle(graph)
        if not always_launch and extra_passes.avoid(graph):
            _settle(graph)
        refused = dict.fromkeys(grouping.misfits(graph), _MISFIT_GROUPS)
        if not (refused := refused or misfits.find(graph, on_mesh=on_mesh)):
            return
        graph.refused |= refused
        for value in (v for node in graph.nodes for v in node.inputs + node.outputs):
            value.is_array = value.size > 1


def _is_leading(node: Node) -> bool:
    """Whether a reduction keeps only leading axes."""
    return node.name in _FOLDS or (
        axes.pattern_of(node, node.inputs[0]) == axes.leading(node.outputs[0].size)
    )


def merge_reductions(graph: Graph) -> None:
    """Makes one node of `sum(a) + sum(b) + c`, so that a global norm is one reduction.

    The sums may keep leading axes, as those of a `vmap`.
    """
    uses = collections.Counter([*graph.outputs, *(v for n in graph.nodes for v in n.inputs)])
    for node in graph.nodes:
        if node.name not in _FOLDS or any(v.is_array for v in node.inputs + node.outputs):
            continue
        if node.name in ("and", "or") and node.outputs[0].dtype not in ops.BOOLS:
            continue
        terms: list[Value] = []
        for value in node.inputs:
            part = value.node
            alone = uses[value] == 1 and value.aval.shape == node.outputs[0].aval.shape
            is_part = part and part.kind is Kind.REDUCE and alone and _is_leading(part)
            if part and is_part and fold_of(part) == fold_of(node):
                node.kind = Kind.REDUCE
                terms += part.inputs
                part.inputs = []
            else:
                terms.append(value)
        node.inputs = terms
    graph.nodes = live(graph.nodes, graph.outputs)


def holds_a_fused_function(node: Node) -> bool:
    """Such a function is lowered by itself, and makes its own report."""
    inside = (x for body in jaxprs.bodies(node.eqn) for x in jaxprs.equations(body))
    return node.op is None and any(x.primitive.name == "jaxfused" for x in (node.eqn, *inside))


class Obstacle(NamedTuple):
    """Work on arrays that kernels cannot do."""

    name: str
    reason: str
    is_dtype: bool  # Whether they lack its dtype.
    size: int


def obstacles(graph: Graph) -> Iterator[Obstacle]:
    on_complex = _complex_work(graph.nodes)
    for node in graph.nodes:
        name, arrays = node.name, [v for v in node.arrays if v not in graph.uniform]
        if node.kind is not Kind.XLA or not arrays or name == MATRICES:
            continue
        if name == "cond" and holds_a_fused_function(node):
            continue
        usable = ops.NUMBERS if node.op or name in REDUCTIONS else ops.STORABLE
        refused = next((v.dtype for v in arrays if v.dtype not in usable), on_complex.get(node))
        reason = graph.refused.get(node) or _REASONS.get(name, _NO_SUCH_OPERATION)
        if refused is not None:
            reason = f"kernels do not work on {refused} arrays"
        yield Obstacle(name, reason, refused is not None, max(v.size for v in arrays))


def left_to_xla(graph: Graph) -> tuple[list[str], list[str]]:
    """What works on arrays outside the kernels: because of a dtype, and for any other reason."""
    by_dtype: dict[str, set[str]] = collections.defaultdict(set)
    by_operation: collections.Counter[tuple[str, str]] = collections.Counter()
    for name, reason, is_dtype, _ in obstacles(graph):
        if is_dtype:
            by_dtype[reason].add(name)
        else:
            by_operation[name, reason] += 1
    dtype_notes = [f"{', '.join(sorted(names))}: {why}" for why, names in by_dtype.items()]
    other_notes = [f"{count} x {name}: {why}" for (name, why), count in by_operation.items()]
    if count := axes.outputs_without_a_leaf(graph):
        other_notes.append(f"{count} x work on broadcasts alone: it reads no leaf of their size")
    if count := sum(node.kind is Kind.XLA_FUSION for node in graph.nodes):
        reason = "a launch for them would add a pass over memory"
        other_notes.append(f"{count} x other operations on the same leaves: {reason}")
    return dtype_notes, other_notes
