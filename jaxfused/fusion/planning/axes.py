"""Finds a graph's work along axes, and its statistics.

A statistic is a small array that is reduced from a leaf or broadcast to one, such as a row's mean,
or the step count of each member of a `vmap`. So is all that elementwise work ties to it. Statistics
are treated as scalars are: XLA computes them, and a kernel finds them in a table.
"""

from collections.abc import Hashable

from jaxfused.fusion.planning import views
from jaxfused.fusion.planning.graph import (
    REDUCTIONS,
    Graph,
    Kind,
    Node,
    UnionFind,
    Value,
)
from jaxfused.fusion.planning.views import Pattern
from jaxfused.pallas.multi_tensor import ops

_MOST_AVERAGES = 2**14  # A larger state that no broadcast reads is a leaf.
_OF_A_LEAF = "its operand or its result is itself a leaf, as a bias or a mean gradient is"


def _keeps_order(node: Node) -> bool:
    if node.name == "broadcast_in_dim":
        return sorted(axes := node.eqn.params["broadcast_dimensions"]) == list(axes)
    return node.name == "squeeze" or (node.name == "reshape" and not node.eqn.params["dimensions"])


def is_reshape(node: Node) -> bool:
    """Whether a node's result is its operand's elements, in their order."""
    may_be = node.name in REDUCTIONS or _keeps_order(node)  # A reduction over axes of extent 1 is.
    return may_be and node.inputs[0].size == node.outputs[0].size


def is_spread(node: Node) -> bool:
    """Whether a node broadcasts several values along further axes."""
    if node.op is not ops.BROADCAST:
        return False
    return 1 < node.inputs[0].size < node.outputs[0].size and _keeps_order(node)


def is_partial_reduction(node: Node) -> bool:
    return node.kind is Kind.REDUCE and node.outputs[0].size > 1


def pattern_of(node: Node, array: Value) -> Pattern:
    """Of a broadcast's operand in its result, or of a reduction's result in one of its arrays."""
    shape = array.aval.shape
    if node.op is ops.BROADCAST:
        pairs = zip(node.eqn.params["broadcast_dimensions"], node.inputs[0].aval.shape, strict=True)
        return views.pattern(shape, (axis for axis, extent in pairs if extent > 1))
    if node.name in REDUCTIONS:
        return views.pattern(shape, set(range(len(shape))) - set(node.eqn.params["axes"]))
    return leading(node.outputs[0].size)  # See `classify.merge_reductions`.


def leading(count: int) -> Pattern:
    """Of a statistic with one value for each of `count` equal runs."""
    return views.pattern((count,), [0])


def statistic_of(node: Node) -> Value:
    return node.outputs[0] if node.kind is Kind.REDUCE else node.inputs[0]


def work_along_axes(graph: Graph) -> list[Node]:
    return [
        node
        for node in graph.nodes
        if is_partial_reduction(node) or (node.kind is Kind.MAP and is_spread(node))
    ]


def _of_members(graph: Graph) -> list[Value]:
    """What was a scalar before `vmap`."""
    return [
        value
        for node in graph.nodes
        if node.members > 1
        for value in node.arrays
        if value.size == node.members and value not in graph.uniform
    ]


def _updated(graph: Graph, along_axes: list[Node], tied: UnionFind) -> set[Hashable]:
    """The sets of tied values that are leaves, although they are reduced from larger arrays.

    An inner optimizer works on them and does not take them for statistics. Or they are large, come
    in as arguments, and go back into no leaf.
    """
    within = {
        (tied.find(statistic_of(node)), call)
        for node in along_axes
        for call in (node.call.nesting if node.call else ())
    }
    found = {
        tied.find(node)
        for node in graph.nodes
        if node.call and (tied.find(node), node.call) not in within
        if any(v.size > 1 and node.members % v.size for v in node.outputs)
    }
    spread = {tied.find(node.inputs[0]) for node in along_axes if node.kind is Kind.MAP}
    return found | {tied.find(v) for v in graph.inputs if v.size > _MOST_AVERAGES} - spread


def mark_statistics(graph: Graph) -> None:
    """Takes the statistics and the work on them from the arrays. `graph.uniform` has none yet."""
    along_axes, of_members = work_along_axes(graph), _of_members(graph)
    if not (along_axes or of_members):
        return
    tied = UnionFind()

    def own(values: list[Value]) -> list[Value]:
        return [v for v in values if v.size > 1 and v not in graph.uniform]

    for node in graph.nodes:
        is_elementwise = node.op not in (None, ops.BROADCAST, *ops.ON_GROUPS)
        if is_elementwise or is_reshape(node):
            for value in own(node.arrays):
                tied.union(node, value)
    small = set(map(tied.find, of_members))
    updated = _updated(graph, along_axes, tied) - small
    for node in along_axes:
        if (statistic := statistic_of(node)) in graph.uniform or tied.find(statistic) in updated:
            node.kind, graph.refused[node] = Kind.XLA, _OF_A_LEAF
        else:
            small.add(tied.find(statistic))
    for node in graph.nodes:
        inputs = own(node.inputs) if node.kind is Kind.XLA else []
        grows = sum(v.size for v in node.outputs) > sum(v.size for v in node.inputs)
        if inputs and not grows and small.issuperset(map(tied.find, inputs)):
            small.update(map(tied.find, own(node.outputs)))
    for node in graph.nodes:
        values = own(node.inputs + node.outputs)
        statistics = [v for v in values if tied.find(v) in small]
        for value in statistics:
            value.is_array = False
        if statistics and len(statistics) == len(values):
            node.kind = Kind.STATISTIC
        elif statistics and node.op in ops.ON_GROUPS:
            node.kind = Kind.XLA


def outputs_without_a_leaf(graph: Graph) -> int:
    """How many outputs are made from broadcasts alone, as if `vmap`'s members share all arrays."""
    spread: set[Value] = set()
    for node in graph.nodes:
        if node.outputs[0] in graph.uniform and (is_spread(node) or spread & {*node.inputs}):
            spread.update(node.outputs)
    return len(spread.intersection(graph.outputs))
