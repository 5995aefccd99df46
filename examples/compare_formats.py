"""Trains a GPT in each storage format, and compares the held-out loss with float32's.

The setting is that of `time_to_loss.py`. Every format takes the rate that is best for float32.
"""

import pathlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import study
from training import ADAMW, OPTAX_ADAMW, Contestant, clipped

import jaxfused
from jaxfused import adamw, compact, master_weights, stochastic_rounding

BASELINE = "float32"


def _wrapped(dtype: str, wrap: Callable[[Any], Any]) -> Contestant:
    return clipped(jaxfused, lambda rate: wrap(adamw(rate, **ADAMW)))._replace(dtype=dtype)


FORMATS = {
    BASELINE: OPTAX_ADAMW,
    "plain bfloat16": OPTAX_ADAMW._replace(dtype="bfloat16"),
    "32 bits": _wrapped("bfloat16", master_weights),
    "24 bits": _wrapped("bfloat16", lambda tx: master_weights(tx, bits=24)),
    "rounded": _wrapped("bfloat16", stochastic_rounding),
    "bfloat16 moments": _wrapped("float32", lambda tx: compact(tx, moments="bfloat16")),
    "int8 moments": _wrapped("float32", compact),
    "24 bits, int8 moments": _wrapped("bfloat16", lambda tx: master_weights(compact(tx), bits=24)),
    "rounded, int8 moments": _wrapped("bfloat16", lambda tx: stochastic_rounding(compact(tx))),
}


def print_table(report: study.Report) -> None:
    seeds = study.seeds_of(report)
    reference, _ = study.mean_and_spread(seeds[BASELINE])
    print(f"\n{'':24}{'bytes':>8}{'held out':>10}{'spread':>8}{'vs float32':>12}{'seeds':>7}")
    for name, runs in seeds.items():
        loss, spread = study.mean_and_spread(runs)
        print(
            f"{name:24}{report['contestants'][name]['bytes_a_parameter']:8.2f}{loss:10.4f}"
            f"{spread:8.2%}{loss / reference - 1:+12.2%}{len(runs):7}"
        )
    study.print_edges(report)


def plot(report: study.Report, path: pathlib.Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((10, 3.8), layout="constrained")
    losses, gaps = figure.subplots(1, 2)
    curves = {name: [x["held_out"] for x in runs] for name, runs in study.seeds_of(report).items()}
    x, reference = report["evaluated_steps"], curves[BASELINE]
    for name, curve in curves.items():
        mean = np.mean(curve, 0)
        style = {BASELINE: "k-", "plain bfloat16": "k--"}.get(name, "-")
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
    parser = study.make_parser(__doc__)
    parser.add_argument("--format", action="append", choices=FORMATS, help="default: all")
    args = parser.parse_args(argv)
    names = BASELINE, *(args.format or FORMATS)
    report = study.conduct(parser, args, {name: FORMATS[name] for name in names}, share_rate=True)
    print_table(report)
    if args.plot:
        plot(report, args.plot)


if __name__ == "__main__":
    main()
