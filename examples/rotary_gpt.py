"""The demo's byte-level GPT, changed so that its final loss depends little on the seed.

The demo's model sits on a plateau until its attention finds the last few bytes, at a step that
rounding alone can move. Here positions are rotary, and half of each block's inputs come from the
byte before, so there is no such wait. Queries and keys are normalized, which keeps high learning
rates stable.

Each weight is stacked over the layers. That is optax's best case: it then has few leaves to update,
and its Muon multiplies all layers' matrices in one batch.
"""

import dataclasses
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax

Params: TypeAlias = dict[str, Any]
BYTES = 256


def _normalized(x: jax.Array, gain: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    return wide * jax.lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + 1e-6) * gain


def _rotated(x: jax.Array) -> jax.Array:
    """Rotary positions (Su et al., 2021), for the axes batch, position, head and channel."""
    half = x.shape[-1] // 2
    angles = np.arange(x.shape[1])[:, None, None] * 1e4 ** (-np.arange(half) / half)
    cos, sin = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)
    a, b = jnp.split(x, 2, -1)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1)


def _shifted(x: jax.Array) -> jax.Array:
    """RWKV's token shift (Peng et al., 2023), with a fixed choice of channels."""
    own, lent = jnp.split(x, 2, -1)
    return jnp.concatenate([own, jnp.pad(lent[:, :-1], ((0, 0), (1, 0), (0, 0)))], -1)


@dataclasses.dataclass(frozen=True)
class GPT:
    width: int
    layers: int
    heads: int
    dtype: str  # Of the arithmetic.
    attention: Literal["xla", "cudnn"]

    def init(self, key: jax.Array) -> Params:
        width, head = self.width, self.width // self.heads
        shapes = dict.fromkeys(["query", "key", "value", "out"], (width, width))
        shapes |= {"up": (width, 4 * width), "down": (4 * width, width)}
        gains = {"attention": width, "query": head, "key": head, "perceptron": width}
        keys = iter(jax.random.split(key, len(shapes) + 2))

        def draw(*shape: int) -> jax.Array:
            return jax.random.normal(next(keys), shape) * (3 * shape[-2]) ** -0.5

        return {
            "embedding": jax.random.normal(next(keys), (BYTES, width)),
            "matrices": {name: draw(self.layers, *shape) for name, shape in shapes.items()},
            "gains": {name: jnp.ones((self.layers, size)) for name, size in gains.items()},
            "last_gain": jnp.ones(width),
            "output": draw(width, BYTES),
        }

    def _layer(self, x: jax.Array, matrices: Params, gains: Params) -> jax.Array:
        y = _shifted(_normalized(x, gains["attention"]).astype(x.dtype))

        def heads(name: str) -> jax.Array:
            return (y @ matrices[name]).reshape(*x.shape[:2], self.heads, -1)

        query, key = (
            _rotated(_normalized(heads(name), gains[name])).astype(x.dtype)
            for name in ("query", "key")
        )
        mixed = jax.nn.dot_product_attention(
            query, key, heads("value"), is_causal=True, implementation=self.attention
        )
        x += mixed.reshape(x.shape) @ matrices["out"]
        y = _shifted(_normalized(x, gains["perceptron"]).astype(x.dtype))
        return x + jax.nn.gelu(y @ matrices["up"]) @ matrices["down"]

    def logits(self, params: Params, tokens: jax.Array) -> jax.Array:
        params = optax.tree.cast(params, self.dtype)
        # The gradient of a lookup would add up thousands of rows in 16 bits.
        x = jax.nn.one_hot(tokens, BYTES, dtype=self.dtype) @ params["embedding"]
        stacks, tree = jax.tree.flatten((params["matrices"], params["gains"]))
        # Not `scan`, which would copy every activation into a stack for the backward pass.
        for weights in zip(*map(jnp.unstack, stacks), strict=True):
            x = self._layer(x, *jax.tree.unflatten(tree, weights))
        x = _normalized(x, params["last_gain"]).astype(x.dtype)
        return (x @ params["output"]).astype(jnp.float32)

    def loss(self, params: Params, windows: jax.Array) -> jax.Array:
        """In nats a byte."""
        tokens = windows.astype(jnp.int32)
        logits = self.logits(params, tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def are_matrices(params: Params) -> Params:
    """True for the layers' matrices. Every optimizer decays those, and Muon and SOAP take them."""
    return jax.tree.map_with_path(lambda path, _: path[0].key == "matrices", params)
