"""Finds a graph's work along axes, its statistics, and the leaves that kernels cannot tile.

A statistic is a small array that is reduced from a leaf or broadcast to one, such as a row's mean,
or the step count of each member of a `vmap`. So is all that elementwise work ties to it. Statistics
are treated as scalars are: XLA computes them, and a kernel finds them in a table.
"""

import collections
import dataclasses
import itertools
from collections.abc import Hashable, Iterator, Set

from jaxfused.fusion.planning import views
from jaxfused.fusion.planning.graph import (
    REDUCTIONS,
    UNFUSIBLE,
    Graph,
    Kind,
    Node,
    UnionFind,
    Value,
    find_leaves,
)
from jaxfused.fusion.planning.views import Pattern
from jaxfused.pallas.multi_tensor import ops

_MOST_AVERAGES = 2**14  # A larger state that no broadcast reads is a leaf.
_NOT_TILED = "kernels cannot tile these axes well, as with very short rows or a large broadcast"
_ACTIVATIONS = "it works on activations, next to a matrix product or a loop"
_OF_A_LEAF = "its operand or its result is itself a leaf, as a bias or a mean gradient is"
ONLY_A_COPY = "a kernel would only copy its operand"
_SPLIT = "on a mesh, a leaf's arrays need one shape, and its statistics whole axes of that"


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


def _is_partial_reduction(node: Node) -> bool:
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


def _statistic_of(node: Node) -> Value:
    return node.outputs[0] if node.kind is Kind.REDUCE else node.inputs[0]


def _along_axes(graph: Graph) -> list[Node]:
    return [
        node
        for node in graph.nodes
        if _is_partial_reduction(node) or (node.kind is Kind.MAP and is_spread(node))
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
        (tied.find(_statistic_of(node)), call)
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
    along_axes, of_members = _along_axes(graph), _of_members(graph)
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
        if (statistic := _statistic_of(node)) in graph.uniform or tied.find(statistic) in updated:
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


@dataclasses.dataclass
class _Leaf:
    """The kernels' work on a leaf that is more than elementwise, and its arrays."""

    patterns: dict[Node, Pattern] = dataclasses.field(default_factory=dict)
    reshapes: set[Node] = dataclasses.field(default_factory=set)
    arrays: set[Value] = dataclasses.field(default_factory=set)
    group: int = 1


def _leaves(graph: Graph) -> Iterator[_Leaf]:
    found: dict[Hashable, _Leaf] = collections.defaultdict(_Leaf)
    leaves, behind = find_leaves(graph), dict[Value, list[Node]]()  # Of the uniform arrays.
    for node in graph.nodes:
        if node.on_xla:
            continue
        special = [node] * (is_spread(node) or is_reshape(node) or _is_partial_reduction(node))
        special += dict.fromkeys(x for v in node.inputs for x in behind.get(v, ()))
        if node.outputs[0] in graph.uniform:
            behind[node.outputs[0]] = special
            continue
        leaf = found[leaves.find(node)]
        leaf.arrays.update(v for v in node.arrays if v not in graph.uniform)
        if node.op in ops.ON_GROUPS:
            leaf.group = max(v.size for v in node.arrays) // min(v.size for v in node.arrays)
        for x in special:
            if is_reshape(x):
                leaf.reshapes.add(x)
            else:
                leaf.patterns[x] = pattern_of(x, x.arrays[0])
    return (leaf for leaf in found.values() if leaf.patterns or leaf.reshapes)


def _only_copies(node: Node, in_memory: Set[Value]) -> bool:
    """Whether a reshape would have to be stored, although its elements are in memory."""
    value = node.inputs[0]
    while value.node and value.is_mapped and value not in in_memory and is_reshape(value.node):
        value = value.node.inputs[0]
    return node.outputs[0] in in_memory and (value in in_memory or not value.is_mapped)


def _has_whole_axes(leaf: _Leaf, in_memory: Set[Value]) -> bool:
    """Whether a leaf's sharding can be said of all its buffers and statistics."""
    buffers = [v for v in leaf.arrays if v in in_memory or not v.is_mapped]
    shape = max(buffers if leaf.reshapes else leaf.arrays, key=lambda v: v.size).aval.shape
    if leaf.reshapes and (leaf.group > 1 or any(v.aval.shape != shape for v in buffers)):
        return False
    return all(
        {*itertools.chain(*pattern)}.issubset(views.edges(shape))
        and list(itertools.compress(shape, views.varying(shape, pattern)))
        == [n for n in _statistic_of(node).aval.shape if n > 1]
        for node, pattern in leaf.patterns.items()
    )


def _tiles_well(leaf: _Leaf) -> bool:
    patterns = frozenset(leaf.patterns.values())
    shape = views.coarsest(max(v.size for v in leaf.arrays), patterns)
    view = shape and views.choose(shape, patterns, leaf.group)
    return bool(view and view.tiles_well)


def outputs_without_a_leaf(graph: Graph) -> int:
    """How many outputs are made from broadcasts alone, as if `vmap`'s members share all arrays."""
    spread: set[Value] = set()
    for node in graph.nodes:
        if node.outputs[0] in graph.uniform and (is_spread(node) or spread & {*node.inputs}):
            spread.update(node.outputs)
    return len(spread.intersection(graph.outputs))


def misfits(graph: Graph, *, on_mesh: bool) -> dict[Node, str]:
    """The reshapes and the work along axes that XLA should do, each with the reason."""
    if not _along_axes(graph) and not any(
        n.kind is Kind.MAP and is_reshape(n) for n in graph.nodes
    ):
        return {}
    in_memory = {*graph.outputs, *(v for n in graph.nodes if n.on_xla for v in n.inputs)}
    of_model = {v for n in graph.nodes if n.name in UNFUSIBLE - {"opaque"} for v in n.arrays}
    results, found = set(graph.outputs), dict[Node, str]()
    for leaf in _leaves(graph):
        own = (x for x in leaf.reshapes if x.outputs[0] not in graph.uniform)
        if copies := [x for x in own if _only_copies(x, in_memory)]:
            found |= dict.fromkeys(copies, ONLY_A_COPY)
        elif leaf.arrays & of_model and not leaf.arrays & results:
            found |= dict.fromkeys([*leaf.patterns, *leaf.reshapes], _ACTIVATIONS)
        elif on_mesh and not _has_whole_axes(leaf, in_memory):
            found |= dict.fromkeys(leaf.reshapes or leaf.patterns, _SPLIT)
        elif not _tiles_well(leaf):
            found |= dict.fromkeys(leaf.patterns, _NOT_TILED)
    return found
