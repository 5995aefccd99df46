"""Adan."""

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from jaxfused import fusion
from jaxfused._types import Mask, Transformation
from jaxfused.transforms.common import chains, hyperparameters, leafwise
from jaxfused.transforms.common.leafwise import Coefficients, Moment


def _adan(
    g: jax.Array, m: jax.Array, v: jax.Array, n: jax.Array, last: jax.Array, c: Coefficients
) -> tuple[jax.Array, ...]:
    change = jnp.where(c["first"], 0, g - last)
    m, v = c["b1"].average(g, m), c["b2"].average(change, v)
    n = c["b3"].average(leafwise.square(g + c["b2"].rest * change), n)
    direction = c["b1_factor"] * m + c["b2"].rest * (c["b2_factor"] * v)
    return direction / (jnp.sqrt(c["b3_factor"] * n + c["eps_root"]) + c["eps"]), m, v, n, g


@fusion.optimizer
def adan(
    learning_rate: optax.ScalarOrSchedule,
    b1: ArrayLike = 0.98,
    b2: ArrayLike = 0.92,
    b3: ArrayLike = 0.99,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 1e-8,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    mask: Mask = None,
    *,
    implementation: fusion.Implementation = None,
) -> Transformation:
    """Adan: `u = -learning_rate * (d + weight_decay * p)`.

    `d = (m + (1 - b2) * v) / (sqrt(n + eps_root) + eps)`, from bias-corrected moving averages of
    the gradient `g`, of its change `c` since the last step, and of `(g + (1 - b2) * c)**2`.
    Differs from optax as `scale_by_adam` does.

    Args:
        learning_rate: The step size, or a schedule: a function of the step count.
        b1: The decay rate of `m`.
        b2: The decay rate of `v`.
        b3: The decay rate of `n`.
        eps: Added to the denominator, outside the root.
        eps_root: Added inside the root, which keeps derivatives through a step finite.
        weight_decay: A number or a schedule. It is multiplied by the learning rate.
        mask: Which leaves decay: a tree of booleans, or a function of the parameters that makes
            one. By default all.
        implementation: None, "pallas" or "xla". See `fuse_fn`.

    References:
        Xie et al., 2022, "Adan: Adaptive Nesterov Momentum Algorithm for Faster Optimizing Deep
            Models". https://arxiv.org/abs/2208.06677

    Examples:
        >>> tx, params = jaxfused.adan(0.25), jnp.ones(2)
        >>> params, state = jaxfused.step(tx, jnp.array([3.0, -3.0]), tx.init(params), params)
        >>> print(params.astype(jnp.float16))
        [0.75 1.25]
    """
    decays = {"b1": b1, "b2": b2, "b3": b3}
    hyperparameters.check_decay(b1=b1, b2=b2, b3=b3)
    hyperparameters.check_not_negative(eps=eps, eps_root=eps_root)

    def coefficients(count: jax.Array) -> Coefficients:
        c = leafwise.rates(**decays)
        c["eps"], c["eps_root"] = hyperparameters.epsilon(eps), hyperparameters.widen(eps_root)
        factors = {f"{b}_factor": hyperparameters.correction(c[b].decay, count) for b in decays}
        return c | factors | {"first": count == 1}

    moments = {"m": Moment(b1), "v": Moment(b2), "n": Moment(b3), "g": Moment(decay=0)}
    first = leafwise.link(optax.ScaleByAdanState, moments, _adan, coefficients, counter="t")
    decay = chains.WeightDecay(weight_decay, mask)
    return chains.chain(first, decay, chains.learning_rate(learning_rate))
