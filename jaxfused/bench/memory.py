"""The temporary memory of a Llama's train step with each optimizer.

It is what XLA plans beside arguments and results, so the steps are compiled and never run.
"""

import argparse
import concurrent.futures
import dataclasses
import functools
import itertools
import json
import multiprocessing
import os
import pathlib
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import jax
import optax

import jaxfused
from jaxfused.bench import llama, workloads


def _named(name: str, library: ModuleType) -> optax.GradientTransformation:
    return getattr(library, name)(1e-4)


_PLAIN = "sgd", "adamw", "amsgrad", "adagrad", "rmsprop", "adan", "lion", "lamb"
OPTIMIZERS: dict[str, Callable[[Any], optax.GradientTransformation]] = {
    **{name: functools.partial(_named, name) for name in _PLAIN},
    "momentum": workloads.momentum_sgd,
    "muon": workloads.muon_on_layers,
}


class _Row(NamedTuple):
    model: llama.Llama
    optimizer: str
    clip: bool = False


def _in_backward_rows(model: llama.Llama, names: Sequence[str]) -> dict[str, _Row]:
    rows = {}
    for scanned, name, clip in itertools.product((True, False), names, (False, True)):
        title = f"{'scanned' if scanned else 'unrolled'}, {'clip + ' * clip}{name}"
        rows[title] = _Row(dataclasses.replace(model, scanned=scanned), name, clip)
    return rows


def _temporary_bytes(row: _Row, contestant: str) -> int:
    library = workloads.LIBRARIES.get(contestant, jaxfused)
    tx = OPTIMIZERS[row.optimizer](library)
    if row.clip:
        tx = optax.chain(library.clip_by_global_norm(1.0), tx)
    step: Callable[..., Any] = row.model.step(tx)
    if contestant == "in_backward":
        step = jaxfused.fuse_fn(step, in_backward=True)
    compiled = jax.jit(step, donate_argnums=0).lower(*row.model.types(tx)).compile()
    memory: Any = compiled.memory_analysis()
    return memory.temp_size_in_bytes


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m jaxfused.bench.memory", description=__doc__)
    parser.add_argument("--optimizer", nargs="+", choices=OPTIMIZERS, help="(all)")
    sizes = {x: getattr(llama.Llama, x) for x in ("layers", "vocabulary", "width", "tokens")}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"({default})")
    parser.add_argument(
        "--in-backward",
        action="store_true",
        help="compare optax with in_backward=True: scanned and unrolled, without and with a global "
        "clip, with flash attention, and by default only for adamw",
    )
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="steps compiled at once")
    parser.add_argument("--json", type=pathlib.Path, help="write the results to this file")
    args = parser.parse_args(argv)
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The jobs share one card.
    model = llama.Llama(**{name: getattr(args, name) for name in sizes}, flash=args.in_backward)
    if args.in_backward:
        key, contestants = "in_backward_bytes", ["optax", "in_backward"]
        rows = _in_backward_rows(model, args.optimizer or ["adamw"])
    else:
        key, contestants = "temporary_bytes", list(workloads.LIBRARIES)
        rows = {name: _Row(model, name) for name in args.optimizer or OPTIMIZERS}
    cases: dict[str, Any] = {}
    print(f"{'temporary MB':26}", *(f"{x:>12}" for x in contestants), sep="")
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(args.jobs, context) as pool:
        jobs = {
            name: {x: pool.submit(_temporary_bytes, row, x) for x in contestants}
            for name, row in rows.items()
        }
        for name, futures in jobs.items():
            cases[name] = found = {library: job.result() for library, job in futures.items()}
            print(f"{name:26}", *(f"{x / 1e6:12,.0f}" for x in found.values()), sep="", flush=True)
    if args.json:
        report = {"device": jax.devices()[0].device_kind, "jax": jax.__version__}
        results = {"model": dataclasses.asdict(model), key: cases}
        args.json.write_text(json.dumps(report | results, indent=1) + "\n")


if __name__ == "__main__":
    main()
