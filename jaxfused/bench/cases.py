"""The benchmark's cases: optimizer steps on trees, and whole train steps."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

import jaxfused
from jaxfused.bench import torch_peer, trees
from jaxfused.bench.timing import Contestant, Program

_LIBRARIES: dict[str, Any] = {"optax": optax, "jaxfused": jaxfused}
_LEARNING_RATE, _WEIGHT_DECAY, _MAX_NORM = 1e-4, 0.1, 1.0


def _optimizer(library: Any, clip: bool = True) -> optax.GradientTransformation:
    adamw = library.adamw(_LEARNING_RATE, weight_decay=_WEIGHT_DECAY)
    return optax.chain(library.clip_by_global_norm(_MAX_NORM), adamw) if clip else adamw


def _step(tx: optax.GradientTransformation, carry: Any, grads: Any) -> Any:
    params, state = carry
    updates, state = tx.update(grads, state, params)
    return optax.apply_updates(params, updates), state


def _key(seed: int) -> jax.Array:
    return jax.random.key(seed, impl="rbg")  # It compiles much faster than the default.


@functools.partial(jax.jit, static_argnums=(1, 2))
def _normal(seed: int, shape: tuple[int, ...], dtype: str) -> jax.Array:
    return (0.002 * jax.random.normal(_key(seed), shape)).astype(dtype)


@dataclasses.dataclass(frozen=True)
class TreeCase:
    """The optimizer step alone, through `update` and `apply_updates`."""

    shapes: Callable[[], trees.Shapes]
    clip: bool = True
    dtype: str = "float32"
    donate: bool = True  # If not, each step is a call of its own, since a loop donates its carry.

    compiles_alone = False

    @property
    def tolerance(self) -> float:
        """For the distance from optax, over its size. In bfloat16 optax rounds every operation."""
        return 1e-3 if self.dtype == "float32" else 0.2

    def facts(self) -> dict[str, Any]:
        parameters = sum(map(math.prod, self.shapes()))
        parameter_bytes = parameters * jnp.dtype(self.dtype).itemsize
        # Read parameter, gradient and two moments, write three; the norm reads the gradient again.
        floor_bytes = parameter_bytes * (7 + self.clip)
        return {
            "leaves": len(self.shapes()),
            "parameter_bytes": parameter_bytes,
            "floor_bytes": floor_bytes,
        }

    def lower(self, steps: int) -> dict[str, Program]:
        params = [jax.ShapeDtypeStruct(shape, self.dtype) for shape in self.shapes()]

        def lower(tx: optax.GradientTransformation) -> Program:
            args = (params, jax.eval_shape(tx.init, params)), params
            return Program(
                functools.partial(_step, tx), args, steps, loop=self.donate, donate=self.donate
            )

        return {name: lower(_optimizer(library, self.clip)) for name, library in _LIBRARIES.items()}

    def enter(self, programs: dict[str, Program], steps: int) -> dict[str, Contestant]:
        def draw(offset: int) -> list[jax.Array]:
            return [
                _normal(2 * i + offset, shape, self.dtype) for i, shape in enumerate(self.shapes())
            ]

        grads, contestants = draw(1), {}
        for name, program in programs.items():
            params = draw(0)
            state = _optimizer(_LIBRARIES[name], self.clip).init(params)
            contestants[name] = program.enter((params, state), (grads,), lambda carry: carry[0])
        if self.donate and torch_peer.version():
            max_norm = _MAX_NORM if self.clip else None
            contestants["torch"] = torch_peer.enter(
                draw(0), grads, steps, max_norm, lr=_LEARNING_RATE, weight_decay=_WEIGHT_DECAY
            )
        return contestants


@dataclasses.dataclass
class TrainCase:
    """Forward pass, backward pass, clip and AdamW, through Flax's `TrainState`."""

    model: str

    compiles_alone = True  # XLA times matrix and convolution algorithms as it compiles.
    tolerance = 0.02  # For `early_loss`.

    def facts(self) -> dict[str, Any]:
        return {}

    def lower(self, steps: int) -> dict[str, Program]:
        from jaxfused.bench import models

        model, *self._batch = getattr(models, self.model)()
        variables = jax.jit(model.init)(_key(0), self._batch[0][:1])
        self._states = {
            name: models.start(model, variables, _optimizer(x)) for name, x in _LIBRARIES.items()
        }
        return {
            name: Program(models.train_step, (state, *self._batch), steps, loop=True, donate=True)
            for name, state in self._states.items()
        }

    def enter(self, programs: dict[str, Program], steps: int) -> dict[str, Contestant]:
        return {
            name: program.enter(
                self._states.pop(name), self._batch, lambda state: [state.early_loss]
            )
            for name, program in programs.items()
        }


CASES: dict[str, TreeCase | TrainCase] = {
    "gpt2": TreeCase(trees.gpt2),
    "resnet50": TreeCase(trees.resnet50),
    "lora": TreeCase(trees.lora),
    "llama": TreeCase(trees.llama),
    "llama-not-donated": TreeCase(trees.llama, donate=False),
    "gpt2-no-clip": TreeCase(trees.gpt2, clip=False),
    "gpt2-bfloat16-no-clip": TreeCase(trees.gpt2, clip=False, dtype="bfloat16"),
    "one-leaf-no-clip": TreeCase(trees.one_leaf, clip=False),
    "mlp": TreeCase(trees.mlp),
    "train-gpt2": TrainCase("gpt2"),
    "train-resnet50": TrainCase("resnet50"),
}
