"""The dtypes of arithmetic, state and updates, and the leaves that are never updated."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.tree_util import KeyPath, keystr

from jaxfused import _trees
from jaxfused._types import Leaf, Params, PyTree, State, Transformation, Updates
from jaxfused.internals import types


def dtype_of(leaf: Leaf) -> np.dtype:
    return leaf.dtype if _trees.is_float0(leaf) else jax.typeof(leaf).dtype


def is_inexact(leaf: Leaf) -> bool:
    return _trees.is_numeric(leaf) and jnp.issubdtype(dtype_of(leaf), jnp.inexact)


def is_key(leaf: Leaf) -> bool:
    return _trees.is_array(leaf) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def arithmetic_dtype(*dtypes: np.dtype) -> np.dtype:
    """float32, or the wider or complex dtype that holds every one of these."""
    wide = (d for d in dtypes if jnp.issubdtype(d, jnp.inexact) and d.itemsize >= 4)
    return functools.reduce(np.promote_types, wide, np.dtype(np.float32))


def lacks_range(dtype: np.dtype) -> bool:
    """Whether the square of an ordinary gradient would underflow in this dtype."""
    return jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4 and dtype != jnp.bfloat16


def init_moment(
    params: Params, dtype: np.dtype | None = None, fill: Any = 0, *, wide: bool = False
) -> PyTree:
    """Arrays in `dtype`, by default each parameter's own, or float32 where that lacks the range.

    `wide` makes bfloat16 float32 too.
    """

    def full(param: Leaf) -> jax.Array:
        own = dtype_of(param)
        if is_key(param):
            return jnp.zeros_like(param)
        if dtype is None or jnp.issubdtype(own, jnp.complexfloating):
            widens = lacks_range(own) or (wide and own == jnp.bfloat16)
            return jnp.full_like(param, fill, np.float32 if widens else own)
        return jnp.full_like(param, fill, dtype)

    return jax.tree.map(full, params)


def typed_like(new: Leaf, old: Leaf) -> jax.Array:
    """`new` with the dtype and the weak type of `old`."""
    if jax.typeof(old).weak_type:
        return types.weakly_typed(new, dtype_of(old))
    return lax.convert_element_type(new, dtype_of(old))


def no_change(like: Leaf) -> jax.Array:
    """An update that keeps a leaf's bits. Adding 0.0 would turn -0.0 into 0.0."""
    return jnp.full_like(like, complex(-0.0, -0.0) if jnp.iscomplexobj(like) else -0.0)


def check_real(path: KeyPath, grad: Leaf, like_param: Leaf) -> None:
    if jnp.iscomplexobj(grad) and not jnp.iscomplexobj(like_param):
        raise TypeError(f"`grads{keystr(path)}` is complex, but its parameter is real.")


def as_floats(grads: Updates, params: Params) -> Updates:
    """The gradients, with those of floating-point parameters as floats."""
    leaves = _trees.by_path(params)

    def convert(path: KeyPath, grad: Leaf) -> Leaf:
        if is_inexact(grad) or not (_trees.is_numeric(grad) and is_inexact(leaves.get(path))):
            return grad
        return lax.convert_element_type(grad, arithmetic_dtype(dtype_of(leaves[path])))

    return jax.tree.map_with_path(convert, grads)


def _check_moments(moments: PyTree, grads: Updates, params: Params) -> None:
    """Raises if a floating-point parameter has the moments of an integer, which never move."""
    leaves, given = _trees.by_path(params), _trees.by_path(grads)
    for path, moment in _trees.by_path(moments).items():
        is_own = moment is not given[path] and not _trees.is_float0(given[path])
        if is_own and is_inexact(leaves[path]) and not is_inexact(moment):
            raise TypeError(
                f"`params{keystr(path)}` is {dtype_of(leaves[path])}, but `state` was made for "
                f"{dtype_of(moment)} there. Call `init` on the floating-point parameters."
            )


def rounded_to(updates: Updates, params: Params) -> Updates:
    """The updates in their parameters' dtypes, which float32 gradients may have widened."""
    leaves = _trees.by_path(params)

    def narrow(path: KeyPath, update: Leaf) -> Leaf:
        param = leaves.get(path)
        inexact = is_inexact(update) and is_inexact(param)
        if inexact and jnp.iscomplexobj(param) == jnp.iscomplexobj(update):
            return lax.convert_element_type(update, dtype_of(param))
        return update

    return jax.tree.map_with_path(narrow, updates)


def widened(tx: Any, like_params: Callable[[Updates, State], Params]) -> Transformation:
    """Gives `tx` parameters of at least float32, and rounds its updates to the parameters' dtypes.

    Integer and boolean leaves, and leaves with `float0` gradients, get updates of zero.
    `like_params(grads, state)` gives the updates' dtypes in a call without parameters.
    """
    inner = optax.with_extra_args_support(tx)

    def update(
        updates: Updates, state: State, params: Params = None, **extra_args: Any
    ) -> tuple[Updates, State]:
        if params is not None:
            _trees.check_paths(updates, params, "params")
            _trees.check_shapes(updates, params, "params")
            # Nothing can be added to a random key, so its update is None.
            keys = {path for path, x in _trees.by_path(params).items() if is_key(x)}
            updates = jax.tree.map_with_path(lambda path, g: None if path in keys else g, updates)
        grads, wide_params = _trees.by_path(updates), params

        def widen(path: KeyPath, param: Leaf) -> Leaf:
            if path not in grads:
                return param
            if not _trees.is_numeric(param):
                raise TypeError(f"`params{keystr(path)}` must be an array, but is {param!r}.")
            check_real(path, grads[path], param)
            dtype = arithmetic_dtype(dtype_of(param), dtype_of(grads[path]))
            return jnp.asarray(param).astype(dtype)

        for path, grad in grads.items():
            if not (_trees.is_numeric(grad) or _trees.is_float0(grad)):
                raise TypeError(f"`grads{keystr(path)}` must be an array or None, but is {grad!r}.")
        if params is not None:
            wide_params = jax.tree.map_with_path(widen, params)
        wide_updates, new_state = inner.update(updates, state, wide_params, **extra_args)
        if params is not None:
            _check_moments(like_params(updates, state), updates, params)
        targets = _trees.by_path(like_params(updates, state) if params is None else params)

        def narrow(path: KeyPath, wide: jax.Array) -> jax.Array:
            target = targets[path]
            if _trees.is_float0(grads[path]) or not is_inexact(target):
                return no_change(target)
            return wide.astype(dtype_of(target))

        return jax.tree.map_with_path(narrow, wide_updates), new_state

    return Transformation(inner.init, update)
