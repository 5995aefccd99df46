"""Trains a small byte-level GPT twice, with optax and with jaxfused, and compares the two."""

import argparse
import dataclasses
import pathlib
import statistics
import time
from collections.abc import Sequence
from pydoc_data.topics import topics
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training.train_state import TrainState
from tqdm import tqdm

import jaxfused

STEPS_PER_TURN = 10  # The two runs take turns, so that both meet the same machine.
ADAMW: dict[str, Any] = {
    "b2": 0.95,
    "weight_decay": 0.1,
    "mask": lambda params: jax.tree.map(lambda x: x.ndim > 1, params),
}


def make_schedule(steps: int) -> optax.Schedule:
    return optax.warmup_cosine_decay_schedule(0.0, 2e-3, steps // 10, steps, 2e-4)


def make_optimizer(library: Any, schedule: optax.Schedule) -> optax.GradientTransformation:
    """`library` is optax or jaxfused. The two names taken from it are the whole difference."""
    return optax.chain(library.clip_by_global_norm(1.0), library.adamw(schedule, **ADAMW))


def make_muons(schedule: optax.Schedule) -> dict[str, optax.GradientTransformation]:
    """Muon for the dense and attention weights, by default and with its iteration in each dtype."""
    return {
        dtype or "default": optax.chain(
            jaxfused.clip_by_global_norm(1.0),
            jaxfused.muon(
                schedule,
                weight_decay=0.1,
                consistent_rms=0.2,
                muon_weight_dimension_numbers="flax",
                ns_dtype=dtype,
            ),
        )
        for dtype in (None, "float32", "bfloat16")
    }


@dataclasses.dataclass(frozen=True)
class Size:
    width: int
    layers: int
    context: int
    batch: int
    steps: int
    dtype: str


SIZES = {
    "small": Size(width=96, layers=2, context=64, batch=16, steps=300, dtype="float32"),
    "large": Size(width=512, layers=8, context=256, batch=16, steps=600, dtype="bfloat16"),
}


class GPT(nn.Module):
    size: Size

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        width, dtype = self.size.width, self.size.dtype
        x = nn.Embed(256, width, dtype=dtype)(tokens)
        x += nn.Embed(self.size.context, width, dtype=dtype)(jnp.arange(tokens.shape[1])[None])
        for _ in range(self.size.layers):
            attention = nn.MultiHeadAttention(num_heads=width // 32, dtype=dtype)
            x += attention(nn.LayerNorm(dtype=dtype)(x), mask=nn.make_causal_mask(tokens))
            hidden = nn.Dense(4 * width, dtype=dtype)(nn.LayerNorm(dtype=dtype)(x))
            x += nn.Dense(width, dtype=dtype)(nn.gelu(hidden))
        return nn.Dense(256, dtype=dtype)(nn.LayerNorm(dtype=dtype)(x)).astype(jnp.float32)


def loss(params: Any, apply_fn: Any, windows: jax.Array) -> jax.Array:
    logits = apply_fn(params, windows[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, windows[:, 1:]).mean()


@jax.jit(donate_argnums=0)
def train_step(state: TrainState, windows: jax.Array) -> tuple[TrainState, jax.Array]:
    value, grads = jax.value_and_grad(loss)(state.params, state.apply_fn, windows)
    return state.apply_gradients(grads=grads), value


@dataclasses.dataclass
class Run:
    state: TrainState
    losses: list[float] = dataclasses.field(default_factory=list)
    step_times_ms: list[float] = dataclasses.field(default_factory=list)

    def take_turn(self, batches: Sequence[jax.Array]) -> None:
        started, losses = time.perf_counter(), []
        for windows in batches:
            self.state, value = train_step(self.state, windows)
            losses.append(value)
        jax.block_until_ready(self.state)
        self.step_times_ms.append((time.perf_counter() - started) * 1e3 / len(batches))
        self.losses.append(float(np.mean(jax.device_get(losses))))


def sample(text: np.ndarray, size: Size, rng: np.random.Generator) -> jax.Array:
    starts = rng.integers(len(text) - size.context, size=(size.batch, 1))
    return jnp.asarray(text[starts + np.arange(size.context + 1)], jnp.int32)


def manual() -> bytes:
    return "".join(dict.fromkeys(topics.values())).encode()


def choose_size(name: str | None) -> Size:
    return SIZES[name or ("large" if jax.default_backend() == "gpu" else "small")]


def parse(argv: Sequence[str] | None) -> tuple[np.ndarray, Size, bool]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=pathlib.Path, help="a file (default: Python's own manual)")
    parser.add_argument("--size", choices=SIZES, help="default: large on a GPU, else small")
    parser.add_argument("--steps", type=int, help="default: 300 if small, 600 if large")
    parser.add_argument("--muon", action="store_true", help="compare Muon's dtypes instead")
    args = parser.parse_args(argv)
    size = choose_size(args.size)
    if args.steps is not None:
        if args.steps < 2 * STEPS_PER_TURN:
            parser.error(f"--steps must be at least {2 * STEPS_PER_TURN}, but is {args.steps}")
        size = dataclasses.replace(size, steps=args.steps)
    try:
        text = args.text.read_bytes() if args.text else manual()
    except OSError as error:
        parser.error(f"--text: cannot read {args.text}: {error.strerror}")
    if len(text) < (needed := 20 * size.context):
        parser.error(f"--text: {args.text} has {len(text)} bytes, and at least {needed} are needed")
    return np.frombuffer(text, np.uint8), size, args.muon


def main(argv: Sequence[str] | None = None) -> None:
    text, size, muon = parse(argv)
    training, held_out = np.split(text, [len(text) * 9 // 10])
    rng, model = np.random.default_rng(0), GPT(size)
    tests = [sample(held_out, size, rng) for _ in range(4)]
    key = jax.random.key(0, impl="rbg")  # It compiles much faster than the default.
    params = jax.jit(model.init)(key, tests[0][:, :-1])
    schedule = make_schedule(size.steps)
    adamws = {library.__name__: make_optimizer(library, schedule) for library in (optax, jaxfused)}
    runs = {}
    for name, tx in (make_muons(schedule) if muon else adamws).items():
        own = jax.tree.map(jnp.copy, params)
        state = TrainState.create(apply_fn=model.apply, params=own, tx=tx)
        runs[name] = Run(state.replace(step=jnp.int32(0)))

    device = jax.devices()[0].device_kind
    print(f"{optax.tree.size(params):,} parameters, {len(text):,} bytes of text, on {device}.\n")
    print(
        jaxfused.explain(train_step, runs["bfloat16" if muon else "jaxfused"].state, tests[0]),
        end="\n\n",
        flush=True,
    )
    with tqdm(total=size.steps, desc="training", unit="step") as bar:
        for done in range(0, size.steps, STEPS_PER_TURN):
            steps = min(STEPS_PER_TURN, size.steps - done)
            batches = [sample(training, size, rng) for _ in range(steps)]
            for run in runs.values():
                run.take_turn(batches)
            bar.set_postfix(
                {name: f"{run.losses[-1]:.3f}" for name, run in runs.items()}, refresh=False
            )
            bar.update(steps)

    evaluate = jax.jit(lambda params, windows: loss(params, model.apply, windows))
    print(f"\n{'':10}{'first loss':>12}{'last loss':>12}{'held out':>12}{'ms a step':>12}")
    for name, run in runs.items():
        time_ms = statistics.median(run.step_times_ms[1:])  # The first turn compiles.
        test_loss = statistics.mean(float(evaluate(run.state.params, x)) for x in tests)
        figures = run.losses[0], run.losses[-1], test_loss, time_ms
        print(f"{name:10}" + "".join(f"{x:12.3f}" for x in figures))


if __name__ == "__main__":
    main()
