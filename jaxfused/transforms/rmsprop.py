"""RMSProp, plain and centered."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from jaxfused.transforms import sgd
from jaxfused.transforms.common import chains, hyperparameters, leafwise, precision


class Settings(NamedTuple):
    decay: Any
    eps: Any
    initial_scale: Any
    eps_in_sqrt: bool
    centered: bool
    bias_correction: bool

    @property
    def needs_wide_state(self) -> bool:
        return not self.bias_correction and hyperparameters.is_slow(self.decay)


def _divide(g: jax.Array, variance: jax.Array, c: Any, eps_in_sqrt: bool) -> jax.Array:
    return (
        g * lax.rsqrt(variance + c["eps"]) if eps_in_sqrt else g / (jnp.sqrt(variance) + c["eps"])
    )


def _plain(g: jax.Array, nu: jax.Array, c: Any, eps_in_sqrt: bool) -> tuple[jax.Array, ...]:
    nu = c["rate"].average(leafwise.square(g), nu)
    return _divide(g, c["factor"] * nu, c, eps_in_sqrt), nu


def _centered(
    g: jax.Array, mu: jax.Array, nu: jax.Array, c: Any, eps_in_sqrt: bool
) -> tuple[jax.Array, ...]:
    mu = c["rate"].average(g, mu)
    nu = c["rate"].average(leafwise.square(g), nu)
    # Under a steady gradient, rounding can take the difference below zero.
    variance = jnp.maximum(c["factor"] * nu - leafwise.square(c["factor"] * mu), 0)
    return _divide(g, variance, c, eps_in_sqrt), mu, nu


def _scaling(s: Settings) -> optax.GradientTransformation:
    hyperparameters.check_decay("decay", s.decay, may_be_one=not s.bias_correction)
    hyperparameters.check_not_negative("eps", s.eps)
    hyperparameters.check_not_negative("initial_scale", s.initial_scale)
    fills = {"mu": 0, "nu": s.initial_scale} if s.centered else {"nu": s.initial_scale}

    def init(params: Any) -> Any:
        # optax does not export all four classes of this state.
        link = optax.scale_by_stddev if s.centered else optax.scale_by_rms
        empty: Any = link(bias_correction=s.bias_correction).init(None)
        wide = s.needs_wide_state
        return empty._replace(
            **{k: precision.init_moment(params, fill=x, wide=wide) for k, x in fills.items()}
        )

    def coefficients(count: jax.Array | None) -> dict[str, Any]:
        c = leafwise.rates(rate=s.decay)
        factor = 1.0 if count is None else hyperparameters.correction(c["rate"].decay, count)
        return c | {"eps": hyperparameters.epsilon(s.eps), "factor": factor}

    return leafwise.transformation(
        init,
        _centered if s.centered else _plain,
        coefficients,
        dict.fromkeys(fills, hyperparameters.is_slow(s.decay)),
        counter="count" if s.bias_correction else None,
        options=(bool(s.eps_in_sqrt),),
    )


def rmsprop(
    learning_rate: Any, settings: Settings, momentum: Any, nesterov: bool
) -> optax.GradientTransformationExtraArgs:
    scale, last = chains.learning_rate(learning_rate), sgd.momentum(momentum, nesterov)
    first = _scaling(settings)
    return chains.chain(chains.Witness("nu", wide=settings.needs_wide_state), first, scale, last)
