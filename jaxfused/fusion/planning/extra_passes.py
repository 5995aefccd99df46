"""Gives back to XLA what it would fuse with work that only XLA can do.

XLA does elementwise work in the same loop as a transpose or the random numbers next to it. A kernel
in the middle would force its operands and results into memory.
"""

from collections.abc import Set

from jaxfused.fusion.planning.graph import UNFUSIBLE, Graph, Kind, Node, UnionFind, Value
from jaxfused.fusion.planning.misfits import ONLY_A_COPY


def _unfusible_nodes(graph: Graph) -> set[Node]:
    """`UNFUSIBLE`, reshapes of buffers, collectives, and reshardings at the function's ends."""
    ends = {*graph.inputs, *graph.outputs}
    return {
        node
        for node in graph.nodes
        if node.name in UNFUSIBLE
        or graph.refused.get(node) == ONLY_A_COPY
        or (node.eqn.effects and node.name != "cond")
        or (node.name in ("reshard", "sharding_constraint") and not ends.isdisjoint(node.arrays))
    }


def _looped_over(node: Node) -> list[Value]:
    """The arrays that XLA could keep in registers between this node and its neighbours."""
    if node.name == "cond":  # XLA moves work on the results into the branches.
        return [v for v in node.outputs if v.is_array]
    return node.arrays


def _inner_updates(arrays: dict[Node, list[Value]]) -> set[Node]:
    """The work of inner optimizers that would have the kernels alone, and all that follows it.

    A wrapper must not cost them those. If XLA's work follows, they would have missed anyway.
    """
    mixed = {node.call for node in arrays if node.kind is Kind.XLA}
    inside, parts = set[Node](), UnionFind()
    for node, values in arrays.items():
        earlier = [v.node for v in values if v.node in inside]
        if earlier or (node.call is not None and node.call not in mixed):
            inside.add(node)
            for other in earlier:
                parts.union(node, other)
    lost = {parts.find(node) for node in inside if node.kind is Kind.XLA}
    return {node for node in inside if parts.find(node) not in lost}


def _fused_with_xla(graph: Graph, arrays: dict[Node, list[Value]], apart: Set[Node]) -> list[Node]:
    nodes, fusions = [node for node in arrays if node not in apart], UnionFind()
    for node in nodes:
        for value in arrays[node]:
            if value.node is not None and value.node not in apart:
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
    return [node for node in nodes if node.kind is not Kind.XLA and fusions.find(node) in lost]


def avoid(graph: Graph) -> bool:
    """Returns whether any node left the kernels."""
    uniform, unfusible = graph.uniform, _unfusible_nodes(graph)
    nodes = [node for node in graph.nodes if node not in unfusible]
    if all(uniform.issuperset(_looped_over(n)) for n in nodes if n.kind is Kind.XLA):
        return False
    arrays = {n: own for n in nodes if (own := [v for v in _looped_over(n) if v not in uniform])}
    handed_back = _fused_with_xla(graph, arrays, unfusible | _inner_updates(arrays))
    for node in handed_back:
        node.kind = Kind.XLA_FUSION
    return bool(handed_back)
