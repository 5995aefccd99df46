"""Makes new state where its parameters are, and without intermediate arrays."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import KeyPath

from jaxfused import _intrinsics, _trees
from jaxfused._types import Leaf, Params, State
from jaxfused.fusion.planning import shards
from jaxfused.internals import types
from jaxfused.pallas.multi_tensor import ops


def _can_be_tied(leaf: Leaf) -> bool:
    if not isinstance(leaf, jax.Array) or not leaf.ndim:
        return False
    on_device = jax.typeof(leaf).memory_space == jax.memory.Space.Device
    return on_device and jnp.issubdtype(leaf.dtype, jnp.number)


def _is_undecided(leaf: Leaf) -> bool:
    is_traced = isinstance(leaf, jax.core.Tracer) and _can_be_tied(leaf)
    return is_traced and shards.is_left_to_xla(jax.typeof(leaf).sharding.mesh)


def _one_of_each_group(param: jax.Array, scales: jax.Array) -> jax.Array:
    """An array with the shape of the scales, if they can belong to groups of this parameter."""
    if scales.dtype not in ops.CODES or scales.shape[:-1] != param.shape[:-1] or not scales.size:
        return param
    group, rest = divmod(param.shape[-1], scales.shape[-1])
    return _intrinsics.group_max(param, group) if group > 1 and not rest else param


def sharded_as(state: State, params: Params) -> State:
    """The state, with each array tied to the parameter that has its shape and ends its path.

    Under `jit` on an Auto mesh, nothing else connects an array of zeros with its parameter, and
    every device would hold the whole of it.
    """
    undecided = {path: x for path, x in _trees.by_path(params).items() if _is_undecided(x)}
    if not undecided:
        return state
    always = lax.optimization_barrier(jnp.bool_(True))  # Or the tie is simplified away too early.

    def tie(path: KeyPath, leaf: Leaf) -> Leaf:
        ends = (path[start:] for start in range(len(path) + 1))
        param = next((undecided[end] for end in ends if end in undecided), None)
        if param is None or not _can_be_tied(leaf):
            return leaf
        param = _one_of_each_group(param, leaf)
        ours, theirs = ((types.layout(x), jnp.iscomplexobj(x)) for x in (leaf, param))
        if ours != theirs:
            return leaf
        return lax.select(always, leaf, param.astype(leaf.dtype))

    return jax.tree.map_with_path(tie, state)


def _in_their_mesh(arrays: list[Any]) -> contextlib.AbstractContextManager[Any]:
    """With no mesh in context, `zeros_like` under `jit` drops an explicit sharding."""
    meshes = {jax.typeof(x).sharding.mesh for x in arrays if any(jax.typeof(x).sharding.spec)}
    if len(meshes) == 1 and jax.sharding.get_abstract_mesh().empty:
        return jax.sharding.use_abstract_mesh(*meshes)
    return contextlib.nullcontext()


def as_one_program(init: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """`init` under `jit`, so that only its results reach memory."""

    def compiled(params: Params) -> State:
        arrays, skeleton = _trees.split(params)
        results = []

        def run(arrays: list[Any]) -> list[Any]:
            given = jax.tree.map(_as_array, skeleton.fill(arrays))
            with _in_their_mesh(arrays):
                state, state_skeleton = _trees.split(init(given))
            results.append(state_skeleton)
            return state

        # Unused parameters still say which devices the state belongs on.
        state = jax.jit(run, keep_unused=True)(arrays)
        return results[0].fill(state)

    return compiled


def _as_array(leaf: Leaf) -> Leaf:
    return jnp.zeros_like(leaf) if isinstance(leaf, jax.ShapeDtypeStruct) else leaf
