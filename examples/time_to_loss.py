"""Trains a GPT with optax's optimizers and with ours, and gives the seconds to a held-out loss.

Each optimizer gets the same search for its learning rate, and then several seeds.
"""

import math
import pathlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import optax
import study
from rotary_gpt import Params, are_matrices
from training import ADAMW, OPTAX_ADAMW, WEIGHT_DECAY, Run, clipped

import jaxfused

BASELINE = "optax adamw"
# The default target is this far above the baseline's final loss. At that loss itself the curves
# are flat, and half of the baseline's own runs would miss it.
MARGIN = 0.02


def _stacks(params: Params) -> Params:
    numbers = optax.contrib.MuonDimensionNumbers(reduction_axis=1, output_axis=2)
    return jax.tree.map(lambda is_matrix: numbers if is_matrix else None, are_matrices(params))


MUON: dict[str, Any] = {
    "weight_decay": WEIGHT_DECAY,
    "adam_b2": ADAMW["b2"],
    "muon_weight_dimension_numbers": _stacks,
    "consistent_rms": 0.2,  # Steps of AdamW's size, so that one grid of rates suits both.
}
SOAP: dict[str, Any] = {
    "weight_decay": WEIGHT_DECAY,
    "weight_decay_mask": are_matrices,
    "weight_dimension_numbers": _stacks,
}
# Not `optax.flatten`: it pays for many small leaves, and these are few and large.
OPTIMIZERS = {
    BASELINE: OPTAX_ADAMW,
    "optax muon": clipped(optax, optax.contrib.muon, **MUON),
    "adamw": clipped(jaxfused, jaxfused.adamw, **ADAMW),
    "muon": clipped(jaxfused, jaxfused.muon, **MUON),
    "normuon": clipped(jaxfused, jaxfused.normuon, **MUON),
    "soap": clipped(jaxfused, jaxfused.soap, **SOAP),
}


def seconds_to(target: float, run: Run) -> float | None:
    """When the held-out loss first falls to `target`, on straight lines between evaluations."""
    seconds, losses = run["training_s"], run["held_out"]
    at = next((i for i, loss in enumerate(losses) if loss <= target), None)
    if at is None:
        return None
    if at == 0:
        return seconds[0]
    share = (losses[at - 1] - target) / (losses[at - 1] - losses[at])
    return seconds[at - 1] + share * (seconds[at] - seconds[at - 1])


def _time_to(target: float, runs: Sequence[Run]) -> str:
    times = [x for run in runs if (x := seconds_to(target, run)) is not None]
    if len(times) < len(runs):
        return f"not reached in {len(runs) - len(times)} of {len(runs)}"
    return f"{np.mean(times):.2f} ({min(times):.2f} to {max(times):.2f})"


def print_table(report: study.Report, target: float) -> None:
    print(
        f"\n{'':12}{'rate':>8}{'seeds':>6}{'held out':>10}{'spread':>8}{'ms a step':>11}"
        f"  seconds to {target:.4f}"
    )
    for name, runs in study.seeds_of(report).items():
        result, (loss, spread) = report["contestants"][name], study.mean_and_spread(runs)
        step_ms = 1e3 * np.mean([x["training_s"][-1] for x in runs]) / report["size"]["steps"]
        print(
            f"{name:12}{result['rate']:8g}{len(runs):6}{loss:10.4f}{spread:8.2%}{step_ms:11.2f}"
            f"  {_time_to(target, runs)}"
        )
    study.print_edges(report)


def plot(report: study.Report, target: float, path: pathlib.Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((10, 3.8), layout="constrained")
    by_time, by_step = figure.subplots(1, 2, sharey=True)
    seeds = study.seeds_of(report)
    for name, runs in seeds.items():
        losses = np.array([run["held_out"] for run in runs])
        seconds = np.mean([run["training_s"] for run in runs], 0)
        color = f"C{list(OPTIMIZERS).index(name)}"
        # On top, since by step ours lie on the same curves.
        style = {"linestyle": "--", "zorder": 3} if "optax" in name else {}
        for axes, x in (by_time, seconds), (by_step, report["evaluated_steps"]):
            axes.plot(x, losses.mean(0), color=color, label=name, **style)
            axes.fill_between(x, losses.min(0), losses.max(0), color=color, alpha=0.2, linewidth=0)
    for axes in by_time, by_step:
        axes.axhline(target, color="0.5", linestyle=":", label="target")
    by_time.set(xlabel=f"seconds of training on {report['device']}")
    by_time.set(ylabel="held-out loss, mean and range over seeds")
    by_step.set(xlabel="step")
    by_step.legend(fontsize="small")
    figure.savefig(path)


def main(argv: Sequence[str] | None = None) -> None:
    parser = study.make_parser(__doc__)
    parser.add_argument(
        "--optimizer", action="append", choices=OPTIMIZERS, help=f"beside {BASELINE} (default: all)"
    )
    parser.add_argument(
        "--target", type=float, help=f"a held-out loss (default: {MARGIN:.0%}% above {BASELINE}'s)"
    )
    args = parser.parse_args(argv)
    if args.target is not None and not 0 < args.target < math.inf:
        parser.error(f"--target must be positive and finite, but is {args.target}")
    names = BASELINE, *(args.optimizer or OPTIMIZERS)
    report = study.conduct(parser, args, {name: OPTIMIZERS[name] for name in names})
    baseline, _ = study.mean_and_spread(study.seeds_of(report)[BASELINE])
    target = args.target or (1 + MARGIN) * baseline
    print_table(report, target)
    if args.plot:
        plot(report, target, args.plot)


if __name__ == "__main__":
    main()
