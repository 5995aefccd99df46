"""Linen models and train steps, with float32 parameters and bfloat16 arithmetic. Needs Flax."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training.train_state import TrainState

from jaxfused.bench.trees import RESNET50_STAGES

_Dense = functools.partial(nn.Dense, dtype=jnp.bfloat16)
_LayerNorm = functools.partial(nn.LayerNorm, dtype=jnp.bfloat16)
_Embed = functools.partial(nn.Embed, dtype=jnp.bfloat16)


class GPT2(nn.Module):
    vocabulary: int = 50257
    width: int = 768
    layers: int = 12

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        embed = _Embed(self.vocabulary, self.width)
        x = embed(tokens) + _Embed(1024, self.width)(jnp.arange(tokens.shape[1]))[None]
        for _ in range(self.layers):
            heads = _Dense(3 * self.width)(_LayerNorm()(x)).reshape(*tokens.shape, -1, 64)
            query, key, value = jnp.split(heads, 3, axis=2)
            attended = jax.nn.dot_product_attention(query, key, value, is_causal=True)
            x += _Dense(self.width)(attended.reshape(x.shape))
            x += _Dense(self.width)(nn.gelu(_Dense(4 * self.width)(_LayerNorm()(x))))
        return embed.attend(_LayerNorm()(x))


class ResNet50(nn.Module):
    stages: tuple[tuple[int, int], ...] = RESNET50_STAGES

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        def layer(x: jax.Array, channels: int, side: int, stride: int = 1) -> jax.Array:
            x = nn.Conv(channels, (side, side), stride, use_bias=False, dtype=jnp.bfloat16)(x)
            return nn.BatchNorm(use_running_average=False, dtype=jnp.bfloat16)(x)

        x = nn.max_pool(nn.relu(layer(images, 64, 7, 2)), (3, 3), (2, 2), "SAME")
        for stage, (width, blocks) in enumerate(self.stages):
            for block in range(blocks):
                stride = 2 if stage and not block else 1
                y = nn.relu(layer(nn.relu(layer(x, width, 1)), width, 3, stride))
                x = nn.relu(
                    layer(y, 4 * width, 1) + (x if block else layer(x, 4 * width, 1, stride))
                )
        return _Dense(1000)(x.mean((1, 2)))


class State(TrainState):
    statistics: Any  # Batch normalisation's.
    early_loss: jax.Array  # At the fifth step, before rounding has sent two runs apart.


def train_step(state: State, inputs: jax.Array, labels: jax.Array) -> State:
    def loss(params: Any) -> tuple[jax.Array, Any]:
        variables = {"params": params, **state.statistics}
        logits, statistics = state.apply_fn(variables, inputs, mutable=["batch_stats"])
        losses = optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), labels)
        return losses.mean(), statistics

    (value, statistics), grads = jax.value_and_grad(loss, has_aux=True)(state.params)
    early_loss = jnp.where(state.step < 5, value, state.early_loss)
    return state.apply_gradients(grads=grads, statistics=statistics, early_loss=early_loss)


def draw(model: nn.Module, inputs: jax.Array) -> Any:
    """Variables as Flax scales them, on the host. XLA needs 20 s to compile ResNet's own `init`."""
    rng = np.random.default_rng(0)

    def initial(path: Any, x: jax.ShapeDtypeStruct) -> np.ndarray:
        if x.ndim == 1:
            return np.full(x.shape, path[-1].key in ("scale", "var"), x.dtype)
        fan_in = x.shape[-1] if path[-1].key == "embedding" else x.size // x.shape[-1]
        return rng.standard_normal(x.shape, x.dtype) / fan_in**0.5

    return jax.tree.map_with_path(initial, jax.eval_shape(model.init, jax.random.key(0), inputs))


def start(model: nn.Module, variables: Any, tx: optax.GradientTransformation) -> State:
    """A train state with buffers of its own."""
    statistics = jax.tree.map(jnp.array, dict(variables))
    params = statistics.pop("params")
    state = State.create(
        apply_fn=model.apply, params=params, tx=tx, statistics=statistics, early_loss=jnp.zeros(())
    )
    return state.replace(step=jnp.int32(0))


def gpt2() -> tuple[nn.Module, jax.Array, jax.Array]:
    """The model, and 4 x 512 tokens with their successors."""
    tokens = jax.random.randint(jax.random.key(0), (4, 513), 0, GPT2.vocabulary)
    return GPT2(), tokens[:, :-1], tokens[:, 1:]


def resnet50() -> tuple[nn.Module, jax.Array, jax.Array]:
    """The model, and 64 images of 224 x 224 with their labels."""
    images = jax.random.normal(jax.random.key(0), (64, 224, 224, 3), jnp.bfloat16)
    return ResNet50(), images, jax.random.randint(jax.random.key(1), (64,), 0, 1000)
