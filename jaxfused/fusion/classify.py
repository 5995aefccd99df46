"""Passes that decide which nodes of a graph the kernels take, and say why they leave the rest."""

import collections
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from jaxfused.fusion.graph import Graph, Kind, Node, Value, live
from jaxfused.pallas import ops


def is_elementwise(name: str, operands: Sequence[Any], results: Sequence[Any]) -> bool:
    """Whether an equation, given by its types, maps arrays of one shape in a way kernels take."""
    if len(results) != 1 or not all(hasattr(a, "dtype") for a in (*operands, *results)):
        return False
    (result,) = results
    sizes = [a.size for a in (*operands, result)]
    if not all(isinstance(size, int) for size in sizes) or result.size <= 1:
        return False
    may_be_array = name != "broadcast_in_dim"
    return all(
        a.size == 1 or (may_be_array and a.shape == result.shape) for a in operands
    ) and ops.supports(name, [a.dtype for a in operands], result.dtype)


def uniform_values(nodes: Sequence[Node]) -> set[Value]:
    """The mapped values that are made from scalars alone. A launch needs an array to run over."""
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
            v.dtype if jnp.issubdtype(v.dtype, jnp.complexfloating) else found.get(v.node)
            for v in node.inputs
            if v.is_array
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
            if node.kind is Kind.MAP and any(
                v.is_array and v.dtype not in ops.STORABLE and (v in in_memory or v.node is None)
                for v in node.inputs + node.outputs
            ):
                node.kind, changed = Kind.XLA, True


def _mark_sums(graph: Graph, nodes: Sequence[Node]) -> None:
    """Marks whole-array sums, and folds `sum(a) + sum(b) + c` into one node."""
    uniform = uniform_values(graph.nodes)
    uses = collections.Counter([*graph.outputs, *(v for n in graph.nodes for v in n.inputs)])
    for node in nodes:
        name = node.eqn.primitive.name
        if name not in ("reduce_sum", "add"):
            continue
        (total,) = node.outputs
        if total.aval.shape != () or total.dtype not in ops.SUMMABLE:
            continue
        if name == "reduce_sum":
            if node.inputs[0].is_array and node.inputs[0] not in uniform:
                node.kind = Kind.SUM
            continue
        terms: list[Value] = []
        for value in node.inputs:
            if value.node is not None and value.node.kind is Kind.SUM and uses[value] == 1:
                node.kind = Kind.SUM
                terms += value.node.inputs
                value.node.inputs = []
            else:
                terms.append(value)
        node.inputs = terms


def classify(graph: Graph) -> None:
    """Sets the kind of each node."""
    # A kernel for the real steps in a complex leaf's update would only force them into memory.
    on_complex = _complex_work(graph.nodes)
    candidates = [node for node in graph.nodes if node not in on_complex]
    for node in candidates:
        operands, results = ([v.aval for v in vs] for vs in (node.inputs, node.outputs))
        if is_elementwise(node.eqn.primitive.name, operands, results):
            node.kind = Kind.MAP
    _keep_booleans_in_registers(graph)
    _mark_sums(graph, candidates)
    graph.nodes = live(graph.nodes, graph.outputs)


def is_fed_by_control_flow(graph: Graph) -> bool:
    """Whether a kernel would work on arrays that a conditional or a loop has just written."""
    return any(
        v.is_array and v.node is not None and v.node.eqn.primitive.name in ("cond", "while", "scan")
        for node in graph.nodes
        if node.kind is Kind.MAP
        for v in node.inputs
    )


def left_to_xla(graph: Graph) -> tuple[list[str], list[str]]:
    """What works on arrays outside the kernels: because of a dtype, and for any other reason."""
    uniform, on_complex = uniform_values(graph.nodes), _complex_work(graph.nodes)
    by_dtype: dict[str, set[str]] = collections.defaultdict(set)
    by_operation: collections.Counter[str] = collections.Counter()
    for node in graph.nodes:
        arrays = [v for v in node.inputs + node.outputs if v.is_array and v not in uniform]
        if node.kind is not Kind.XLA or not arrays:
            continue
        name = node.eqn.primitive.name
        refused = next(
            (v.dtype for v in arrays if v.dtype not in ops.STORABLE), on_complex.get(node)
        )
        if refused is not None:
            by_dtype[str(refused)].add(name)
        else:
            by_operation[name] += 1
    return (
        [
            f"{', '.join(sorted(names))}: kernels do not load or store {dtype} arrays"
            for dtype, names in by_dtype.items()
        ],
        [
            f"{count} x a function that asked for implementation='xla'"
            if name == "jaxfused"
            else f"{count} x {name}: not one of the kernels' elementwise operations or whole sums"
            for name, count in by_operation.items()
        ],
    )
