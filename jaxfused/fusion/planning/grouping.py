"""Finds work on small groups along a leaf's last axis, which a kernel does in passing.

A kernel holds a value of a group once for each of the group's elements. So it needs two operations
more: `group_max` spreads a group's maximum over the group, and `repeat` has nothing left to do.
"""

import collections
import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax

from jaxfused import _intrinsics
from jaxfused.fusion.planning.graph import Builder, Graph, Node, Regions, Value
from jaxfused.pallas.multi_tensor import ops
from jaxfused.pallas.multi_tensor.tiling import GROUPS


@functools.cache
def _group_max(group: int) -> Callable[[jax.Array], jax.Array]:
    def jaxfused_group_max(x: jax.Array) -> jax.Array:
        return _intrinsics.group_max(x, group)

    return jax.jit(jaxfused_group_max)


@functools.cache
def _repeat(group: int) -> Callable[[jax.Array], jax.Array]:
    def jaxfused_repeat(x: jax.Array) -> jax.Array:
        return _intrinsics.repeat(x, group)

    return jax.jit(jaxfused_repeat)


def _group(whole: Any, split: Any, grouped: Any) -> int | None:
    """The size of a group, if these are the types of a leaf, of its groups, and of a value each."""
    if not all(isinstance(n, int) for n in split.shape) or grouped.size <= 1:
        return None
    *lead, groups, group = split.shape
    fits = (whole.shape, grouped.shape) == ((*lead, groups * group), (*lead, groups))
    alike = whole.sharding.spec == grouped.sharding.spec
    return group if fits and alike and group in GROUPS and whole.dtype in ops.DTYPES else None


def find_max(builder: Builder, eqn: Any, inputs: list[Value]) -> list[Value] | None:
    """The rewrite of `x.reshape(..., -1, group).max(-1)`."""
    (split,), result = inputs, eqn.outvars[0].aval
    node = split.node
    if not node or node.name != "reshape" or node.eqn.params["dimensions"] is not None:
        return None
    if tuple(eqn.params["axes"]) != (result.ndim,):
        return None
    group = _group(node.inputs[0].aval, split.aval, result)
    if not group or not ops.supports("group_max", [result.dtype], result.dtype):
        return None
    return [builder.call(_group_max(group), node.inputs[0])]


def find_repeat(builder: Builder, eqn: Any, inputs: list[Value]) -> list[Value] | None:
    """The rewrite of `jnp.repeat(x, group, -1)`, which is a broadcast and a reshape."""
    split, node = inputs[0], inputs[0].node
    if not node or node.name != "broadcast_in_dim" or eqn.params["dimensions"] is not None:
        return None
    if tuple(node.eqn.params["broadcast_dimensions"]) != tuple(range(split.aval.ndim - 1)):
        return None
    group = _group(eqn.outvars[0].aval, split.aval, node.inputs[0].aval)
    return [builder.call(_repeat(group), node.inputs[0])] if group else None


def _needs_each_element(node: Node, positional: set[Value]) -> bool:
    """Whether a node would go wrong on values that stand once for each element of their group."""
    return node.name == "reduce_sum" or not positional.isdisjoint(node.inputs)


def misfits(graph: Graph) -> list[Node]:
    """The work on groups that kernels cannot do. They take leaves with one size of group."""
    nodes = [node for node in graph.nodes if not node.on_xla]
    if not any(node.name in ops.ON_GROUPS for node in nodes):
        return []
    regions, positional = Regions(), set[Value]()
    for node in nodes:
        result = node.outputs[0]
        if result in graph.uniform and (node.name == "position" or positional & {*node.inputs}):
            positional.add(result)
        for value in set(node.arrays) - graph.uniform:
            regions.join(node, value)
    sizes: dict[Hashable, set[int]] = collections.defaultdict(set)
    for node in nodes:
        sizes[regions.of(node)].update(v.size for v in node.arrays)
    lost = {region for region, found in sizes.items() if len(found) > 2}
    for node in nodes:
        region = regions.of(node)
        if _needs_each_element(node, positional) and (
            node.name in ops.ON_GROUPS or node.arrays[0].size < max(sizes[region])
        ):
            lost.add(region)
        if node.name == "group_max" and node.outputs[0] in graph.uniform:
            lost.add(region)
    return [node for node in nodes if node.name in ops.ON_GROUPS and regions.of(node) in lost]
