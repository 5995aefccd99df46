"""LAMB: AdamW's direction, rescaled for each leaf to the norm of its parameter."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxfused import _trees
from jaxfused.transforms import adam
from jaxfused.transforms.common import chains, hyperparameters, norms


@jax.jit  # So that leaves of one shape are traced once.
def _rescale(update: jax.Array, param: jax.Array, limit: Any) -> jax.Array:
    param = param.astype(update.dtype)
    (p_shift, p_norm), (u_shift, u_norm) = norms.scaled_norm([param]), norms.scaled_norm([update])
    either_zero = (p_norm == 0) | (u_norm == 0)
    inverse = 1 / jnp.where(either_zero, 1, u_norm)
    # The ratio itself can be out of range where the result is not.
    factors = [u_shift, inverse, p_norm, 1 / p_shift]
    factors = [jnp.where(either_zero, 1, factor) for factor in factors]
    if limit is not None:
        limit = jnp.asarray(limit).astype(p_norm.dtype)
        over = ~either_zero & (p_norm * inverse * (u_shift / p_shift) > limit)
        factors = [jnp.where(over, x, f) for x, f in zip((1, 1, 1, limit), factors, strict=True)]
    return norms.scaled(update, factors)


def _trust_ratio(limit: Any) -> optax.GradientTransformation:
    if limit is not None:
        hyperparameters.check_positive("max_trust_ratio", limit)

    def rescale(updates: Any, params: Any) -> Any:
        if params is None:
            raise ValueError("LAMB needs the parameters, but `update` got `params=None`.")
        leaves = _trees.by_path(params)
        wide = None if limit is None else hyperparameters.widen(limit)
        return jax.tree.map_with_path(lambda path, u: _rescale(u, leaves[path], wide), updates)

    return optax.stateless(rescale)


def lamb(
    learning_rate: Any, settings: adam.Settings, weight_decay: Any, mask: Any, max_trust_ratio: Any
) -> optax.GradientTransformationExtraArgs:
    first = adam.moments(settings)
    last = _trust_ratio(max_trust_ratio), chains.learning_rate(learning_rate)
    return chains.with_decay(
        weight_decay, mask, lambda decay, _: chains.chain(settings.witness, first, decay, *last)
    )
