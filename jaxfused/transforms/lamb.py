"""LAMB: AdamW's direction, rescaled for each leaf to the norm of its parameter."""

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from jaxfused import _trees, fusion
from jaxfused._types import Hyperparameter, Mask, Params, Transformation, Updates
from jaxfused.transforms import adam
from jaxfused.transforms.common import chains, hyperparameters, norms


@jax.jit  # So that leaves of one shape are traced once.
def _rescale(update: jax.Array, param: jax.Array, limit: Hyperparameter) -> jax.Array:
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


def _trust_ratio(limit: Hyperparameter) -> optax.GradientTransformation:
    if limit is not None:
        hyperparameters.check_positive(max_trust_ratio=limit)

    def rescale(updates: Updates, params: Params) -> Updates:
        if params is None:
            raise ValueError("LAMB needs the parameters, but `update` got `params=None`.")
        leaves = _trees.by_path(params)
        wide = None if limit is None else hyperparameters.widen(limit)
        return jax.tree.map_with_path(lambda path, u: _rescale(u, leaves[path], wide), updates)

    return optax.stateless(rescale)


@fusion.optimizer
def lamb(
    learning_rate: optax.ScalarOrSchedule,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-6,
    eps_root: ArrayLike = 0.0,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    mask: Mask = None,
    *,
    max_trust_ratio: ArrayLike | None = None,
    implementation: fusion.Implementation = None,
) -> Transformation:
    """LAMB: `u = -learning_rate * ratio * d`, where `d` is AdamW's direction.

    For each leaf, `ratio = min(norm(p) / norm(d), max_trust_ratio)`, or 1 if either norm is 0.
    Differs from optax as `scale_by_adam` does, and no square in a norm overflows or underflows.

    Args:
        learning_rate: The step size, or a schedule: a function of the step count.
        b1: The decay rate of `m`, the moving average of the gradient.
        b2: The decay rate of `v`, the moving average of its square.
        eps: Added to the denominator, outside the root.
        eps_root: Added inside the root, which keeps derivatives through a step finite.
        weight_decay: A number or a schedule. It is multiplied by the learning rate.
        mask: Which leaves decay: a tree of booleans, or a function of the parameters that makes
            one. By default all.
        max_trust_ratio: The largest `ratio`. By default there is none.
        implementation: None, "pallas" or "xla". See `fuse_fn`.

    References:
        You et al., 2020, "Large Batch Optimization for Deep Learning: Training BERT in 76 minutes".
            https://arxiv.org/abs/1904.00962

    Examples:
        >>> tx, params = jaxfused.lamb(0.25), jnp.full(2, 8.0)
        >>> params, state = jaxfused.step(tx, jnp.array([3.0, -3.0]), tx.init(params), params)
        >>> print(params.astype(jnp.float16))
        [ 6. 10.]
    """
    return chains.chain(
        adam.scaling(b1, b2, eps, eps_root),
        chains.WeightDecay(weight_decay, mask),
        _trust_ratio(max_trust_ratio),
        chains.learning_rate(learning_rate),
    )
