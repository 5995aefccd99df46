"""Finds work on small groups along a leaf's last axis, such as a scale for 32 elements.

A kernel holds a value of a group once for each of the group's elements. So it needs two operations
more: `group_max` spreads a group's maximum over the group, and `repeat` has nothing left to do.
"""

import collections
import functools
from collections.abc import Callable, Hashable

import jax

from jaxfused import _intrinsics
from jaxfused._types import Aval, Equation
from jaxfused.fusion.planning.graph import Builder, Graph, Node, Value, find_leaves
from jaxfused.pallas.multi_tensor import ops
from jaxfused.pallas.multi_tensor.tiling import GROUPS


@functools.cache
def _intrinsic(fn: Callable[..., jax.Array], group: int) -> Callable[[jax.Array], jax.Array]:
    return _intrinsics.named(fn.__name__, functools.partial(fn, group=group))


def _group(whole: Aval, split: Aval, grouped: Aval) -> int | None:
    """The size of a group, if these are the types of a leaf, of its groups, and of a value each."""
    if not all(isinstance(n, int) for n in split.shape) or grouped.size <= 1:
        return None
    *lead, groups, group = split.shape
    fits = (whole.shape, grouped.shape) == ((*lead, groups * group), (*lead, groups))
    alike = whole.sharding.spec == grouped.sharding.spec
    return group if fits and alike and group in GROUPS and whole.dtype in ops.DTYPES else None


def find_max(builder: Builder, eqn: Equation, inputs: list[Value]) -> list[Value] | None:
    """The rewrite of `x.reshape(..., -1, group).max(-1)`."""
    (split,), result = inputs, eqn.outvars[0].aval
    node = split.node
    if not node or node.name != "reshape" or node.eqn.params["dimensions"] is not None:
        return None
    if tuple(eqn.params["axes"]) != (result.ndim,):
        return None
    group = _group(node.inputs[0].aval, split.aval, result)
    if not group or not ops.GROUP_MAX.accepts([result.dtype], result.dtype):
        return None
    return [builder.call(_intrinsic(_intrinsics.group_max, group), node.inputs[0])]


def find_repeat(builder: Builder, eqn: Equation, inputs: list[Value]) -> list[Value] | None:
    """The rewrite of `jnp.repeat(x, group, -1)`, which is a broadcast and a reshape."""
    split, node = inputs[0], inputs[0].node
    if not node or node.name != "broadcast_in_dim" or eqn.params["dimensions"] is not None:
        return None
    if tuple(node.eqn.params["broadcast_dimensions"]) != tuple(range(split.aval.ndim - 1)):
        return None
    group = _group(eqn.outvars[0].aval, split.aval, node.inputs[0].aval)
    return [builder.call(_intrinsic(_intrinsics.repeat, group), *node.inputs)] if group else None


def _needs_each_element(node: Node, positional: set[Value]) -> bool:
    """Whether a node would go wrong on values that stand once for each element of their group."""
    return node.name == "reduce_sum" or not positional.isdisjoint(node.inputs)


def misfits(graph: Graph) -> list[Node]:
    """The work on groups that kernels cannot do. They take leaves with one size of group."""
    nodes = [node for node in graph.nodes if not node.on_xla]
    if not any(node.op in ops.ON_GROUPS for node in nodes):
        return []
    leaves, positional = find_leaves(graph), set[Value]()
    for node in nodes:
        result = node.outputs[0]
        if result in graph.uniform and (node.op is ops.POSITION or positional & {*node.inputs}):
            positional.add(result)
    sizes: dict[Hashable, set[int]] = collections.defaultdict(set)
    for node in nodes:
        sizes[leaves.find(node)].update(v.size for v in node.arrays)
    lost = {leaf for leaf, found in sizes.items() if len(found) > 2}
    for node in nodes:
        leaf = leaves.find(node)
        if _needs_each_element(node, positional) and (
            node.op in ops.ON_GROUPS or node.arrays[0].size < max(sizes[leaf])
        ):
            lost.add(leaf)
        if node.op is ops.GROUP_MAX and node.outputs[0] in graph.uniform:
            lost.add(leaf)
    return [node for node in nodes if node.op in ops.ON_GROUPS and leaves.find(node) in lost]
