"""Trains in float16 with a dynamic loss scale, beside the same run in float32.

The scale starts too high and grows quickly, so the gradients overflow again and again. Each time
the step is skipped and the scale is halved.
"""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import optax

import jaxfused

STEPS, BATCH, WIDTHS = 1500, 256, (16, 128, 128, 1)


def loss(params: Any, key: jax.Array, size: int, dtype: str) -> jax.Array:
    """The parameters stay float32. The forward and the backward pass are in `dtype`."""
    x_key, noise_key = jax.random.split(key)
    x = jax.random.normal(x_key, (size, WIDTHS[0]))
    target = jnp.sin(x[:, :2]).prod(1) + 0.2 * jax.random.normal(noise_key, (size,))
    *hidden, (weights, bias) = optax.tree.cast(params, dtype)
    x = x.astype(dtype)
    for w, b in hidden:
        x = jax.nn.relu(x @ w + b)
    return jnp.mean(((x @ weights + bias)[:, 0].astype(jnp.float32) - target) ** 2)


def train(dtype: str, loss_scale: jaxfused.DynamicScale | None) -> None:
    adamw = jaxfused.adamw(optax.cosine_decay_schedule(3e-3, STEPS))
    tx = jaxfused.skip_nonfinite(
        optax.chain(jaxfused.clip_by_global_norm(1.0), adamw), loss_scale=loss_scale
    )

    @jax.jit(donate_argnums=(0, 1))
    def train_step(params: Any, state: Any, key: jax.Array) -> Any:
        scale = optax.tree.get(state, "loss_scale")
        grads = jax.grad(lambda p: scale * loss(p, key, BATCH, dtype))(params)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    init_key, train_key, test_key = jax.random.split(jax.random.key(0), 3)
    params = [
        (jax.random.normal(jax.random.fold_in(init_key, i), (m, n)) / m**0.5, jnp.zeros(n))
        for i, (m, n) in enumerate(itertools.pairwise(WIDTHS))
    ]
    state = tx.init(params)
    before = loss(params, test_key, 8192, "float32")
    for key in jax.random.split(train_key, STEPS):
        params, state = train_step(params, state, key)
    print(
        f"{dtype}: held-out loss {before:.4f} -> {loss(params, test_key, 8192, 'float32'):.4f}, "
        f"{optax.tree.get(state, 'skipped')} steps skipped, "
        f"final scale {optax.tree.get(state, 'loss_scale'):.0f}"
    )


def main() -> None:
    train("float32", None)
    train("float16", jaxfused.DynamicScale(initial=2.0**20, growth_interval=100))


if __name__ == "__main__":
    main()
