"""A whole train step whose optimizer is one norm pass and one update pass, in place.

The step clips, runs AdamW, logs three norms, keeps a moving average of the parameters, and keeps
the old values if a gradient is not finite. Only the `fuse_fn` decorator is new.
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax

import jaxfused

tx = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-2))


def loss(params: Any, x: jax.Array) -> jax.Array:
    prediction = jnp.tanh(x @ params["hidden"]) @ params["out"]
    return jnp.mean((prediction - jnp.sin(x[:, :4])) ** 2)


@jax.jit(donate_argnums=(0, 1, 2))
@jaxfused.fuse_fn
def train_step(params: Any, state: Any, average: Any, x: jax.Array) -> Any:
    grads = jax.grad(loss)(params, x)
    updates, new_state = tx.update(grads, state, params)
    new_params = optax.apply_updates(params, updates)
    new_average = optax.incremental_update(new_params, average, step_size=0.1)
    norms = {
        "gradients": optax.tree.norm(grads),
        "updates": optax.tree.norm(updates),
        "parameters": optax.tree.norm(new_params),
    }
    new, old = (new_params, new_state, new_average), (params, state, average)
    finite = jnp.isfinite(norms["gradients"])
    return jax.tree.map(lambda n, o: jnp.where(finite, n, o), new, old), norms


def main() -> None:
    keys = jax.random.split(jax.random.key(0), 3)
    params = {
        "hidden": 0.2 * jax.random.normal(keys[0], (8, 64)),
        "out": 0.2 * jax.random.normal(keys[1], (64, 4)),
    }
    x = jax.random.normal(keys[2], (256, 8))
    carry = params, tx.init(params), jax.tree.map(jnp.copy, params)
    print(jaxfused.explain(train_step, *carry, x))
    for step in range(201):
        batch = x.at[0, 0].set(jnp.nan) if step == 100 else x  # One spoilt batch.
        carry, norms = train_step(*carry, batch)
        if step % 50 == 0:
            logged = ", ".join(f"{name} {norm:.3f}" for name, norm in norms.items())
            print(f"step {step:3}: norms of {logged}; loss of the average {loss(carry[2], x):.4f}")


if __name__ == "__main__":
    main()
