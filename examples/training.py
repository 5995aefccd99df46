"""Trains `rotary_gpt` on a text and times it, for `time_to_loss.py` and `compare_formats.py`."""

import dataclasses
import functools
import math
import pathlib
import sys
import sysconfig
import time
from collections.abc import Callable
from concurrent.futures import Executor
from types import ModuleType
from typing import Any, NamedTuple, TypedDict

import jax
import jax.numpy as jnp
import numpy as np
import optax
from rotary_gpt import GPT, Params, are_matrices

POINTS = 20  # On each curve.
MOST_PASSES = 4  # Up to here, repeated text is nearly as good as new (Muennighoff et al., 2023).
WEIGHT_DECAY = 0.1
ADAMW: dict[str, Any] = {"b2": 0.95, "weight_decay": WEIGHT_DECAY, "mask": are_matrices}
_WARMING_STEPS = 12  # Enough to take each branch of SOAP's step once.


@dataclasses.dataclass(frozen=True)
class Size:
    model: GPT
    context: int
    batch: int
    steps: int
    held_out_batches: int
    rate: float  # The search for a learning rate starts here.

    @property
    def evaluated_steps(self) -> list[int]:
        return sorted({math.ceil(self.steps * (i + 1) / POINTS) for i in range(POINTS)})

    @property
    def fewest_bytes(self) -> int:
        windows = math.ceil(self.steps * self.batch / MOST_PASSES)
        return (windows + self.held_out_batches * self.batch) * (self.context + 1)


SIZES = {
    "small": Size(
        GPT(width=64, layers=2, heads=2, dtype="float32", attention="xla"),
        context=32,
        batch=16,
        steps=300,
        held_out_batches=32,
        rate=16e-3,
    ),
    "large": Size(
        GPT(width=768, layers=6, heads=12, dtype="bfloat16", attention="cudnn"),
        context=512,
        batch=32,
        steps=500,
        held_out_batches=16,
        rate=2e-3,
    ),
}


def standard_library() -> bytes:
    """About 10 MB of Python. It leaves out `encodings`, whose tables are nearly all alike."""
    root = pathlib.Path(sysconfig.get_path("stdlib"))
    names = sorted(sys.stdlib_module_names - {"encodings"})
    paths = (x for name in names for x in sorted(root.glob(f"{name}/**/*.py")))
    modules = (x for x in sorted(root.glob("*.py")) if x.stem in names)
    return b"".join(path.read_bytes() for path in (*modules, *paths))


class Text:
    """Disjoint windows, shuffled once, so that the held-out ones are like the rest."""

    def __init__(self, text: bytes, size: Size) -> None:
        self._size, length = size, size.context + 1
        windows = np.frombuffer(text, np.uint8, len(text) // length * length).reshape(-1, length)
        windows = np.random.default_rng(0).permutation(windows)
        held_out, rest = np.split(windows, [size.held_out_batches * size.batch])
        self.held_out = jnp.asarray(held_out.reshape(-1, size.batch, length))
        self._training = rest[: size.steps * size.batch]
        self.passes = size.steps * size.batch / len(rest)

    def batches(self, seed: int) -> jax.Array:
        """All of a run's. Every seed has the same windows, in an order of its own."""
        rng, steps, batch = np.random.default_rng([1, seed]), self._size.steps, self._size.batch
        passes = [rng.permutation(self._training) for _ in range(math.ceil(self.passes))]
        return jnp.asarray(np.concatenate(passes)[: steps * batch].reshape(steps, batch, -1))


class Contestant(NamedTuple):
    optimizer: Callable[[optax.Schedule], optax.GradientTransformation]
    dtype: str = "float32"  # Of the parameters.


def clipped(library: ModuleType, optimizer: Callable[..., Any], **options: Any) -> Contestant:
    return Contestant(
        lambda rate: optax.chain(library.clip_by_global_norm(1.0), optimizer(rate, **options))
    )


OPTAX_ADAMW = clipped(optax, optax.adamw, **ADAMW)  # The baseline of both studies.


class State(NamedTuple):
    count: jax.Array
    params: Params
    optimizer: optax.OptState


class Run(TypedDict):
    """The lists have an entry for each evaluated step."""

    rate: float
    seed: int
    held_out: list[float]
    training_s: list[float]  # So far, without compiling and evaluation.
    evaluation_s: float


def _schedule(steps: int, rate: jax.typing.ArrayLike) -> optax.Schedule:
    """It falls to zero, so that the last batches add little noise to the final loss."""
    warm_up = steps / 10
    return lambda count: (
        rate * jnp.minimum((count + 1) / warm_up, (steps - count) / (steps - warm_up)).clip(0, 1)
    )


@jax.jit(static_argnums=0)
def _draw(model: GPT, seed: int) -> Params:
    return model.init(jax.random.key(seed, impl="rbg"))  # It compiles much faster than the default.


@jax.jit(static_argnums=0)
def _evaluate(model: GPT, params: Params, batches: jax.Array) -> jax.Array:
    return jax.lax.map(functools.partial(model.loss, params), batches).mean()


def start(size: Size, contestant: Contestant, params: Params) -> State:
    params = optax.tree.cast(params, contestant.dtype)
    return State(
        jnp.int32(0), params, contestant.optimizer(_schedule(size.steps, 0.0)).init(params)
    )


def train_step(
    size: Size, contestant: Contestant, state: State, batches: jax.Array, rate: jax.Array
) -> State:
    """One program serves every rate and seed, and needs nothing from the host."""
    tx = contestant.optimizer(_schedule(size.steps, rate))
    grads = jax.grad(size.model.loss)(state.params, batches[state.count])
    updates, optimizer = tx.update(grads, state.optimizer, state.params)
    return State(state.count + 1, optax.apply_updates(state.params, updates), optimizer)


class Trainer:
    """A contestant's programs. Its step compiles in the pool."""

    def __init__(self, size: Size, contestant: Contestant, text: Text, pool: Executor) -> None:
        self._size, self._text = size, text
        self._start = jax.jit(functools.partial(start, size, contestant))
        state, *inputs = self._inputs(size.rate, 0)
        self.parameters = optax.tree.size(state.params)
        self.stored_bytes = sum(x.nbytes for x in jax.tree.leaves(state))
        step = jax.jit(functools.partial(train_step, size, contestant), donate_argnums=0)
        self._compiling = pool.submit(step.lower(state, *inputs).compile)

    def warm_up(self) -> None:
        """Comes before any run."""
        self._step = self._compiling.result()
        state, *inputs = self._inputs(self._size.rate, 0)
        for _ in range(_WARMING_STEPS):
            state = self._step(state, *inputs)
        self._held_out_loss(state)

    def _inputs(self, rate: float, seed: int) -> tuple[State, jax.Array, jax.Array]:
        state = self._start(_draw(self._size.model, seed))
        return jax.block_until_ready((state, self._text.batches(seed), jnp.float32(rate)))

    def _held_out_loss(self, state: State) -> float:
        return float(_evaluate(self._size.model, state.params, self._text.held_out))

    def run(self, rate: float, seed: int) -> Run:
        state, *inputs = self._inputs(rate, seed)
        run, training_s = Run(rate=rate, seed=seed, held_out=[], training_s=[], evaluation_s=0), 0.0
        for steps in np.diff([0, *self._size.evaluated_steps]):
            started = time.perf_counter()
            for _ in range(steps):
                state = self._step(state, *inputs)
            jax.block_until_ready(state)
            trained = time.perf_counter()
            training_s += trained - started
            run["training_s"].append(training_s)
            run["held_out"].append(self._held_out_loss(state))
            run["evaluation_s"] += time.perf_counter() - trained
        return run
