"""Clipping by the global norm."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.typing import ArrayLike

from jaxfused import _trees
from jaxfused.transforms.common import hyperparameters, norms, precision


def _factors(shift: jax.Array, norm: jax.Array, max_norm: Any) -> list[jax.Array]:
    """Factors that clip when applied in turn."""
    limit = jnp.asarray(max_norm).astype(norm.dtype)
    within = norm <= limit * shift  # False for NaN, which then reaches every element.
    inverse = 1 / jnp.where(within, 1, norm)  # Guarded, for a finite derivative at zero.
    return [jnp.where(within, 1, factor) for factor in (shift, inverse, limit)]


def clip_by_global_norm(
    max_norm: ArrayLike, measure: norms.Measure
) -> optax.GradientTransformationExtraArgs:
    """`measure` is `scaled_norm`, or a faster function with its results."""
    hyperparameters.check_not_negative("max_norm", max_norm)

    def update(updates: Any, state: Any, params: Any = None, **_: Any) -> tuple[Any, Any]:
        _trees.check_shapes(updates, params, "params", per_example=True)
        updates = precision.as_floats(updates, params)
        leaves = norms.gradient_leaves(updates)
        factors = _factors(*measure(leaves), hyperparameters.widen(max_norm))

        def clip(grad: Any) -> Any:
            if not precision.is_inexact(grad):
                return grad
            return lax.convert_element_type(norms.scaled(grad, factors), precision.dtype_of(grad))

        return jax.tree.map(clip, updates), state

    return optax.GradientTransformationExtraArgs(lambda params: optax.EmptyState(), update)
