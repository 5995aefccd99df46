"""Converts float32 parameters and a full state to the formats with fewer bits, and back."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import GetAttrKey, KeyPath, keystr

from jaxfused import _trees
from jaxfused.transforms import formats
from jaxfused.transforms.common import noise, precision
from jaxfused.transforms.formats import (
    CompactState,
    MasterWeightsState,
    StochasticRoundingState,
    compact,
    weights,
)

_is_format = formats.instance_of(*formats.NAMES)


def _full(state: Any) -> Any:
    def unwrap(node: Any) -> Any:
        if isinstance(node, CompactState):
            return compact.unpack(node)
        return _full(node.inner_state) if _is_format(node) else node

    return jax.tree.map(unwrap, state, is_leaf=_is_format)


def _remainders(state: Any) -> dict[KeyPath, Any]:
    masters = formats.find(state, MasterWeightsState)
    return {path: x for node in masters for path, x in weights.remainders_of(node).items()}


def from_compact(params: Any, state: Any) -> tuple[Any, Any]:
    if not formats.find(state, *formats.NAMES):
        raise ValueError(
            "`state` holds no state of `master_weights`, `stochastic_rounding` or `compact`. "
            "The order is `from_compact(params, state)`."
        )
    remainders, leaves = _remainders(state), _trees.by_path(params)
    for path in remainders.keys() - leaves.keys():
        raise ValueError(
            f"`state` has a master weight for `params{keystr(path)}`, which is missing."
        )

    def own(new: Any, old: Any) -> Any:
        return jnp.copy(new) if new is old and isinstance(new, jax.Array) else new

    return jax.tree.map(own, weights.weights_of(params, remainders), params), _full(state)


def _first_state(tx: optax.GradientTransformation, params: Any, dtypes: dict[KeyPath, Any]) -> Any:
    """The types of `tx`'s state for the parameters in these dtypes."""
    arrays, skeleton = _trees.split(params)

    def init(arrays: list[Any]) -> Any:
        def cast(path: KeyPath, x: Any) -> Any:
            return x.astype(dtypes[path]) if path in dtypes else x

        return tx.init(jax.tree.map_with_path(cast, skeleton.fill(arrays)))

    return jax.eval_shape(init, arrays)


def _dtypes(tx: optax.GradientTransformation, params: Any, dtype: Any) -> dict[KeyPath, np.dtype]:
    """The dtype in which each float32 parameter will be stored."""
    leaves = _trees.by_path(params).items()
    paths = [path for path, x in leaves if _trees.is_array(x) and x.dtype == jnp.float32]
    if dtype is None:
        state = _first_state(tx, params, dict.fromkeys(paths, jnp.bfloat16))
        rounded = map(weights.marked, formats.find(state, StochasticRoundingState))
        wrapped = set(_remainders(state)).union(*rounded)
        return {path: np.dtype(jnp.bfloat16) for path in paths if path in wrapped}
    try:
        given = _trees.by_path(jax.tree.broadcast(dtype, params))
        dtypes = {path: jnp.dtype(given[path]) for path in paths if path in given}
    except (TypeError, ValueError) as error:
        raise TypeError(f"`dtype` must be a dtype or a tree of them, but is {dtype!r}.") from error
    for path, chosen in dtypes.items():
        if chosen not in (jnp.bfloat16, jnp.float16, jnp.float32):
            raise ValueError(
                f"`dtype` must be bfloat16, float16 or float32, but is {chosen} for "
                f"`params{keystr(path)}`."
            )
    return dtypes


def _check_fits(state: Any, expected: Any) -> None:
    got, wanted = _trees.by_path(state), _trees.by_path(expected)
    for path in (*wanted, *got):
        if path not in got or path not in wanted or np.shape(got[path]) != wanted[path].shape:
            have = f"has shape {np.shape(got[path])}" if path in got else "is missing"
            need = f"shape {wanted[path].shape}" if path in wanted else "nothing there"
            raise ValueError(
                f"`state{keystr(path)}` {have}, but `tx` needs {need}. `state` must be that of "
                "`tx` without `master_weights`, `stochastic_rounding` and `compact`."
            )


def _cast(path: KeyPath, x: Any, like: Any) -> Any:
    if precision.dtype_of(x) == like.dtype:
        return x
    if like.dtype.itemsize < 4 and GetAttrKey("hyperparams") in path:
        raise ValueError(
            f"`tx` would round `state{keystr(path)}` to {like.dtype}. Give "
            "`optax.inject_hyperparams` `hyperparam_dtype=jnp.float32`, or put it inside."
        )
    return jnp.asarray(x).astype(like.dtype)


@jax.jit(static_argnums=1)
def _split(weight: jax.Array, dtype: np.dtype) -> tuple[jax.Array, jax.Array]:
    """A parameter and its remainder, which has this dtype."""
    if dtype == jnp.float32:
        return weight.astype(jnp.float16), jnp.copy(weight.astype(dtype))
    high, low = weights.split(weight.astype(jnp.float32), dtype, noise.NEAREST)
    return high.astype(jnp.bfloat16), low


def to_compact(
    tx: optax.GradientTransformation, params: Any, state: Any, dtype: Any
) -> tuple[Any, Any]:
    dtypes = _dtypes(tx, params, dtype)
    template = _first_state(tx, params, dtypes)
    if not formats.find(template, *formats.NAMES):
        raise ValueError("`tx` holds no `master_weights`, `stochastic_rounding` or `compact`.")
    expected = jax.eval_shape(_full, template)
    _check_fits(state, expected)
    leaves = _trees.by_path(params)
    pairs = {path: _split(leaves[path], x.dtype) for path, x in _remainders(template).items()}

    def wrap(like: Any, full: Any) -> Any:
        if isinstance(like, CompactState):
            return compact.pack(full, like, formats.first_step(), is_step=False)
        if isinstance(like, MasterWeightsState):
            low = jax.tree.map_with_path(lambda path, _: pairs[path][1], like.remainders)
            like = like._replace(remainders=low)
        if _is_format(like):
            inner_state = jax.tree.map(wrap, like.inner_state, full, is_leaf=_is_format)
            return like._replace(noise_step=formats.first_step(), inner_state=inner_state)
        return full

    def narrow(path: KeyPath, x: Any) -> Any:
        if path in pairs:
            return pairs[path][0]
        return jnp.asarray(x).astype(dtypes[path]) if path in dtypes else x

    given = _trees.by_path(state)
    full = jax.tree.map_with_path(lambda path, like: _cast(path, given[path], like), expected)
    wrapped = jax.tree.map(wrap, template, full, is_leaf=_is_format)
    return jax.tree.map_with_path(narrow, params), wrapped


def _in_format_1(tree: Any) -> Any:
    def unnamed(node: Any) -> Any:
        return formats.base_of(node)(*map(_in_format_1, node)) if _is_format(node) else node

    return jax.tree.map(unnamed, tree, is_leaf=_is_format)


def upgrade(restore: Callable[[Any], Any], like: Any) -> Any:
    """Format 2 has the leaves of format 1, but other paths, and float32 for some bfloat16 ones."""
    if not callable(restore):
        raise TypeError(f"`restore` must be a function of a template, but is {restore!r}.")
    template = _in_format_1(like)
    saved, wanted = _trees.by_path(restore(template)), _trees.by_path(template)
    if odd := next(
        (path for path in (*wanted, *saved) if (path in saved) != (path in wanted)), None
    ):
        where = "the checkpoint" if odd in wanted else "`like`"
        raise ValueError(f"`like{keystr(odd)}` is missing from {where}: their formats differ.")

    def widened(path: KeyPath) -> Any:
        x, dtypes = saved[path], (getattr(t[path], "dtype", None) for t in (saved, wanted))
        return x.astype(jnp.float32) if tuple(dtypes) == (jnp.bfloat16, jnp.float32) else x

    return jax.tree.unflatten(jax.tree.structure(like), map(widened, wanted))
