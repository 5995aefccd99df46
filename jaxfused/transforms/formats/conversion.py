"""Converts float32 parameters and a full state to the formats with fewer bits, and back."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import GetAttrKey, KeyPath, keystr

from jaxfused import _trees, fusion
from jaxfused._types import Leaf, Params, PyTree, State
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


def _full(state: State) -> State:
    def unwrap(node: PyTree) -> PyTree:
        if isinstance(node, CompactState):
            return compact.unpack(node)
        return _full(node.inner_state) if _is_format(node) else node

    return jax.tree.map(unwrap, state, is_leaf=_is_format)


def _remainders(state: State) -> dict[KeyPath, Leaf]:
    masters = formats.find(state, MasterWeightsState)
    return {path: x for node in masters for path, x in weights.remainders_of(node).items()}


def from_compact(params: Params, state: State) -> tuple[Params, State]:
    """The float32 parameters and the full state, as `(params, state)`. It undoes `to_compact`.

    Nothing is rounded: these are the values that the inner transformation would see next. The
    parameters are new arrays, so they outlive a step that donates `params`. Arrays of `state` that
    need no conversion are shared.

    Args:
        params: The parameters as they are stored.
        state: Their state, which holds `master_weights`, `stochastic_rounding` or `compact`.

    Examples:
        >>> tx, params = jaxfused.master_weights(jaxfused.sgd(2**-10)), jnp.ones(1, "bfloat16")
        >>> params, state = jaxfused.step(tx, jnp.ones_like(params), tx.init(params), params)
        >>> print(params, jaxfused.from_compact(params, state)[0])
        [1] [0.99902344]
    """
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

    def own(new: Leaf, old: Leaf) -> Leaf:
        return jnp.copy(new) if new is old and isinstance(new, jax.Array) else new

    return jax.tree.map(own, weights.weights_of(params, remainders), params), _full(state)


def _first_state(
    tx: optax.GradientTransformation, params: Params, dtypes: dict[KeyPath, Any]
) -> State:
    """The types of `tx`'s state for the parameters in these dtypes."""
    arrays, skeleton = _trees.split(params)

    def init(arrays: list[Any]) -> State:
        def cast(path: KeyPath, x: Leaf) -> Leaf:
            return x.astype(dtypes[path]) if path in dtypes else x

        return tx.init(jax.tree.map_with_path(cast, skeleton.fill(arrays)))

    return jax.eval_shape(init, arrays)


def _dtypes(
    tx: optax.GradientTransformation, params: Params, dtype: PyTree
) -> dict[KeyPath, np.dtype]:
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


def _check_fits(state: State, expected: PyTree) -> None:
    got, wanted = _trees.by_path(state), _trees.by_path(expected)
    for path in (*wanted, *got):
        if path not in got or path not in wanted or np.shape(got[path]) != wanted[path].shape:
            have = f"has shape {np.shape(got[path])}" if path in got else "is missing"
            need = f"shape {wanted[path].shape}" if path in wanted else "nothing there"
            raise ValueError(
                f"`state{keystr(path)}` {have}, but `tx` needs {need}. `state` must be that of "
                "`tx` without `master_weights`, `stochastic_rounding` and `compact`."
            )


def _cast(path: KeyPath, x: Leaf, like: Leaf) -> Leaf:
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
    tx: optax.GradientTransformation, params: Params, state: State, *, dtype: PyTree = None
) -> tuple[Params, State]:
    """Converts float32 parameters and a full state for `tx`, and returns `(params, state)`.

    Values are rounded to nearest.

    Args:
        tx: The transformation with the storage formats.
        params: The float32 parameters.
        state: That of the same optimizer without `master_weights`, `stochastic_rounding` and
            `compact`, from optax or from jaxfused.
        dtype: One dtype for all parameters, or a tree of them. By default those under
            `master_weights` or `stochastic_rounding` become bfloat16.

    Examples:
        >>> full, params = optax.adamw(1e-3), jnp.array([0.1, 0.2])
        >>> tx = jaxfused.master_weights(jaxfused.compact(full))
        >>> params, state = jaxfused.to_compact(tx, params, full.init(params))
        >>> print(params, jaxfused.from_compact(params, state)[0])
        [0.100098 0.200195] [0.1 0.2]
    """
    tx = fusion.checked(tx)
    dtypes = _dtypes(tx, params, dtype)
    template = _first_state(tx, params, dtypes)
    if not formats.find(template, *formats.NAMES):
        raise ValueError("`tx` holds no `master_weights`, `stochastic_rounding` or `compact`.")
    expected = jax.eval_shape(_full, template)
    _check_fits(state, expected)
    leaves = _trees.by_path(params)
    pairs = {path: _split(leaves[path], x.dtype) for path, x in _remainders(template).items()}

    def wrap(like: State, full: State) -> State:
        if isinstance(like, CompactState):
            return compact.pack(full, like, formats.first_step(), is_step=False)
        if isinstance(like, MasterWeightsState):
            low = jax.tree.map_with_path(lambda path, _: pairs[path][1], like.remainders)
            like = like._replace(remainders=low)
        if _is_format(like):
            inner_state = jax.tree.map(wrap, like.inner_state, full, is_leaf=_is_format)
            return like._replace(noise_step=formats.first_step(), inner_state=inner_state)
        return full

    def narrow(path: KeyPath, x: Leaf) -> Leaf:
        if path in pairs:
            return pairs[path][0]
        return jnp.asarray(x).astype(dtypes[path]) if path in dtypes else x

    given = _trees.by_path(state)
    full = jax.tree.map_with_path(lambda path, like: _cast(path, given[path], like), expected)
    wrapped = jax.tree.map(wrap, template, full, is_leaf=_is_format)
    return jax.tree.map_with_path(narrow, params), wrapped


def _in_format_1(tree: PyTree) -> PyTree:
    def unnamed(node: PyTree) -> PyTree:
        return formats.base_of(node)(*map(_in_format_1, node)) if _is_format(node) else node

    return jax.tree.map(unnamed, tree, is_leaf=_is_format)


def upgrade(restore: Callable[[PyTree], PyTree], like: PyTree) -> PyTree:
    """Opens a checkpoint in format 1, and returns it with the structure and the dtypes of `like`.

    Format 2 has the same leaves, but other paths, and float32 for some that were bfloat16.

    Args:
        restore: Takes a template, and returns the checkpoint in it.
        like: Any tree that holds a state from `init`, of the optimizer that saved the checkpoint.
            Format 1 does not record `bits` or `moments`, so they must be the same.

    Examples:
        >>> like = jaxfused.adagrad(0.1).init(jnp.ones(2, "bfloat16"))
        >>> saved = optax.adagrad(0.1).init(jnp.ones(2, "bfloat16"))
        >>> print(jaxfused.upgrade(lambda template: saved, like)[0].sum_of_squares.dtype)
        float32
    """
    if not callable(restore):
        raise TypeError(f"`restore` must be a function of a template, but is {restore!r}.")
    template = _in_format_1(like)
    saved, wanted = _trees.by_path(restore(template)), _trees.by_path(template)
    for odd in (path for path in (*wanted, *saved) if (path in saved) != (path in wanted)):
        where = "the checkpoint" if odd in wanted else "`like`"
        raise ValueError(f"`like{keystr(odd)}` is missing from {where}: their formats differ.")

    def widened(path: KeyPath) -> Leaf:
        x, dtypes = saved[path], (getattr(t[path], "dtype", None) for t in (saved, wanted))
        return x.astype(jnp.float32) if tuple(dtypes) == (jnp.bfloat16, jnp.float32) else x

    return jax.tree.unflatten(jax.tree.structure(like), map(widened, wanted))
