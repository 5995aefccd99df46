"""Trains the demo's GPT in each storage format, and compares the held-out loss with float32's."""

import argparse
import concurrent.futures
import dataclasses
import json
import pathlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import train_gpt
from flax.training.train_state import TrainState
from tqdm import tqdm

from jaxfused import adamw, clip_by_global_norm, compact, master_weights, stochastic_rounding

# The dtype of the parameters, and what goes around AdamW. None stands for optax's own optimizer.
FORMATS: dict[str, tuple[str, Callable[[Any], Any] | None]] = {
    "float32": ("float32", None),
    "plain bfloat16": ("bfloat16", None),
    "32 bits": ("bfloat16", master_weights),
    "24 bits": ("bfloat16", lambda tx: master_weights(tx, bits=24)),
    "rounded": ("bfloat16", stochastic_rounding),
    "bfloat16 moments": ("float32", lambda tx: compact(tx, moments="bfloat16")),
    "int8 moments": ("float32", compact),
    "24 bits, int8 moments": ("bfloat16", lambda tx: master_weights(compact(tx), bits=24)),
    "rounded, int8 moments": ("bfloat16", lambda tx: stochastic_rounding(compact(tx))),
}
POINTS = 10  # On each curve.


def make_optimizer(name: str, steps: int) -> optax.GradientTransformation:
    schedule, (_, wrap) = train_gpt.make_schedule(steps), FORMATS[name]
    if wrap is None:
        return train_gpt.make_optimizer(optax, schedule)
    return optax.chain(clip_by_global_norm(1.0), wrap(adamw(schedule, **train_gpt.ADAMW)))


def train(names: Sequence[str], size: train_gpt.Size, seeds: int) -> dict[str, Any]:
    """For each format its bytes a parameter, and for each seed its held-out losses."""
    text = np.frombuffer(train_gpt.manual(), np.uint8)
    training, held_out = np.split(text, [len(text) * 9 // 10])
    model, rng = train_gpt.GPT(size), np.random.default_rng(0)
    tests = [train_gpt.sample(held_out, size, rng) for _ in range(8)]
    initialize = jax.jit(lambda seed: model.init(jax.random.key(seed, impl="rbg"), tests[0][:, 1:]))
    evaluate = jax.jit(lambda params, windows: train_gpt.loss(params, model.apply, windows))
    optimizers = {name: make_optimizer(name, size.steps) for name in names}

    @jax.jit(static_argnums=0)
    def start(name: str, params: Any) -> TrainState:
        params = optax.tree.cast(params, FORMATS[name][0])
        state = TrainState.create(apply_fn=model.apply, params=params, tx=optimizers[name])
        return state.replace(step=jnp.int32(0))

    lowered = (train_gpt.train_step.lower(start(x, initialize(0)), tests[0]) for x in names)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        steps = dict(zip(names, pool.map(jax.stages.Lowered.compile, lowered), strict=True))
    results = {name: {"held_out": []} for name in names}
    for seed in tqdm(range(seeds), desc="training", unit="seed"):
        rng = np.random.default_rng([1, seed])
        batches = [train_gpt.sample(training, size, rng) for _ in range(size.steps)]
        for name in names:
            state, curve = start(name, initialize(seed)), []
            for done, windows in enumerate(batches, 1):
                state, _ = steps[name](state, windows)
                if done % (size.steps // POINTS) == 0:
                    curve.append(float(np.mean([evaluate(state.params, x) for x in tests])))
            stored = sum(x.nbytes for x in jax.tree.leaves((state.params, state.opt_state)))
            results[name]["bytes_a_parameter"] = stored / optax.tree.size(state.params)
            results[name]["held_out"].append(curve)
    return results


def plot(results: dict[str, Any], steps: int, path: pathlib.Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((10, 3.8), layout="constrained")
    losses, gaps = figure.subplots(1, 2)
    x, reference = np.arange(1, POINTS + 1) * steps // POINTS, results["float32"]["held_out"]
    for name, result in results.items():
        mean = np.mean(result["held_out"], 0)
        style = {"float32": "k-", "plain bfloat16": "k--"}.get(name, "-")
        losses.plot(x, mean, style, label=name)
        gaps.plot(x, 100 * (mean / np.mean(reference, 0) - 1), style)
    extremes = (100 * (f(reference, 0) / np.mean(reference, 0) - 1) for f in (np.min, np.max))
    gaps.fill_between(x, *extremes, color="0.9", label="float32's range over seeds")
    losses.set(xlabel="step", ylabel="held-out loss, mean over seeds")
    gaps.set(xlabel="step", ylabel="above float32, %")
    losses.legend(fontsize="small")
    gaps.legend(fontsize="small")
    figure.savefig(path)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--format", action="append", choices=FORMATS, help="default: all")
    parser.add_argument("--size", choices=train_gpt.SIZES, help="default: large on a GPU")
    parser.add_argument("--steps", type=int, help=f"a multiple of {POINTS} (default: the demo's)")
    parser.add_argument("--seeds", type=int, default=3, help="default: 3")
    parser.add_argument("--json", type=pathlib.Path, help="write the curves to this file")
    parser.add_argument("--plot", type=pathlib.Path, help="draw them, with Matplotlib")
    args = parser.parse_args(argv)
    size = train_gpt.choose_size(args.size)
    size = size if args.steps is None else dataclasses.replace(size, steps=args.steps)
    if size.steps < POINTS or size.steps % POINTS or args.seeds < 1:
        parser.error(f"--steps must be a positive multiple of {POINTS}, and --seeds at least 1")
    results = train(list(dict.fromkeys(["float32", *(args.format or FORMATS)])), size, args.seeds)
    print(f"{'':24}{'bytes':>8}{'held out':>10}{'range':>8}{'vs float32':>12}")
    reference = np.mean([curve[-1] for curve in results["float32"]["held_out"]])
    for name, result in results.items():
        last = [curve[-1] for curve in result["held_out"]]
        print(
            f"{name:24}{result['bytes_a_parameter']:8.2f}{np.mean(last):10.4f}{np.ptp(last):8.4f}"
            f"{np.mean(last) / reference - 1:+12.2%}"
        )
    if args.json:
        report = {"device": jax.devices()[0].device_kind, "steps": size.steps, "formats": results}
        args.json.write_text(json.dumps(report) + "\n")
    if args.plot:
        plot(results, size.steps, args.plot)


if __name__ == "__main__":
    main()
