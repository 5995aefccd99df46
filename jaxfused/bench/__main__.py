"""Times jaxfused, optax and torch side by side, after checking that they agree."""

import argparse
import functools
import importlib.util
import json
import os
import pathlib
import tempfile
import time
from collections.abc import Sequence
from typing import Any

import jax

from jaxfused.bench import measuring, timing, workers, workloads
from jaxfused.bench.cases import CASES

_CARD = "the card"  # The task that comes before the cases.
_MOST_JOBS = 16  # By default. Each process takes about 0.5 GB of the card for CUDA itself.
_HEADER = (
    f"{'case':48}  ms/step  spread  vs optax  vs its best  floor ms   GB/s  compile s   temp MB"
)


def _lines(name: str, result: dict[str, Any]) -> list[str]:
    def cell(value: float | None, spec: str, width: int, unit: float = 1) -> str:
        return ("-" if value is None else format(value / unit, spec)).rjust(width)

    results, floor_ms = result["contestants"], result.get("floor_ms")
    plain_ms = results["optax"]["median_ms"]
    best_ms = min(results[who]["median_ms"] for who in workloads.OPTAX_SETUPS if who in results)
    moves = [
        f"{'':30}{who} moves parameters, moments and gradients by: "
        + (", ".join(f"{count} x {kind}" for kind, count in kinds.items()) or "nothing")
        for who, kinds in result.get("moves", {}).items()
    ]
    memory = [
        f"{'':30}{who} stores {found['stored']:.3f} bytes a parameter"
        + (f", and peaks at {found['peak']:.3f} beside the gradients" if "peak" in found else "")
        for who, found in result.get("bytes_a_parameter", {}).items()
    ]
    return [
        f"{name:30}{who:18}{r['median_ms']:9.3f}{(r['max_ms'] - r['min_ms']) / r['median_ms']:8.1%}"
        f"{plain_ms / r['median_ms']:9.2f}x{best_ms / r['median_ms']:12.2f}x"
        f"{cell(floor_ms, '.3f', 10)}"
        f"{cell(result.get('floor_bytes'), '.0f', 7, r['median_ms'] * 1e6)}"
        f"{cell(r['compile_s'], '.1f', 11)}{cell(r['temporary_bytes'], '.2f', 10, 1e6)}"
        for who, r in results.items()
    ] + [*moves, *memory]


def _positive(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, but is {text!r}")
    return int(text)


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m jaxfused.bench", description=__doc__)
    parser.add_argument(
        "cases",
        nargs="*",
        metavar="case",
        help=f"{', '.join(sorted(CASES))} (default: all on a GPU, else mlp)",
    )
    parser.add_argument("--json", type=pathlib.Path, help="write the results to this file")
    parser.add_argument(
        "--steps",
        type=_positive,
        default=100,
        help="steps in a call (100); slow cases take fewer",
    )
    parser.add_argument("--rounds", type=_positive, default=3, help="timed rounds (3)")
    parser.add_argument(
        "--round-ms",
        type=_positive,
        default=100,
        help="how long a round repeats a short call (100); some cases take a multiple",
    )
    parser.add_argument(
        "--jobs",
        type=_positive,
        default=min(os.cpu_count() or 1, _MOST_JOBS),
        help="cases compiled at once, each in its own process; 1 also gives compile times, "
        "and lets XLA choose its algorithms undisturbed",
    )
    args = parser.parse_args(argv)
    if unknown := [name for name in args.cases if name not in CASES]:
        parser.error(f"no case is called {unknown[0]!r}; there are {', '.join(sorted(CASES))}")
    if args.json and not args.json.parent.is_dir():
        parser.error(f"--json: there is no folder {args.json.parent}")
    args.cases = list(
        dict.fromkeys(args.cases or (CASES if jax.default_backend() == "gpu" else ["mlp"]))
    )
    for name in args.cases:
        if (package := CASES[name].needs) and not importlib.util.find_spec(package):
            parser.error(f"{name} needs {package}: install it, or name other cases")
    return args


def main(argv: Sequence[str] | None = None) -> None:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Processes share the card.
    args = _parse(argv)
    rounds = timing.Rounds(args.rounds, args.round_ms / 1e3)
    settings = measuring.Settings(args.steps, rounds, args.jobs)
    report: dict[str, Any] = {}
    started = time.perf_counter()

    def record(name: str, result: Any) -> None:
        if name == _CARD:
            if isinstance(result, workers.Failure):
                raise SystemExit(f"The card could not be measured: {result.reason}")
            options = {x: getattr(args, x) for x in ("steps", "rounds", "round_ms", "jobs")}
            report.update(result, **options, cases={}, failed={})
            versions = (f"{k} {v}" for k, v in result["versions"].items() if v)
            lines = [
                ", ".join([result["device"], *versions]),
                f"A plain elementwise pass moves {result['bandwidth_bytes_per_s'] / 1e9:.0f} GB/s.",
                _HEADER,
            ]
        elif isinstance(result, workers.Failure):
            report["failed"][name] = result.reason
            lines = [f"{name:30}failed: {result.reason}"]
        else:
            if "floor_bytes" in result:
                result["floor_ms"] = result["floor_bytes"] / report["bandwidth_bytes_per_s"] * 1e3
            report["cases"][name] = result
            lines = _lines(name, result)
        print(*lines, sep="\n", flush=True)
        report["elapsed_s"] = time.perf_counter() - started
        if args.json:
            args.json.write_text(json.dumps(report, indent=1) + "\n")

    print("Compiling...", flush=True)
    workers.CONTEXT.set_forkserver_preload([measuring.__name__])
    with tempfile.TemporaryDirectory() as cache:
        tasks = {_CARD: functools.partial(measuring.prepare_card, settings)}
        for name in args.cases:
            tasks[name] = functools.partial(measuring.prepare_case, name, settings, cache)
        workers.take_turns(tasks, args.jobs, record)
    print(f"That took {report['elapsed_s']:.0f} s.")
    if report["failed"]:
        raise SystemExit(f"These cases failed: {', '.join(report['failed'])}.")


if __name__ == "__main__":
    main()
