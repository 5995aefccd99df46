"""Adam, AdamW and AMSGrad."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike, DTypeLike

from jaxfused.transforms.common import chains, hyperparameters, leafwise, precision
from jaxfused.transforms.common.hyperparameters import correction


class Settings(NamedTuple):
    """The arguments that Adam and its variants share."""

    b1: ArrayLike
    b2: ArrayLike
    eps: ArrayLike
    eps_root: ArrayLike
    mu_dtype: DTypeLike | None = None
    nu_dtype: DTypeLike | None = None
    nesterov: bool = False

    @property
    def witness(self) -> chains.Witness:
        if self.nu_dtype is None:
            return chains.Witness("nu")
        return chains.Witness("mu", dtype_chosen=self.mu_dtype is not None)


def _check(settings: Settings, *, correct_mu: bool = True, correct_nu: bool = True) -> None:
    hyperparameters.check_decay("b1", settings.b1, may_be_one=not correct_mu)
    hyperparameters.check_decay("b2", settings.b2, may_be_one=not correct_nu)
    hyperparameters.check_not_negative("eps", settings.eps)
    hyperparameters.check_not_negative("eps_root", settings.eps_root)


def _coefficients(settings: Settings, count: jax.Array) -> dict[str, Any]:
    """One step's scalars, with the bias corrections folded into factors."""
    c = leafwise.rates(b1=settings.b1, b2=settings.b2)
    c["eps"], c["eps_root"] = (
        hyperparameters.epsilon(settings.eps),
        hyperparameters.widen(settings.eps_root),
    )
    c |= leafwise.momentum_factors(c["b1"], count, settings.nesterov)
    c["nu_factor"] = correction(c["b2"].decay, count)
    return c


def _adam(g: jax.Array, mu: jax.Array, nu: jax.Array, c: Any) -> tuple[jax.Array, ...]:
    mu, nu = c["b1"].average(g, mu), c["b2"].average(leafwise.square(g), nu)
    mu_hat = leafwise.corrected_momentum(g, mu, c)
    return mu_hat / (jnp.sqrt(c["nu_factor"] * nu + c["eps_root"]) + c["eps"]), mu, nu


def _amsgrad(
    g: jax.Array, mu: jax.Array, nu: jax.Array, nu_max: jax.Array, c: Any
) -> tuple[jax.Array, ...]:
    mu, nu = c["b1"].average(g, mu), c["b2"].average(leafwise.square(g), nu)
    nu_max = jnp.maximum(nu_max, c["nu_factor"] * nu)
    return c["mu_factor"] * mu / (jnp.sqrt(nu_max + c["eps_root"]) + c["eps"]), mu, nu, nu_max


def moments(settings: Settings) -> optax.GradientTransformation:
    """Adam's scaling, with updates in the dtype of the arithmetic."""
    _check(settings)
    mu_dtype = hyperparameters.storage_dtype("mu_dtype", settings.mu_dtype)
    nu_dtype = hyperparameters.storage_dtype("nu_dtype", settings.nu_dtype)
    if nu_dtype is not None and precision.lacks_range(nu_dtype):
        raise ValueError(
            f"`nu_dtype` is {nu_dtype}, in which squared gradients underflow. "
            "Use bfloat16 or float32."
        )

    def init(params: Any) -> optax.ScaleByAdamState:
        mu, nu = (precision.init_moment(params, dtype) for dtype in (mu_dtype, nu_dtype))
        return optax.ScaleByAdamState(jnp.zeros([], jnp.int32), mu, nu)

    slow = {"mu": hyperparameters.is_slow(settings.b1), "nu": True}
    return leafwise.transformation(
        init, _adam, lambda count: _coefficients(settings, count), slow, counter="count"
    )


def scale_by_adam(settings: Settings) -> optax.GradientTransformationExtraArgs:
    return precision.widened(moments(settings), settings.witness.stand_in)


def adam(learning_rate: Any, settings: Settings, l2: Any) -> optax.GradientTransformationExtraArgs:
    first = chains.with_l2(moments(settings), l2)
    return chains.chain(settings.witness, first, chains.learning_rate(learning_rate))


def adamw(
    learning_rate: Any, settings: Settings, weight_decay: Any, mask: Any, l2: Any
) -> optax.GradientTransformationExtraArgs:
    first, scale = moments(settings), chains.learning_rate(learning_rate)

    def make(decay: Any, mask: Any) -> optax.GradientTransformationExtraArgs:
        return chains.chain(settings.witness, chains.with_l2(first, l2, mask), decay, scale)

    return chains.with_decay(weight_decay, mask, make)


def amsgrad(
    learning_rate: Any, settings: Settings, correct_mu: bool, correct_nu: bool
) -> optax.GradientTransformationExtraArgs:
    _check(settings, correct_mu=correct_mu, correct_nu=correct_nu)
    mu_dtype = hyperparameters.storage_dtype("mu_dtype", settings.mu_dtype)

    def init(params: Any) -> optax.ScaleByAmsgradState:
        arrays = (precision.init_moment(params, dtype) for dtype in (mu_dtype, None, None))
        return optax.ScaleByAmsgradState(jnp.zeros([], jnp.int32), *arrays)

    def coefficients(count: jax.Array) -> dict[str, Any]:
        corrected = {"mu_factor": correct_mu, "nu_factor": correct_nu}
        return _coefficients(settings, count) | {k: 1.0 for k, on in corrected.items() if not on}

    slow = {"mu": hyperparameters.is_slow(settings.b1), "nu": True, "nu_max": False}
    first = leafwise.transformation(init, _amsgrad, coefficients, slow, counter="count")
    return chains.chain(settings.witness, first, chains.learning_rate(learning_rate))
