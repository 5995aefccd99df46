"""Finds the leaves whose reshapes or work along axes the kernels cannot do, or not well."""

import collections
import dataclasses
import itertools
from collections.abc import Hashable, Iterator, Set

from jaxfused.fusion.planning import views
from jaxfused.fusion.planning.axes import (
    is_partial_reduction,
    is_reshape,
    is_spread,
    pattern_of,
    statistic_of,
    work_along_axes,
)
from jaxfused.fusion.planning.graph import (
    MATRICES,
    UNFUSIBLE,
    Graph,
    Kind,
    Node,
    Value,
    find_leaves,
)
from jaxfused.fusion.planning.views import Pattern
from jaxfused.pallas.multi_tensor import ops

_NOT_TILED = "kernels cannot tile these axes well, as with very short rows or a large broadcast"
_ACTIVATIONS = "it works on activations, next to a matrix product or a loop"
ONLY_A_COPY = "a kernel would only copy its operand"
_SPLIT = "on a mesh, a leaf's arrays need one shape, and its statistics whole axes of that"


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
        special = [node] * (is_spread(node) or is_reshape(node) or is_partial_reduction(node))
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
        == [n for n in statistic_of(node).aval.shape if n > 1]
        for node, pattern in leaf.patterns.items()
    )


def _tiles_well(leaf: _Leaf) -> bool:
    patterns = frozenset(leaf.patterns.values())
    shape = views.coarsest(max(v.size for v in leaf.arrays), patterns)
    view = shape and views.choose(shape, patterns, leaf.group)
    return bool(view and view.tiles_well)


def find(graph: Graph, *, on_mesh: bool) -> dict[Node, str]:
    """The reshapes and the work along axes that XLA should do, each with the reason."""
    if not work_along_axes(graph) and not any(
        n.kind is Kind.MAP and is_reshape(n) for n in graph.nodes
    ):
        return {}
    in_memory = {*graph.outputs, *(v for n in graph.nodes if n.on_xla for v in n.inputs)}
    of_model = {v for n in graph.nodes if n.name in UNFUSIBLE - {MATRICES} for v in n.arrays}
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
