"""Times jaxfused, optax and torch side by side, after checking that they agree."""

import argparse
import concurrent.futures
import gc
import importlib.util
import json
import os
import pathlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

import jaxfused
from jaxfused.bench import timing, torch_peer
from jaxfused.bench.cases import CASES


@jax.jit
def _squares(x: jax.Array, reference: jax.Array) -> jax.Array:
    x, reference = x.astype(jnp.float32).reshape(reference.shape), reference.astype(jnp.float32)
    return jnp.stack([jnp.sum((x - reference) ** 2), jnp.sum(reference**2)])


def _distance(leaves: Sequence[jax.Array], reference: Sequence[jax.Array]) -> float:
    apart, size = sum(map(_squares, leaves, reference), jnp.zeros(2))
    return float(jnp.sqrt(apart / size))


def _run_case(
    name: str, programs: dict[str, timing.Program], steps: int, rounds: int
) -> dict[str, Any]:
    case = CASES[name]
    contestants = case.enter(programs, steps)
    for contestant in contestants.values():
        contestant.advance(1)
    reference = contestants["optax"].outcome()
    distances = {who: _distance(c.outcome(), reference) for who, c in contestants.items()}
    del reference
    for who, distance in distances.items():
        if not distance <= case.tolerance and who not in getattr(case, "unchecked", ()):
            raise SystemExit(
                f"{name}: {who} is {distance:.2g} from optax; {case.tolerance} is allowed."
            )
    results = timing.race(contestants, steps, rounds)
    del contestants, contestant  # A case may measure memory for its facts.
    for who, result in results.items():
        result["distance_from_optax"] = distances[who]
    return {**case.facts(programs), "contestants": results}


def _lines(name: str, result: dict[str, Any]) -> list[str]:
    def cell(value: float | None, spec: str, width: int, unit: float = 1) -> str:
        return ("-" if value is None else format(value / unit, spec)).rjust(width)

    baseline_ms, floor_ms = result["contestants"]["optax"]["median_ms"], result.get("floor_ms")
    moves = [
        f"{'':30}{who} moves parameters, moments and gradients by: "
        + (", ".join(f"{count} x {kind}" for kind, count in kinds.items()) or "nothing")
        for who, kinds in result.get("moves", {}).items()
    ]
    memory = [
        f"{'':30}{who} stores {found['stored']:.3f} bytes a parameter"
        + (f", and peaks at {found['peak']:.3f} beside the gradients" if found["peak"] else "")
        for who, found in result.get("bytes_a_parameter", {}).items()
    ]
    return [
        f"{name:30}{who:10}{r['median_ms']:9.3f}{(r['max_ms'] - r['min_ms']) / r['median_ms']:8.1%}"
        f"{baseline_ms / r['median_ms']:9.2f}x{cell(floor_ms, '.3f', 10)}"
        f"{cell(result.get('floor_bytes'), '.0f', 7, r['median_ms'] * 1e6)}"
        f"{cell(r['compile_s'], '.1f', 11)}{cell(r['temporary_bytes'], '.2f', 10, 1e6)}"
        for who, r in result["contestants"].items()
    ] + [*moves, *memory]


def _steps(asked: int, case: Any) -> int:
    """Of a round, in whole periods of an optimizer that has some."""
    period = getattr(case, "period", 1)
    return -(-asked // (case.slowness * period)) * period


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
        help=f"{', '.join(CASES)} (default: all on a GPU, else mlp)",
    )
    parser.add_argument("--json", type=pathlib.Path, help="write the results to this file")
    parser.add_argument(
        "--steps",
        type=_positive,
        default=100,
        help="steps in a round (100); slow cases take a twentieth",
    )
    parser.add_argument("--rounds", type=_positive, default=5, help="timed rounds (5)")
    parser.add_argument(
        "--jobs",
        type=_positive,
        default=os.cpu_count(),
        help="programs compiled at once; 1 gives exact compile times",
    )
    args = parser.parse_args(argv)
    if unknown := [name for name in args.cases if name not in CASES]:
        parser.error(f"no case is called {unknown[0]!r}; there are {', '.join(CASES)}")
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
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # torch needs memory too.
    args = _parse(argv)
    bandwidth = timing.bandwidth_bytes_per_s(args.steps, args.rounds)
    versions = {module.__name__: module.__version__ for module in (jaxfused, jax, optax)}
    report: dict[str, Any] = {
        "device": jax.devices()[0].device_kind,
        "versions": versions | {"torch": torch_peer.version()},
        "bandwidth_bytes_per_s": bandwidth,
        **{key: getattr(args, key) for key in ("steps", "rounds", "jobs")},
        "cases": {},
    }
    print(report["device"], *(f"{k} {v}" for k, v in report["versions"].items() if v), sep=", ")
    print(f"A plain elementwise pass moves {bandwidth / 1e9:.0f} GB/s. Compiling...", flush=True)
    steps = {name: _steps(args.steps, CASES[name]) for name in args.cases}
    programs = {n: CASES[n].lower(steps[n]) for n in args.cases if not CASES[n].compiles_alone}
    with concurrent.futures.ThreadPoolExecutor(args.jobs) as pool:
        list(pool.map(timing.Program.compile, [p for ps in programs.values() for p in ps.values()]))
    print(f"{'case':40}  ms/step  spread  vs optax  floor ms   GB/s  compile s   temp MB")
    for name in args.cases:
        if name not in programs:
            programs[name] = CASES[name].lower(steps[name])
            for program in programs[name].values():
                program.compile()
        result = report["cases"][name] = _run_case(
            name, programs.pop(name), steps[name], args.rounds
        )
        gc.collect()
        if "floor_bytes" in result:
            result["floor_ms"] = result["floor_bytes"] / bandwidth * 1e3
        print(*_lines(name, result), sep="\n", flush=True)
        if args.json:
            args.json.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
