"""Lion."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxfused.transforms.common import chains, hyperparameters, leafwise, precision


def _lion(g: jax.Array, mu: jax.Array, c: Any) -> tuple[jax.Array, ...]:
    return jnp.sign(c["b1"].average(g, mu)), c["b2"].average(g, mu)


def lion(
    learning_rate: Any, b1: Any, b2: Any, mu_dtype: Any, weight_decay: Any, mask: Any
) -> optax.GradientTransformationExtraArgs:
    hyperparameters.check_decay("b1", b1, may_be_one=True)
    hyperparameters.check_decay("b2", b2, may_be_one=True)
    dtype = hyperparameters.storage_dtype("mu_dtype", mu_dtype)

    def init(params: Any) -> optax.ScaleByLionState:
        return optax.ScaleByLionState(
            jnp.zeros([], jnp.int32), precision.init_moment(params, dtype)
        )

    slow = {"mu": hyperparameters.is_slow(b2)}
    first = leafwise.transformation(
        init, _lion, lambda _: leafwise.rates(b1=b1, b2=b2), slow, counter="count"
    )
    witness = chains.Witness("mu", dtype_chosen=dtype is not None)
    scale = chains.learning_rate(learning_rate)
    return chains.with_decay(
        weight_decay, mask, lambda decay, _: chains.chain(witness, first, decay, scale)
    )
