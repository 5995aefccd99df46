"""Lion."""

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike, DTypeLike

from jaxfused import fusion
from jaxfused._types import Mask, Transformation
from jaxfused.transforms.common import chains, hyperparameters, leafwise
from jaxfused.transforms.common.leafwise import Coefficients, Moment


def _lion(g: jax.Array, mu: jax.Array, c: Coefficients) -> tuple[jax.Array, ...]:
    return jnp.sign(c["b1"].average(g, mu)), c["b2"].average(g, mu)


@fusion.optimizer
def lion(
    learning_rate: optax.ScalarOrSchedule,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.99,
    mu_dtype: DTypeLike | None = None,
    weight_decay: optax.ScalarOrSchedule = 1e-3,
    mask: Mask = None,
    *,
    implementation: fusion.Implementation = None,
) -> Transformation:
    """Lion: `u = -learning_rate * (sign(b1 * m + (1 - b1) * g) + weight_decay * p)`.

    Then `m = b2 * m + (1 - b2) * g`. Differs from optax as `scale_by_adam` does.

    Args:
        learning_rate: The step size, or a schedule: a function of the step count.
        b1: The weight of `m` in the update's sign.
        b2: The decay rate of `m`.
        mu_dtype: The dtype in which `m` is stored. By default the parameter's.
        weight_decay: A number or a schedule. It is multiplied by the learning rate.
        mask: Which leaves decay: a tree of booleans, or a function of the parameters that makes
            one. By default all.
        implementation: None, "pallas" or "xla". See `fuse_fn`.

    References:
        Chen et al., 2023, "Symbolic Discovery of Optimization Algorithms".
            https://arxiv.org/abs/2302.06675

    Examples:
        >>> tx, params = jaxfused.lion(0.25, weight_decay=0.0), jnp.ones(2)
        >>> params, state = jaxfused.step(tx, jnp.array([3.0, -0.1]), tx.init(params), params)
        >>> print(params)
        [0.75 1.25]
    """
    hyperparameters.check_decay(b1=b1, b2=b2, may_be_one=True)
    mu = Moment(b2, hyperparameters.storage_dtype("mu_dtype", mu_dtype))

    def coefficients(count: jax.Array) -> Coefficients:
        return leafwise.rates(b1=b1, b2=b2)

    first = leafwise.link(optax.ScaleByLionState, {"mu": mu}, _lion, coefficients, counter="count")
    decay = chains.WeightDecay(weight_decay, mask)
    return chains.chain(first, decay, chains.learning_rate(learning_rate))
