"""Whole train steps of perceptrons: a tiny one in plain JAX, and a deep one in each framework."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxfused._types import Params, PyTree, State
from jaxfused.bench import trees

DEEP = (768, *(3072, 768) * 12)  # The widths of GPT-2's feed-forward layers.
TINY = (64, 80, 56, 10)  # As `trees.mlp`.
WIDE = (64, 256, 256, 256, 10)  # As a member of `trees.seeds`.


class Training(NamedTuple):
    """`state, loss = step(state, inputs)`."""

    step: Callable[[Any, jax.Array], tuple[Any, jax.Array]]
    state: State
    inputs: jax.Array


def _loss(layers: Sequence[Callable[[jax.Array], jax.Array]], inputs: jax.Array) -> jax.Array:
    x = inputs
    for layer in layers:
        x = layer(jnp.tanh(x))
    return jnp.mean((x - inputs[:, : x.shape[1]]).astype(jnp.float32) ** 2)


def plain(
    tx: optax.GradientTransformation, seed: Any = 0, widths: Sequence[int] = TINY
) -> Training:
    def loss(params: Params, inputs: jax.Array) -> jax.Array:
        return _loss([lambda x, w=w, b=b: x @ w + b for w, b in params], inputs)

    def step(carry: PyTree, inputs: jax.Array) -> tuple[Any, jax.Array]:
        params, state = carry
        value, grads = jax.value_and_grad(loss)(params, inputs)
        updates, state = tx.update(grads, state, params)
        return (optax.apply_updates(params, updates), state), value

    keys = iter(jax.random.split(trees.key(seed), len(widths)))
    params = [
        (jax.random.normal(next(keys), (m, n)) / m**0.5, jnp.zeros(n))
        for m, n in itertools.pairwise(widths)
    ]
    return Training(
        step, (params, tx.init(params)), jax.random.normal(next(keys), (128, widths[0]))
    )


def seeds(tx: optax.GradientTransformation, count: int, widths: Sequence[int] = TINY) -> Training:
    """`plain` under `vmap`."""
    state, inputs = jax.jit(jax.vmap(lambda seed: plain(tx, seed, widths)[1:]))(jnp.arange(count))
    return Training(jax.vmap(plain(tx).step), state, inputs)


def _rows() -> jax.Array:
    return jax.random.normal(trees.key(1), (2048, DEEP[0]), jnp.bfloat16)


def nnx(tx: optax.GradientTransformation) -> Training:
    from flax import nnx

    rngs, sides = nnx.Rngs(trees.key(0)), itertools.pairwise(DEEP)
    model = nnx.Sequential(*(nnx.Linear(m, n, dtype=jnp.bfloat16, rngs=rngs) for m, n in sides))
    graph, state = nnx.split((model, nnx.Optimizer(model, tx, wrt=nnx.Param)))

    def step(state: State, inputs: jax.Array) -> tuple[Any, jax.Array]:
        model, optimizer = nnx.merge(graph, state, copy=True)
        value, grads = nnx.value_and_grad(lambda model: _loss(model.layers, inputs))(model)
        optimizer.update(model, grads)
        return nnx.state((model, optimizer)), value

    return Training(step, state, _rows())


def equinox(tx: optax.GradientTransformation) -> Training:
    import equinox as eqx

    def loss(model: Any, inputs: jax.Array) -> jax.Array:
        return _loss(list(map(jax.vmap, optax.tree.cast(model, jnp.bfloat16))), inputs)

    def step(carry: PyTree, inputs: jax.Array) -> tuple[Any, jax.Array]:
        model, state = carry
        value, grads = eqx.filter_value_and_grad(loss)(model, inputs)
        updates, state = tx.update(grads, state, model)
        return (eqx.apply_updates(model, updates), state), value

    sides = enumerate(itertools.pairwise(DEEP))
    model = [eqx.nn.Linear(m, n, key=trees.key(i)) for i, (m, n) in sides]
    return Training(step, (model, tx.init(model)), _rows())
