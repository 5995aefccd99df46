"""Adan."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxfused.transforms.common import chains, hyperparameters, leafwise, precision


class Settings(NamedTuple):
    b1: Any
    b2: Any
    b3: Any
    eps: Any
    eps_root: Any


def _adan(
    g: jax.Array, m: jax.Array, v: jax.Array, n: jax.Array, last: jax.Array, c: Any
) -> tuple[jax.Array, ...]:
    change = jnp.where(c["first"], 0, g - last)
    m, v = c["b1"].average(g, m), c["b2"].average(change, v)
    n = c["b3"].average(leafwise.square(g + c["b2"].rest * change), n)
    direction = c["b1_factor"] * m + c["b2"].rest * (c["b2_factor"] * v)
    return direction / (jnp.sqrt(c["b3_factor"] * n + c["eps_root"]) + c["eps"]), m, v, n, g


def _scaling(s: Settings) -> optax.GradientTransformation:
    decays = {"b1": s.b1, "b2": s.b2, "b3": s.b3}
    for name, decay in decays.items():
        hyperparameters.check_decay(name, decay)
    hyperparameters.check_not_negative("eps", s.eps)
    hyperparameters.check_not_negative("eps_root", s.eps_root)
    slow = dict(zip("mvn", map(hyperparameters.is_slow, decays.values()), strict=True), g=False)

    def init(params: Any) -> optax.ScaleByAdanState:
        moments = {field: precision.init_moment(params) for field in slow}
        return optax.ScaleByAdanState(**moments, t=jnp.zeros([], jnp.int32))

    def coefficients(count: jax.Array) -> dict[str, Any]:
        c = leafwise.rates(**decays)
        c["eps"], c["eps_root"] = hyperparameters.epsilon(s.eps), hyperparameters.widen(s.eps_root)
        factors = {f"{b}_factor": hyperparameters.correction(c[b].decay, count) for b in decays}
        return c | factors | {"first": count == 1}

    return leafwise.transformation(init, _adan, coefficients, slow, counter="t")


def adan(
    learning_rate: Any, settings: Settings, weight_decay: Any, mask: Any
) -> optax.GradientTransformationExtraArgs:
    first, scale = _scaling(settings), chains.learning_rate(learning_rate)
    return chains.with_decay(
        weight_decay, mask, lambda decay, _: chains.chain(chains.Witness("n"), first, decay, scale)
    )
