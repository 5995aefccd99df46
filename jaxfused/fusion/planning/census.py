"""Counts the parameters that a graph updates, on the kernels and on XLA."""

import collections
from collections.abc import Hashable
from typing import NamedTuple

from jaxfused._types import Jaxpr
from jaxfused.fusion.planning import axes, classify
from jaxfused.fusion.planning.graph import UNFUSIBLE, Graph, Node, UnionFind, Value, build
from jaxfused.fusion.planning.rewrites import REWRITES
from jaxfused.pallas.multi_tensor import ops


class Census(NamedTuple):
    on_kernels: int
    on_xla: int


def _ties(node: Node) -> bool:
    """Whether a node's result belongs to the leaf of its operands, whoever computes it."""
    is_move = node.name in ("reshard", "sharding_constraint", "reshape")
    return node.op is not None or is_move or axes.is_reshape(node)


def take(graph: Graph) -> Census:
    """A leaf counts if elementwise work leads from an argument to a result.

    What goes into a matrix product is no parameter: Muon's momentum would count a second time.
    """
    leaves, shared = UnionFind(), set[Value]()
    for node in filter(_ties, graph.nodes):
        (result,), own = node.outputs, [v for v in node.inputs if v.is_array and v not in shared]
        own = [v for v in own if v.size == result.size or node.op in ops.ON_GROUPS]
        if not own:  # A broadcast, which leaves of one shape have in common.
            shared.add(result)
        for value in own:
            leaves.union(value, result)
    counted = set(map(leaves.find, graph.inputs))
    counted -= {leaves.find(v) for x in graph.nodes if x.name in UNFUSIBLE for v in x.inputs}
    results: dict[Hashable, list[Value]] = collections.defaultdict(list)
    for value in graph.outputs:
        if value.is_array and value.node and leaves.find(value) in counted:
            results[leaves.find(value)].append(value)
    on_kernels = {leaves.find(x.outputs[0]) for x in graph.nodes if x.outputs[0].is_mapped}
    sizes = {leaf: max(v.size for v in values) for leaf, values in results.items()}
    taken = sum(size for leaf, size in sizes.items() if leaf in on_kernels)
    return Census(taken, sum(sizes.values()) - taken)


def count(jaxpr: Jaxpr) -> int:
    """All the parameters that a pure closed jaxpr updates."""
    graph = build(jaxpr, REWRITES)
    classify.classify(graph)  # Statistics are no parameters.
    return sum(take(graph))
