"""Trains a small model with an installed jaxfused, and exits with a message on any fault."""

import importlib.metadata
import pathlib
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxfused

Params = dict[str, jax.Array]


def require(condition: bool, message: str) -> None:
    if not condition:
        sys.exit(message)


def main() -> None:
    package = pathlib.Path(jaxfused.__file__).resolve().parent
    require(package.is_relative_to(pathlib.Path(sys.prefix).resolve()), f"Imported {package}.")
    require((package / "py.typed").is_file(), "py.typed was not installed.")
    version = importlib.metadata.version("jaxfused")
    require(version == jaxfused.__version__, f"The metadata has another version, {version}.")

    x = np.random.default_rng(0).standard_normal((64, 8), "float32")
    tx = optax.chain(jaxfused.clip_by_global_norm(1.0), jaxfused.adamw(0.03))

    def loss(params: Params) -> jax.Array:
        return jnp.mean((x @ params["w"] + params["b"] - (x[:, ::-1] + 1)) ** 2)

    @jax.jit(donate_argnums=(0, 1))
    def train_step(params: Params, state: optax.OptState) -> tuple[Any, ...]:
        value, grads = jax.value_and_grad(loss)(params)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    params = {"w": jnp.zeros((8, 8)), "b": jnp.zeros(8)}
    state, losses = tx.init(params), []
    for _ in range(200):
        params, state, value = train_step(params, state)
        losses.append(float(value))
    require(losses[-1] < losses[0] / 1000, f"The loss went from {losses[0]} to {losses[-1]}.")

    # Lowering the kernels imports modules that training on a CPU does not.
    plan = jaxfused.explain(train_step, params, state)
    require(len(plan.launches) == 2 and not plan.not_fused, f"The plan is not fused:\n{plan}")
    print(f"{package}: the loss fell from {losses[0]:.2g} to {losses[-1]:.2g}.")


if __name__ == "__main__":
    main()
