"""Makes new state where its parameters are, and without intermediate arrays."""

import contextlib
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.tree_util import KeyPath

from jaxfused import _intrinsics, _trees
from jaxfused._types import Jaxpr, Leaf, Params, State
from jaxfused.fusion.planning import shards
from jaxfused.internals import jaxprs, types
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


def _at_the_end_of(path: KeyPath, params: Mapping[KeyPath, Leaf]) -> Leaf:
    """The parameter to which a leaf of the state belongs, or None."""
    ends = (path[start:] for start in range(len(path) + 1))
    return next((params[end] for end in ends if end in params), None)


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
        param = _at_the_end_of(path, undecided)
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


def _devices(leaf: Leaf) -> frozenset[Any] | None:
    is_placed = isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)
    return frozenset(leaf.devices()) if is_placed and leaf.committed else None


def _place_by_place(
    closed: Jaxpr, arrays: list[Any], places: Sequence[frozenset[Any] | None]
) -> list[Any]:
    """A program for each set of devices makes the results that belong there."""
    results: dict[int, Any] = {}
    for place in dict.fromkeys(places):
        wanted = [x == place for x in places]
        jaxpr, used = jaxprs.prune(jaxprs.lift_consts(closed), wanted)
        operands = itertools.compress([*arrays, *closed.consts], used)
        anchor = next(x for x in arrays if _devices(x) == place) if place else None

        def run(_: Any, *operands: Any, jaxpr: Jaxpr = jaxpr) -> list[Any]:
            return core.jaxpr_as_fun(jaxpr)(*operands)

        made = jax.jit(run, keep_unused=True)(anchor, *operands)
        results.update(zip(itertools.compress(itertools.count(), wanted), made, strict=True))
    return [results[i] for i in range(len(places))]


def as_one_program(init: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """`init` under `jit`, so that only its results reach memory. Leaves may be on any devices."""

    def compiled(params: Params) -> State:
        arrays, skeleton = _trees.split(params)
        results = []

        def run(arrays: list[Any]) -> list[Any]:
            given = jax.tree.map(_as_array, skeleton.fill(arrays))
            with _in_their_mesh(arrays):
                state, state_skeleton = _trees.split(init(given))
            results.append(state_skeleton)
            return state

        if len(set(map(_devices, arrays)) - {None}) <= 1:
            # Unused parameters still say which devices the state belongs on.
            state = jax.jit(run, keep_unused=True)(arrays)
            return results[0].fill(state)
        closed, by_path = jax.make_jaxpr(run)(arrays), _trees.by_path(params)
        like = _trees.by_path(results[0].fill([np.zeros(())] * len(closed.out_avals)))
        paths = (path for path, x in like.items() if _trees.is_array(x))
        places = [_devices(_at_the_end_of(path, by_path)) for path in paths]
        return results[0].fill(_place_by_place(closed, arrays, places))

    return compiled


def _as_array(leaf: Leaf) -> Leaf:
    return jnp.zeros_like(leaf) if isinstance(leaf, jax.ShapeDtypeStruct) else leaf
