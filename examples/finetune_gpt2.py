"""Fine-tunes GPT-2 on a text file, with float32 AdamW and with the least memory, and compares them.

If it is interrupted, the same command resumes from the last checkpoint.
"""

import argparse
import dataclasses
import functools
import hashlib
import json
import math
import pathlib
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from gpt2 import GPT2, Params
from tqdm import tqdm

import jaxfused

MODEL = "openai-community/gpt2"
CHECK_TEXT = (
    "An optimizer turns the gradient of a loss into a change of the weights. Adam keeps two moving"
    " averages for each weight, so its state takes twice as much memory as the model itself."
)
CHECK_LOSS = 4.48006  # Of `MODEL` on that text, from `transformers.GPT2LMHeadModel` in float32.
HELD_OUT_WINDOWS = 32  # At most.
MOST_PASSES = 4  # Beyond a few, the model learns the text by heart.
# On a GPU the order of atomic sums and the autotuner's choices would differ from run to run.
REPEATABLE = {"xla_gpu_deterministic_ops": True, "xla_gpu_enable_triton_gemm": False}


@dataclasses.dataclass(frozen=True)
class Recipe:
    matrices: str  # Their dtype. Gains and biases are few, and stay float32.
    wrap: Callable[[Any], Any]
    in_backward: bool


RECIPES = {
    "float32": Recipe("float32", lambda adamw: adamw, in_backward=False),
    "least-memory": Recipe(
        "bfloat16",
        lambda adamw: jaxfused.stochastic_rounding(jaxfused.compact(adamw)),
        in_backward=True,
    ),
}


def are_matrices(params: Params) -> Params:
    """The stacks have an axis more than the layers in them."""
    return jax.tree.map_with_path(lambda path, x: x.ndim - (path[0].key == "h") == 2, params)


def make_optimizer(recipe: Recipe, rate: float, steps: int) -> optax.GradientTransformation:
    schedule = optax.warmup_cosine_decay_schedule(rate / 10, rate, steps // 10, steps, rate / 10)
    adamw = jaxfused.adamw(schedule, weight_decay=0.01, mask=are_matrices)
    return optax.chain(jaxfused.clip_by_global_norm(1.0), recipe.wrap(adamw))


def make_step(recipe: Recipe, tx: optax.GradientTransformation, loss: Callable[..., Any]) -> Any:
    @jax.jit(donate_argnums=(0, 1), compiler_options=REPEATABLE)
    @jaxfused.fuse_fn(in_backward=recipe.in_backward)
    def train_step(params: Params, state: Any, windows: jax.Array) -> Any:
        value, grads = jax.value_and_grad(loss)(params, windows)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    return train_step


def stored(recipe: Recipe, weights: Params) -> Params:
    """Cast on the host, so that the device never holds more than the recipe's bytes."""
    return jax.tree.map(
        lambda x, is_matrix: jnp.array(x.astype(recipe.matrices if is_matrix else "float32")),
        weights,
        are_matrices(weights),
    )


def cut(tokens: np.ndarray, starts: np.ndarray, context: int) -> np.ndarray:
    return tokens[starts[:, None] + np.arange(context + 1)]


def batch_of(step: int, tokens: np.ndarray, args: argparse.Namespace) -> np.ndarray:
    """It depends on the step alone, so a checkpoint needs no position in the data."""
    starts = np.random.default_rng(step).integers(len(tokens) - args.context, size=args.batch)
    return cut(tokens, starts, args.context)


def fine_tune(name: str, model: GPT2, tokens: np.ndarray, args: argparse.Namespace) -> list[float]:
    """The held-out loss before and after, and the MB of the state and of a step's temporaries."""
    recipe, (training, held_out) = RECIPES[name], np.split(tokens, [len(tokens) * 9 // 10])
    dtype = "float32" if jax.default_backend() == "cpu" else "bfloat16"
    loss = functools.partial(model.loss, dtype=dtype)
    count = min(HELD_OUT_WINDOWS, (len(held_out) - 1) // args.context)
    starts = np.linspace(0, len(held_out) - args.context - 1, count, dtype=int)
    tests, loss_of = cut(held_out, starts, args.context), jax.jit(loss)

    def evaluate(params: Params) -> float:
        windows = tqdm(tests, f"{name}, held out", unit="text", leave=False)
        return float(np.mean([float(loss_of(params, x[None])) for x in windows]))

    tx, params = make_optimizer(recipe, args.rate, args.steps), stored(recipe, model.read())
    before, state = evaluate(params), tx.init(params)
    print(f"{name}: compiling", file=sys.stderr)
    lowered = make_step(recipe, tx, loss).lower(params, state, batch_of(0, training, args))
    train_step = lowered.compile()

    options = ocp.CheckpointManagerOptions(
        max_to_keep=1, cleanup_tmp_directories=True, enable_async_checkpointing=False
    )
    with ocp.CheckpointManager(args.out / name / "checkpoints", options=options) as manager:
        if done := manager.latest_step() or 0:
            print(f"{name}: resuming after step {done}", file=sys.stderr)
            like = jax.tree.map(ocp.utils.to_shape_dtype_struct, (params, state))
            del params, state
            params, state = manager.restore(done, args=ocp.args.StandardRestore(like))
        bar = tqdm(range(done + 1, args.steps + 1), name, args.steps, initial=done, unit="step")
        for step in bar:
            params, state, value = train_step(params, state, batch_of(step, training, args))
            if not math.isfinite(value):
                sys.exit(f"The loss is {value} at step {step}. Try a lower --rate and a new --out.")
            bar.set_postfix(loss=f"{value:.3f}", refresh=False)
            if step % args.save_every == 0 or step == args.steps:
                manager.save(step, args=ocp.args.StandardSave((params, state)))

    model.write(params, args.out / name / "model")
    state_bytes = sum(x.nbytes for x in jax.tree.leaves((params, state)))
    temporary_bytes = train_step.memory_analysis().temp_size_in_bytes
    return [before, evaluate(params), state_bytes / 1e6, temporary_bytes / 1e6]


def check(model: GPT2) -> None:
    """Stops unless the scanned model has the loss that `transformers` gives."""
    with jax.default_matmul_precision("highest"):
        found = float(jax.jit(model.loss)(model.read(), model.encode(CHECK_TEXT)[None]))
    print(f"The loss on a known text is {found:.4f}, and {CHECK_LOSS:.4f} with transformers.")
    if not abs(found - CHECK_LOSS) < 1e-3:
        sys.exit(f"These differ, so {model.folder} was not read as {MODEL}.")


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=pathlib.Path, help="a UTF-8 file; its last tenth is held out")
    parser.add_argument("--recipe", action="append", choices=RECIPES, help="default: both")
    for option, kind, default, meaning in [
        ("--model", str, MODEL, "a GPT-2 on Hugging Face, or a folder"),
        ("--out", pathlib.Path, "finetuned", "the folder for checkpoints and trained models"),
        ("--steps", int, 200, "of each recipe"),
        ("--batch", int, 8, "texts in a step"),
        ("--context", int, 256, "tokens in a text"),
        ("--rate", float, 1e-4, "the peak learning rate"),
        ("--save-every", int, 50, "steps between checkpoints"),
    ]:
        parser.add_argument(option, type=kind, default=default, help=f"{meaning} ({default})")
    return parser


def claim(out: pathlib.Path, settings: dict[str, Any]) -> None:
    """Refuses a folder with the work of another run, which would be continued or overwritten."""
    record = out / "settings.json"
    if not any(out.glob("*/checkpoints/*[0-9]")) and not any(out.glob("*/model")):
        out.mkdir(parents=True, exist_ok=True)
        record.write_text(json.dumps(settings, indent=1) + "\n")
    for name, was in json.loads(record.read_text()).items():
        if (now := settings.get(name)) != was:
            raise ValueError(
                f"it holds a run with {name} {was}, not {now}."
                " Resume that as it was, or give another folder"
            )


def prepare(argv: Sequence[str] | None) -> tuple[GPT2, np.ndarray, argparse.Namespace]:
    """Refuses bad input before any training, and a bad file before the download."""
    parser = make_parser()
    args = parser.parse_args(argv)
    for name in "steps", "batch", "context", "rate", "save_every":
        if not 0 < (value := getattr(args, name)) < math.inf:
            parser.error(f"--{name.replace('_', '-')} must be a positive number, but is {value}")
    try:
        text = args.text.read_text("utf-8")
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"cannot read {args.text} as UTF-8 text: {error}")
    if not text.strip():
        parser.error(f"{args.text} is empty")
    try:
        model = GPT2.open(args.model)
    except Exception as error:  # The readers of these files raise no narrower kind.
        parser.error(f"--model: cannot load {args.model}: {error}")
    if args.context > model.positions:
        parser.error(f"--context is {args.context}, but the model has {model.positions} positions")
    tokens = model.encode(text)
    if len(tokens) < (needed := 10 * (args.context + 1)):
        parser.error(
            f"{args.text} has {len(tokens)} tokens, and --context {args.context} needs {needed}."
            " Give a longer text or a shorter context"
        )

    settings = {f"--{x}": getattr(args, x) for x in ("steps", "batch", "context", "rate")}
    settings["the text's hash"] = hashlib.sha256(tokens.tobytes()).hexdigest()[:16]
    settings["the model's hash"] = model.digest()[:16]
    args.out = args.out.resolve()
    try:
        claim(args.out, settings)
    except (OSError, ValueError) as error:
        parser.error(f"--out: cannot use {args.out}: {error}")
    return model, tokens, args


def main(argv: Sequence[str] | None = None) -> None:
    model, tokens, args = prepare(argv)
    passes = args.steps * args.batch * args.context / (0.9 * len(tokens))
    device = jax.devices()[0].device_kind
    print(f"{passes:.2f} passes over {len(tokens):,} tokens, on {device}.", flush=True)
    if passes > MOST_PASSES:
        print("So many may raise the held-out loss. Take fewer --steps, or a longer text.")
    if args.model == MODEL:
        check(model)
    try:
        names = dict.fromkeys(args.recipe or RECIPES)
        results = {name: fine_tune(name, model, tokens, args) for name in names}
    except KeyboardInterrupt:
        sys.exit("Interrupted. The same command resumes from the last checkpoint.")
    print(f"\nThe trained models are in {args.out / '<recipe>' / 'model'}.\n")
    print(f"{'':14}{'held-out loss':>16}{'weights and':>14}{'temporary':>12}")
    print(f"{'':14}{'before':>8}{'after':>8}{'state, MB':>14}{'MB':>12}")
    for name, (before, after, state_mb, temporary_mb) in results.items():
        print(f"{name:14}{before:8.4f}{after:8.4f}{state_mb:14.1f}{temporary_mb:12.1f}")


if __name__ == "__main__":
    main()
