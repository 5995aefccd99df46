"""Adagrad."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

from jaxfused.transforms.common import chains, hyperparameters, leafwise, precision


def _adagrad(g: jax.Array, total: jax.Array, eps: Any, eps_in_sqrt: bool) -> tuple[jax.Array, ...]:
    total = total + leafwise.square(g)
    if eps_in_sqrt:
        return jnp.where(total.real > 0, lax.rsqrt(total + eps), 0) * g, total
    root = jnp.sqrt(total) + eps
    return jnp.where(root.real == 0, 0, g / root), total


def adagrad(
    learning_rate: Any, initial: Any, eps: Any, eps_in_sqrt: bool, l2: Any
) -> optax.GradientTransformationExtraArgs:
    hyperparameters.check_not_negative("initial_accumulator_value", initial)
    hyperparameters.check_not_negative("eps", eps)
    first = leafwise.transformation(
        lambda params: optax.ScaleByRssState(
            precision.init_moment(params, fill=initial, wide=True)
        ),
        _adagrad,
        lambda _: hyperparameters.epsilon(eps),
        {"sum_of_squares": True},
        options=(bool(eps_in_sqrt),),
    )
    scale = chains.learning_rate(learning_rate)
    return chains.chain(
        chains.Witness("sum_of_squares", wide=True), chains.with_l2(first, l2), scale
    )
