"""Keeps new state sharded as its parameters where XLA chooses shardings."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import KeyPath

from jaxfused import _trees
from jaxfused.fusion import shards


def _can_be_tied(leaf: Any) -> bool:
    if not isinstance(leaf, jax.Array) or not leaf.ndim:
        return False
    on_device = jax.typeof(leaf).memory_space == jax.memory.Space.Device
    return on_device and jnp.issubdtype(leaf.dtype, jnp.inexact)


def _is_undecided(leaf: Any) -> bool:
    is_traced = isinstance(leaf, jax.core.Tracer) and _can_be_tied(leaf)
    return is_traced and shards.is_left_to_xla(jax.typeof(leaf).sharding.mesh)


def _layout(leaf: Any) -> tuple[Any, ...]:
    aval = jax.typeof(leaf)
    return (
        aval.shape,
        aval.weak_type,
        aval.sharding.spec,
        aval.manual_axis_type,
        jnp.iscomplexobj(leaf),
    )


def sharded_as(state: Any, params: Any) -> Any:
    """The state, with each array tied to the parameter that has its shape and ends its path.

    Under `jit` on an Auto mesh, nothing else connects an array of zeros with its parameter, and
    every device would hold the whole of it.
    """
    undecided = {path: x for path, x in _trees.by_path(params).items() if _is_undecided(x)}
    if not undecided:
        return state
    always = lax.optimization_barrier(jnp.bool_(True))  # Or the tie is simplified away too early.

    def tie(path: KeyPath, leaf: Any) -> Any:
        ends = (path[start:] for start in range(len(path) + 1))
        param = next((undecided[end] for end in ends if end in undecided), None)
        if param is None or not _can_be_tied(leaf):
            return leaf
        if _layout(leaf) != _layout(param):
            return leaf
        return lax.select(always, leaf, param.astype(leaf.dtype))

    return jax.tree.map_with_path(tie, state)
