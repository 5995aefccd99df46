"""Trains with parameters, gradients and optimizer state sharded over all devices.

The step is the one you would write for optax. Each device runs the kernels on its own shards, and
the clip's norm costs one all-reduce. Without a GPU, the example makes eight CPU devices.
"""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxfused

WIDTHS = 32, 256, 256, 32

tx = optax.chain(jaxfused.clip_by_global_norm(1.0), jaxfused.adamw(3e-3))


def make_params(key: jax.Array) -> list[dict[str, jax.Array]]:
    return [
        {"w": jax.random.normal(jax.random.fold_in(key, i), (n, m)) / n**0.5, "b": jnp.zeros(m)}
        for i, (n, m) in enumerate(itertools.pairwise(WIDTHS))
    ]


def loss(params: Any, x: jax.Array) -> jax.Array:
    y = x
    for layer in params:
        y = jax.nn.gelu(y) @ layer["w"] + layer["b"]
    return jnp.mean((y - jnp.sin(x)) ** 2)


@jax.jit(donate_argnums=(0, 1))
def train_step(params: Any, state: Any, x: jax.Array) -> tuple[Any, Any, jax.Array]:
    value, grads = jax.value_and_grad(loss)(params, x)
    updates, state = tx.update(grads, state, params)
    return optax.apply_updates(params, updates), state, value


def main() -> None:
    mesh = jax.make_mesh((jax.device_count(),), ("data",), (AxisType.Auto,))
    rows = NamedSharding(mesh, P("data"))
    with jax.set_mesh(mesh):
        params = jax.jit(make_params, out_shardings=rows)(jax.random.key(0))
        state = tx.init(params)
        x = jax.device_put(jax.random.normal(jax.random.key(1), (512, WIDTHS[0])), rows)
        total = sum(leaf.size for leaf in jax.tree.leaves(params))
        print(f"{total:,} parameters on a mesh of {mesh.size}. The table is for each device.")
        print(jaxfused.explain(train_step, params, state, x))
        for step in range(41):
            params, state, value = train_step(params, state, x)
            if step % 10 == 0:
                print(f"step {step:2}: loss {value:.4f}")


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 8)
    main()
