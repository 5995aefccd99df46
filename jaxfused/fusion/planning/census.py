"""Counts the parameters that a graph updates, on the kernels and on XLA."""

import collections
from collections.abc import Container, Hashable
from typing import NamedTuple

from jaxfused._types import Jaxpr
from jaxfused.fusion.planning import axes, classify, stacks
from jaxfused.fusion.planning.graph import (
    REDUCTIONS,
    UNFUSIBLE,
    Graph,
    Node,
    UnionFind,
    Value,
    before,
    build,
)
from jaxfused.fusion.planning.rewrites import REWRITES
from jaxfused.pallas.multi_tensor import ops


class Census(NamedTuple):
    on_kernels: int
    on_xla: int


# They keep the order of the elements, and XLA may do them without a pass.
_MOVES = ("reshard", "sharding_constraint", "reshape", "squeeze", "broadcast_in_dim")


def _ties(node: Node) -> bool:
    """Whether a node's result belongs to the leaf of its operands, whoever computes it."""
    return node.op is not None or node.name in _MOVES or axes.is_reshape(node)


def _leaves(graph: Graph) -> UnionFind:
    leaves, shared = UnionFind(), set[Value]()
    for node in filter(_ties, graph.nodes):
        (result,), own = node.outputs, [v for v in node.inputs if v.is_array and v not in shared]
        own = [v for v in own if v.size == result.size or node.op in ops.ON_GROUPS]
        if not own:  # A broadcast, which leaves of one shape have in common.
            shared.add(result)
        for value in own:
            leaves.union(value, result)
    return leaves


def _moments(graph: Graph, leaves: UnionFind, updated: Container[Hashable]) -> set[Hashable]:
    """The leaves that are updated on the way to another, as by Muon or in `optax.flatten`."""
    found = {leaves.find(v) for x in graph.nodes if x.name in UNFUSIBLE for v in x.inputs}
    for node in reversed(graph.nodes):
        if len(node.inputs) == 1 and node.name not in REDUCTIONS and not _ties(node):
            own = leaves.find(node.inputs[0])
            if any(x in updated or x in found for x in set(map(leaves.find, node.outputs)) - {own}):
                found.add(own)
    return found


def take(graph: Graph) -> Census:
    """A leaf counts if elementwise work leads from an argument to a result."""
    leaves = _leaves(graph)
    given = set(map(leaves.find, graph.inputs))
    results: dict[Hashable, list[Value]] = collections.defaultdict(list)
    for value in graph.outputs:
        if value.is_array and value.node and leaves.find(value) in given:
            results[leaves.find(value)].append(value)
    sizes = {True: 0, False: 0}
    for leaf in results.keys() - _moments(graph, leaves, results):
        is_stored = any(v.is_mapped or before(v, *_MOVES).is_mapped for v in results[leaf])
        sizes[is_stored] += max(v.size for v in results[leaf])
    return Census(on_kernels=sizes[True], on_xla=sizes[False])


def count(jaxpr: Jaxpr) -> int:
    """All the parameters that a pure closed jaxpr updates."""
    graph = build(jaxpr, REWRITES)
    stacks.separate(graph)
    classify.classify(graph)  # Statistics are no parameters.
    return sum(take(graph))
