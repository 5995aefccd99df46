"""A whole train step of a Llama whose layers are unrolled, all in bfloat16, on one short text."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxfused._types import Params, PyTree
from jaxfused.bench import trees
from jaxfused.bench.perceptrons import Training

_HEAD = 64


def _normalized(x: jax.Array, gain: jax.Array) -> jax.Array:
    mean_square = jnp.mean(jnp.square(x.astype(jnp.float32)), -1, keepdims=True)
    return x * jax.lax.rsqrt(mean_square + 1e-6).astype(x.dtype) * (1 + gain[None, None])


def loss(params: Params, tokens: jax.Array) -> jax.Array:
    x = params["embedding"][tokens]
    for before, between, *projections, output, gate, up, down in params["layers"]:
        y = _normalized(x, before)
        heads = ((y @ w).reshape(*tokens.shape, -1, _HEAD) for w in projections)
        x += jax.nn.dot_product_attention(*heads, is_causal=True).reshape(x.shape) @ output
        y = _normalized(x, between)
        x += (jax.nn.silu(y @ gate) * (y @ up)) @ down
    logits = (_normalized(x, params["gain"]) @ params["embedding"].T).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], tokens[:, 1:]).mean()


def step(
    tx: optax.GradientTransformation, carry: PyTree, tokens: jax.Array
) -> tuple[Any, jax.Array]:
    params, state = carry
    value, grads = jax.value_and_grad(loss)(params, tokens)
    updates, state = tx.update(grads, state, params)
    return (optax.apply_updates(params, updates), state), value


@dataclasses.dataclass(frozen=True)
class Llama:
    """By default 2.0B parameters, of 4,024 MB."""

    layers: int = 32
    vocabulary: int = 32_000
    width: int = 2048
    tokens: int = 256

    def _shapes(self) -> trees.Shapes:
        return trees.llama(self.layers, self.vocabulary, self.width)

    def _tree(self, leaves: list[Any]) -> Any:
        embedding, *middle, gain = leaves
        layers = [middle[i : i + 9] for i in range(0, len(middle), 9)]
        return {"embedding": embedding, "layers": layers, "gain": gain}

    def types(self, tx: optax.GradientTransformation) -> tuple[Any, Any]:
        """Of the arguments of `step` after `tx`."""
        params = self._tree(trees.types(self._shapes(), "bfloat16"))
        tokens = jax.ShapeDtypeStruct((1, self.tokens), jnp.int32)
        return (params, jax.eval_shape(tx.init, params)), tokens

    def training(self, tx: optax.GradientTransformation) -> Training:
        params = self._tree(trees.draw(self._shapes(), "bfloat16", 0))
        tokens = jax.random.randint(trees.key(1), (1, self.tokens), 0, self.vocabulary)
        return Training(functools.partial(step, tx), (params, tx.init(params)), tokens)
