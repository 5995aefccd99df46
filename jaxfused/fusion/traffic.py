"""Leaves to XLA the work for which a launch would add a pass over memory.

XLA does elementwise work in the same loop as the broadcast, the row sum or the random numbers next
to it. A kernel in the middle would force its operands and results into memory.
"""

from jaxfused.fusion.graph import Graph, Kind, Node, Value, is_apart
from jaxfused.fusion.regions import Regions

# XLA too has the operands and results of these in memory.
_OPAQUE = {"dot_general", "conv_general_dilated", "sort", "while", "scan"}


def _opaque_nodes(graph: Graph) -> set[Node]:
    """These, collectives, and changes of sharding on the way into or out of the function."""
    ends = {*graph.inputs, *graph.outputs}
    return {
        node
        for node in graph.nodes
        if node.name in _OPAQUE
        or is_apart(node.eqn)
        or (node.eqn.effects and node.name != "cond")
        or (node.name in ("reshard", "sharding_constraint") and not ends.isdisjoint(node.arrays))
    }


def _looped_over(node: Node) -> list[Value]:
    """The arrays that XLA could keep in registers between this node and its neighbours."""
    if node.name == "cond":  # XLA moves work on the results into the branches.
        return [v for v in node.outputs if v.is_array]
    return node.arrays


def avoid_extra_passes(graph: Graph) -> None:
    """Marks the work that XLA could do in one loop with work that only XLA can do."""
    uniform, opaque = graph.uniform, _opaque_nodes(graph)
    nodes = [node for node in graph.nodes if node not in opaque]
    if all(uniform.issuperset(_looped_over(n)) for n in nodes if n.kind is Kind.XLA):
        return
    arrays = {n: [v for v in _looped_over(n) if v not in uniform] for n in nodes}
    nodes = [node for node in nodes if arrays[node]]
    regions = Regions()
    for node in nodes:
        for value in arrays[node]:
            if value.node is not None and value.node not in opaque:
                regions.join(node, value.node)
    # Regions that write also share a loop over a common operand. A norm has a pass of its own.
    on_xla = [node for node in nodes if node.kind is Kind.XLA]
    in_memory = {*graph.outputs, *(v for n in graph.nodes if n.kind is Kind.XLA for v in n.arrays)}
    writers = [n for n in nodes if any(v.is_array and v in in_memory for v in n.outputs)]
    writing = set(map(regions.of, on_xla + writers))
    for node in [node for node in nodes if regions.of(node) in writing]:
        for value in arrays[node]:
            regions.join(node, value)
    lost = set(map(regions.of, on_xla))
    for node in nodes:
        if node.kind is not Kind.XLA and regions.of(node) in lost:
            node.kind = Kind.BESIDE_XLA


def left_to_xla(graph: Graph) -> list[str]:
    count = sum(node.kind is Kind.BESIDE_XLA for node in graph.nodes)
    reason = "a launch for them would add a pass over memory"
    return [f"{count} x other operations on the same leaves: {reason}"] if count else []
