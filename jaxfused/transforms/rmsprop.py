"""RMSProp, plain and centered."""

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.typing import ArrayLike

from jaxfused import fusion
from jaxfused._types import PyTree, State, Transformation
from jaxfused.transforms import sgd
from jaxfused.transforms.common import chains, hyperparameters, leafwise
from jaxfused.transforms.common.leafwise import Coefficients, Moment


def _divide(g: jax.Array, variance: jax.Array, c: Coefficients, eps_in_sqrt: bool) -> jax.Array:
    if eps_in_sqrt:
        return g * lax.rsqrt(variance + c["eps"])
    return g / (jnp.sqrt(variance) + c["eps"])


def _plain(
    g: jax.Array, nu: jax.Array, c: Coefficients, eps_in_sqrt: bool
) -> tuple[jax.Array, ...]:
    nu = c["rate"].average(leafwise.square(g), nu)
    return _divide(g, c["factor"] * nu, c, eps_in_sqrt), nu


def _centered(
    g: jax.Array, mu: jax.Array, nu: jax.Array, c: Coefficients, eps_in_sqrt: bool
) -> tuple[jax.Array, ...]:
    mu = c["rate"].average(g, mu)
    nu = c["rate"].average(leafwise.square(g), nu)
    # Under a steady gradient, rounding can take the difference below zero.
    variance = jnp.maximum(c["factor"] * nu - leafwise.square(c["factor"] * mu), 0)
    return _divide(g, variance, c, eps_in_sqrt), mu, nu


@fusion.optimizer
def rmsprop(
    learning_rate: optax.ScalarOrSchedule,
    decay: ArrayLike = 0.9,
    eps: ArrayLike = 1e-8,
    initial_scale: ArrayLike = 0.0,
    eps_in_sqrt: bool = True,
    centered: bool = False,
    momentum: ArrayLike | None = None,
    nesterov: bool = False,
    bias_correction: bool = False,
    *,
    implementation: fusion.Implementation = None,
) -> Transformation:
    """RMSProp: `u = -learning_rate * g / sqrt(v + eps)`.

    `v` is a moving average of `g**2`. Differs from optax as `scale_by_adam` does, and a variance
    that rounding took below 0 counts as 0.

    Args:
        learning_rate: The step size, or a schedule: a function of the step count.
        decay: The decay rate of `v`.
        eps: Added to the denominator.
        initial_scale: The first average of `g**2`.
        eps_in_sqrt: If False the denominator is `sqrt(v) + eps`, as in torch.
        centered: Whether `v` is the variance of `g`, and not the mean of its square.
        momentum: The decay rate of a momentum that is applied to `u`. By default there is none.
        nesterov: Whether that momentum is Nesterov's.
        bias_correction: Whether `v` is corrected for its start at zero, as in Adam.
        implementation: None, "pallas" or "xla". See `fuse_fn`.

    References:
        Tieleman and Hinton, 2012, "Neural Networks for Machine Learning", lecture 6.5.

    Examples:
        >>> tx, params = jaxfused.rmsprop(0.25, decay=0.75), jnp.ones(2)
        >>> params, state = jaxfused.step(tx, jnp.array([3.0, -3.0]), tx.init(params), params)
        >>> print(params.astype(jnp.float16))
        [0.5 1.5]
    """
    hyperparameters.check_decay(decay=decay, may_be_one=not bias_correction)
    hyperparameters.check_not_negative(eps=eps, initial_scale=initial_scale)
    fills = {"mu": 0, "nu": initial_scale} if centered else {"nu": initial_scale}

    def make_state(**fields: PyTree) -> State:  # optax does not export all four of its classes.
        theirs = optax.scale_by_stddev if centered else optax.scale_by_rms
        empty: State = theirs(bias_correction=bias_correction).init(None)
        return empty._replace(**fields)

    def coefficients(count: jax.Array | None) -> Coefficients:
        c = leafwise.rates(rate=decay)
        factor = 1.0 if count is None else hyperparameters.correction(c["rate"].decay, count)
        return c | {"eps": hyperparameters.epsilon(eps), "factor": factor}

    first = leafwise.link(
        make_state,
        {field: Moment(decay, fill=x) for field, x in fills.items()},
        _centered if centered else _plain,
        coefficients,
        counter="count" if bias_correction else None,
        options=(bool(eps_in_sqrt),),
    )
    return chains.chain(first, chains.learning_rate(learning_rate), sgd.trace(momentum, nesterov))
