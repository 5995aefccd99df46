"""A whole train step of a Llama in bfloat16 arithmetic, with unrolled or scanned layers."""

import dataclasses
import functools
from collections.abc import Callable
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


def _layer(x: jax.Array, weights: list[jax.Array], attention: Any) -> jax.Array:
    before, between, *projections, output, gate, up, down = (w.astype(x.dtype) for w in weights)
    y = _normalized(x, before)
    heads = ((y @ w).reshape(*x.shape[:2], -1, _HEAD) for w in projections)
    mixed = jax.nn.dot_product_attention(*heads, is_causal=True, implementation=attention)
    x += mixed.reshape(x.shape) @ output
    y = _normalized(x, between)
    return x + (jax.nn.silu(y @ gate) * (y @ up)) @ down


def loss(
    params: Params, tokens: jax.Array, attention: str | None = None, remat: bool = False
) -> jax.Array:
    layer = functools.partial(_layer, attention=attention)
    recomputed = jax.checkpoint(layer)
    embedding, gain = (params[name].astype(jnp.bfloat16) for name in ("embedding", "gain"))
    x = embedding[tokens]
    for weights in params["layers"]:
        if weights[0].ndim == 2:
            x, _ = jax.lax.scan(lambda x, w: (recomputed(x, w), None), x, weights)
        else:
            x = (recomputed if remat else layer)(x, weights)
    logits = (_normalized(x, gain) @ embedding.T).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], tokens[:, 1:]).mean()


def step(
    tx: optax.GradientTransformation, carry: PyTree, tokens: jax.Array, **options: Any
) -> tuple[Any, jax.Array]:
    """`options` are those of `loss`."""
    params, state = carry
    value, grads = jax.value_and_grad(loss)(params, tokens, **options)
    updates, state = tx.update(grads, state, params)
    return (optax.apply_updates(params, updates), state), value


@dataclasses.dataclass(frozen=True)
class Llama:
    """By default 2.0B parameters, of 4,024 MB."""

    layers: int = 32
    vocabulary: int = 32_000
    width: int = 2048
    tokens: int = 256
    texts: int = 1
    dtype: str = "bfloat16"  # Of the parameters.
    scanned: bool = False
    remat: bool = False  # Of unrolled layers. Scanned ones always have it.
    flash: bool = False  # On a GPU, cuDNN's attention, which keeps no scores for the backward pass.

    def _shapes(self) -> trees.Shapes:
        shapes = trees.llama_stacked if self.scanned else trees.llama
        return shapes(self.layers, self.vocabulary, self.width)

    def _tree(self, leaves: list[Any]) -> Any:
        embedding, *middle, gain = leaves
        layers = [middle[i : i + 9] for i in range(0, len(middle), 9)]
        return {"embedding": embedding, "layers": layers, "gain": gain}

    def types(self, tx: optax.GradientTransformation) -> tuple[Any, Any]:
        """Of the arguments of `step` after `tx`."""
        params = self._tree(trees.types(self._shapes(), self.dtype))
        tokens = jax.ShapeDtypeStruct((self.texts, self.tokens), jnp.int32)
        return (params, jax.eval_shape(tx.init, params)), tokens

    def step(self, tx: optax.GradientTransformation) -> Callable[..., Any]:
        attention = "cudnn" if self.flash and jax.default_backend() == "gpu" else None
        return functools.partial(step, tx, attention=attention, remat=self.remat)

    def batch(self) -> jax.Array:
        return jax.random.randint(trees.key(1), (self.texts, self.tokens), 0, self.vocabulary)

    def training(self, tx: optax.GradientTransformation) -> Training:
        params = self._tree(trees.draw(self._shapes(), self.dtype, 0))
        return Training(self.step(tx), (params, tx.init(params)), self.batch())
