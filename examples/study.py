"""What `time_to_loss.py` and `compare_formats.py` share: options, the search and the JSON."""

import argparse
import concurrent.futures
import dataclasses
import hashlib
import importlib.util
import json
import math
import pathlib
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
import optax
import training
from training import Contestant, Run

import jaxfused

Report: TypeAlias = dict[str, Any]  # As in the JSON.
FEWEST_STEPS = 10


def make_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    add, path = parser.add_argument, pathlib.Path
    add("--text", type=path, help="a file (default: the sources of Python's standard library)")
    add("--size", choices=training.SIZES, help="default: large on a GPU, else small")
    add("--steps", type=int, help="default: 300 if small, 500 if large")
    add("--seeds", type=int, default=3, help="default: 3")
    add("--rates", type=float, nargs="+", help="the grid (default: nine, each twice the last)")
    add("--json", type=path, help="write the curves to this file, after each run")
    add("--plot", type=path, help="draw them into this file, with Matplotlib")
    add_one = parser.add_mutually_exclusive_group().add_argument
    add_one("--resume", action="store_true", help="keep the runs in --json, and add the others")
    add_one("--show", action="store_true", help="print and draw what is in --json, and train none")
    return parser


def _check(parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    if args.steps is not None and args.steps < FEWEST_STEPS:
        parser.error(f"--steps must be at least {FEWEST_STEPS}, but is {args.steps}")
    if args.seeds < 1:
        parser.error(f"--seeds must be at least 1, but is {args.seeds}")
    if not all(0 < rate < math.inf for rate in args.rates or ()):
        parser.error(f"--rates must be positive and finite, but are {args.rates}")
    if (args.resume or args.show) and not args.json:
        parser.error("--resume and --show need --json")
    for option, path in ("--json", args.json), ("--plot", args.plot):
        if path and (path.is_dir() or not path.parent.is_dir()):
            parser.error(f"{option} must name a file in a folder that exists, but is {path}")
    if args.plot and args.plot.suffix not in (".png", ".svg", ".pdf"):
        parser.error(f"--plot must end in .png, .svg or .pdf, but is {args.plot}")
    if args.plot and not importlib.util.find_spec("matplotlib"):
        parser.error("--plot needs Matplotlib. Save --json here, and draw it elsewhere with --show")


def _size(parser: argparse.ArgumentParser, args: argparse.Namespace) -> training.Size:
    has_gpu = jax.default_backend() == "gpu"
    if args.size == "large" and not has_gpu:
        parser.error("--size large needs a GPU, and JAX finds none")
    size = training.SIZES[args.size or ("large" if has_gpu else "small")]
    return dataclasses.replace(size, steps=args.steps or size.steps)


def _read_text(parser: argparse.ArgumentParser, path: pathlib.Path | None, needed: int) -> bytes:
    try:
        text = path.read_bytes() if path else training.standard_library()
    except OSError as error:
        parser.error(f"--text: cannot read {error.filename}: {error.strerror}")
    if len(text) < needed:
        parser.error(
            f"--text: {path or 'the standard library'} has {len(text):,} bytes, and {needed:,} are "
            f"needed to hold some out and pass over the rest at most {training.MOST_PASSES} times. "
            "Give a longer text, or fewer --steps"
        )
    return text


def _load(parser: argparse.ArgumentParser, path: pathlib.Path, baseline: str) -> Report:
    try:
        report = json.loads(path.read_bytes())
    except OSError as error:
        parser.error(f"--json: cannot read {path}: {error.strerror}")
    except ValueError as error:
        parser.error(f"--json: {path} is not JSON: {error}")
    if not isinstance(report, dict) or report.get("baseline") != baseline:
        parser.error(f"--json: {path} was not written by this command")
    return report


def final_loss(run: Run) -> float:
    """Infinite if the run has diverged."""
    return math.inf if math.isnan(loss := run["held_out"][-1]) else loss


def best_rate(rates: Sequence[float], loss: Callable[[float], float]) -> float:
    """Walks downhill from the middle of a rising grid, until no neighbour is better."""
    at = len(rates) // 2
    # A tie goes to the lower rate, which leads away from runs that all diverge.
    while (best := min(rates[max(at - 1, 0) : at + 2], key=loss)) != rates[at]:
        at = rates.index(best)
    return best


@dataclasses.dataclass
class _Runner:
    """Makes the runs that a report lacks, and saves it after each."""

    report: Report
    path: pathlib.Path | None
    trainers: Mapping[str, training.Trainer]

    def save(self) -> None:
        if self.path:  # In one move, so that an interruption leaves a whole file.
            partial = self.path.with_name(f"{self.path.name}.partial")
            partial.write_text(json.dumps(self.report) + "\n")
            partial.replace(self.path)

    def run(self, name: str, rate: float, seed: int) -> Run:
        result = self.report["contestants"].setdefault(name, {"runs": []})
        for run in result["runs"]:
            if (run["rate"], run["seed"]) == (rate, seed):
                return run
        trainer = self.trainers[name]
        result["bytes_a_parameter"] = trainer.stored_bytes / trainer.parameters
        result["runs"].append(run := trainer.run(rate, seed))
        self.save()
        print(
            f"{name}, rate {rate:g}, seed {seed}: held-out loss {run['held_out'][-1]:.4f} after "
            f"{run['training_s'][-1]:.1f} s, and {run['evaluation_s']:.1f} s of evaluation",
            flush=True,
        )
        return run

    def compete(self, name: str, rates: Sequence[float], seeds: int) -> float:
        """The search takes the first seed, whose best run then counts as one of the seeds."""
        rate = best_rate(rates, lambda rate: final_loss(self.run(name, rate, 0)))
        self.report["contestants"][name] |= {"rate": rate, "grid": list(rates)}
        self.save()
        for seed in range(1, seeds):
            self.run(name, rate, seed)
        return rate


def _compile(
    size: training.Size, contestants: Mapping[str, Contestant], text: training.Text
) -> dict[str, training.Trainer]:
    """All at once, and before any is timed."""
    print("Compiling...", flush=True)
    started, trainers = time.perf_counter(), dict[str, training.Trainer]()
    with concurrent.futures.ThreadPoolExecutor() as pool:
        for name, contestant in contestants.items():
            trainers[name] = training.Trainer(size, contestant, text, pool)
            if len(trainers) == 1:  # The others then get the algorithms that XLA has chosen for it.
                trainers[name].warm_up()
    for trainer in list(trainers.values())[1:]:
        trainer.warm_up()
    print(f"That took {time.perf_counter() - started:.0f} s.", flush=True)
    return trainers


def _train(
    parser: argparse.ArgumentParser,
    args: argparse.Namespace,
    contestants: Mapping[str, Contestant],
    share_rate: bool,
) -> Report:
    size, baseline = _size(parser, args), next(iter(contestants))
    content = _read_text(parser, args.text, size.fewest_bytes)
    text = training.Text(content, size)
    setting = {
        "baseline": baseline,
        "device": jax.devices()[0].device_kind,
        "versions": {x.__name__: x.__version__ for x in (jaxfused, jax, optax)},
        "size": dataclasses.asdict(size),
        "parameters": optax.tree.size(jax.eval_shape(size.model.init, jax.random.key(0))),
        "text": {
            "name": args.text.name if args.text else "Python's standard library",
            "bytes": len(content),
            "sha256": hashlib.sha256(content).hexdigest(),
            "held_out_bytes": text.held_out.size,
            "passes": text.passes,
        },
        "evaluated_steps": size.evaluated_steps,
    }
    report = _load(parser, args.json, baseline) if args.resume else setting | {"contestants": {}}
    for key, value in setting.items():
        if report[key] != value:
            parser.error(f"--resume: {args.json} has the {key} {report[key]}, but this is {value}")
    print(_describe(report), flush=True)
    runner = _Runner(report, args.json, _compile(size, contestants, text))
    rates = sorted(set(args.rates or (size.rate * 2**i for i in range(-4, 5))))
    for name in contestants:
        rate = runner.compete(name, rates, args.seeds)
        if share_rate:
            rates = [rate]
    return report


def _describe(report: Report) -> str:
    size, text = report["size"], report["text"]
    return (
        f"{report['parameters']:,} parameters on {report['device']}, {size['steps']} steps of "
        f"{size['batch']} x {size['context']} bytes.\n"
        f"{text['passes']:.2f} passes over {text['name']}, of {text['bytes']:,} bytes.\n"
    )


def conduct(
    parser: argparse.ArgumentParser,
    args: argparse.Namespace,
    contestants: Mapping[str, Contestant],
    *,
    share_rate: bool = False,
) -> Report:
    """The first contestant is the baseline. With `share_rate` the others take its best rate."""
    _check(parser, args)
    if not args.show:
        return _train(parser, args, contestants, share_rate)
    report = _load(parser, args.json, next(iter(contestants)))
    if not seeds_of(report):
        parser.error(f"--show: no search in {args.json} is finished. Go on with --resume")
    print(_describe(report), end="")
    return report


def seeds_of(report: Report) -> dict[str, list[Run]]:
    """The runs at the best rate, for each contestant whose search is finished."""
    return {
        name: [run for run in result["runs"] if run["rate"] == result["rate"]]
        for name, result in report["contestants"].items()
        if "rate" in result
    }


def mean_and_spread(runs: Sequence[Run]) -> tuple[float, float]:
    """Of the final losses. The spread is their range as a share of their mean."""
    losses = [run["held_out"][-1] for run in runs]
    return float(np.mean(losses)), float(np.ptp(losses) / np.mean(losses))


def print_edges(report: Report) -> None:
    for name, result in report["contestants"].items():
        grid = result.get("grid", ())
        if len(grid) > 1 and result["rate"] in (grid[0], grid[-1]):
            print(f"{name}: the best rate, {result['rate']:g}, is at the edge of --rates.")
