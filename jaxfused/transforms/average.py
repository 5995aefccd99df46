"""A moving average of the weights. Pickles name this module, so its state's class stays here."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import KeyPath
from jax.typing import ArrayLike

from jaxfused import _intrinsics, _trees, fusion
from jaxfused._types import Leaf, Params, PyTree, State, Transformation, Updates
from jaxfused.transforms.common import hyperparameters, precision


class AverageWeightsState(NamedTuple):
    average: PyTree  # Like the parameters, in at least float32.
    inner_state: State


def _first_average(param: Leaf) -> Leaf:
    """A new array, since a step may donate both."""
    if precision.is_inexact(param):
        return jnp.array(param, precision.arithmetic_dtype(precision.dtype_of(param)))
    return jnp.copy(param) if _trees.is_array(param) else param


# Under `jit`, so that leaves of one shape are traced once.
@jax.jit
def _next_average(old: jax.Array, param: jax.Array, update: Leaf, share: ArrayLike) -> jax.Array:
    new = param
    if update is not None:
        # As `optax.apply_updates` adds them, so that XLA finds one sum.
        dtypes = param.dtype, update.dtype
        common = precision.arithmetic_dtype(*dtypes) if len(set(dtypes)) > 1 else param.dtype
        new = (param.astype(common) + update.astype(common)).astype(param.dtype)
        new = _intrinsics.once(new) if new.dtype.itemsize == 2 else new
    # Not `decay * old + share * new`, whose rounded weights need not add up to 1.
    return old + jnp.asarray(share).astype(old.dtype) * (new.astype(old.dtype) - old)


def average_weights(
    inner: optax.GradientTransformation,
    decay: ArrayLike,
    *,
    implementation: fusion.Implementation = None,
) -> Transformation:
    """Keeps an exponential moving average of the parameters after each step of `inner`.

    The average starts as the parameters, and is kept in at least float32, since one in bfloat16
    sticks. It is written in the optimizer's own pass. Read it with
    `optax.tree.get(state, "average")`. Leaves that are no floats keep their first values.

    Args:
        inner: The whole chain, with any storage formats. Its updates are not changed.
        decay: The share of the old average that each step keeps, from 0 to 1.
        implementation: None, "pallas" or "xla". See `fuse_fn`.

    Examples:
        >>> tx, params = jaxfused.average_weights(jaxfused.sgd(0.5), 0.75), jnp.ones(1, "bfloat16")
        >>> params, state = jaxfused.step(tx, jnp.ones_like(params), tx.init(params), params)
        >>> print(params, optax.tree.get(state, "average"))
        [0.5] [0.875]
    """
    inner = fusion.checked(inner, "inner")
    hyperparameters.check_decay(decay=decay, may_be_one=True)

    def init(params: Params) -> AverageWeightsState:
        return AverageWeightsState(jax.tree.map(_first_average, params), inner.init(params))

    def update(
        updates: Updates, state: State, params: Params = None, **extra_args: Any
    ) -> tuple[Updates, State]:
        _trees.check_state(state, isinstance(state, AverageWeightsState), "`average_weights`")
        if params is None:
            raise ValueError("`average_weights` needs the parameters, but got `params=None`.")
        _trees.check_paths(params, state.average, "state.average")
        updates, inner_state = inner.update(updates, state.inner_state, params, **extra_args)
        weights, changes = _trees.by_path(params), _trees.by_path(updates)
        share = 1 - hyperparameters.decay_rate(decay)

        def renewed(path: KeyPath, old: Leaf) -> Leaf:
            if not precision.is_inexact(old):
                return old
            return _next_average(old, weights[path], changes.get(path), share)

        average = jax.tree.map_with_path(renewed, state.average)
        return updates, AverageWeightsState(average, inner_state)

    return fusion.fuse(Transformation(init, update), implementation=implementation)
