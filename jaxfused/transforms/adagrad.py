"""Adagrad."""

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.typing import ArrayLike

from jaxfused import fusion
from jaxfused._types import Transformation
from jaxfused.transforms.common import chains, hyperparameters, leafwise
from jaxfused.transforms.common.leafwise import Coefficients, Moment


def _adagrad(
    g: jax.Array, total: jax.Array, c: Coefficients, eps_in_sqrt: bool
) -> tuple[jax.Array, ...]:
    total = total + leafwise.square(g)
    if eps_in_sqrt:
        return jnp.where(total.real > 0, lax.rsqrt(total + c["eps"]), 0) * g, total
    root = jnp.sqrt(total) + c["eps"]
    return jnp.where(root.real == 0, 0, g / root), total


@fusion.optimizer
def adagrad(
    learning_rate: optax.ScalarOrSchedule,
    initial_accumulator_value: ArrayLike = 0.1,
    eps: ArrayLike = 1e-7,
    *,
    eps_in_sqrt: bool = True,
    l2: ArrayLike | None = None,
    implementation: fusion.Implementation = None,
) -> Transformation:
    """Adagrad: `s += g**2`, then `u = -learning_rate * g / sqrt(s + eps)`.

    Differs from optax as `scale_by_adam` does, and keeps `s` in float32 for bfloat16 parameters.

    Args:
        learning_rate: The step size, or a schedule: a function of the step count.
        initial_accumulator_value: The first `s`.
        eps: Added to the denominator.
        eps_in_sqrt: If False the denominator is `sqrt(s) + eps`, which with
            `initial_accumulator_value=0` is torch's rule.
        l2: Adds `l2 * p` to the gradient first, as torch's `weight_decay` does.
        implementation: None, "pallas" or "xla". See `fuse_fn`.

    References:
        Duchi, Hazan and Singer, 2011, "Adaptive Subgradient Methods for Online Learning and
            Stochastic Optimization". https://jmlr.org/papers/v12/duchi11a.html

    Examples:
        >>> tx, params = jaxfused.adagrad(1.0, 9.0), jnp.ones(2)
        >>> params, state = jaxfused.step(tx, jnp.array([4.0, 0.0]), tx.init(params), params)
        >>> print(params.astype(jnp.float16))
        [0.2 1. ]
    """
    hyperparameters.check_not_negative(initial_accumulator_value=initial_accumulator_value, eps=eps)
    first = leafwise.link(
        optax.ScaleByRssState,
        {"sum_of_squares": Moment(fill=initial_accumulator_value)},
        _adagrad,
        lambda _: {"eps": hyperparameters.epsilon(eps)},
        options=(bool(eps_in_sqrt),),
    )
    return chains.chain(first, chains.learning_rate(learning_rate), l2=l2)
