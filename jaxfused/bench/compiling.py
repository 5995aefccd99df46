"""Times tracing, lowering and compiling one step of clip + AdamW, one program after another."""

import argparse
import json
import pathlib
import time
from collections.abc import Sequence

import jax

from jaxfused.bench import trees, workloads


def _seconds(shapes: trees.Shapes, library: str) -> dict[str, float]:
    step = workloads.CLIP_ADAMW.steps()[library]
    params = [jax.ShapeDtypeStruct(shape, "float32") for shape in shapes]
    args, seconds = (jax.eval_shape(step.init, params), params), {}
    jax.clear_caches()
    program = jax.jit(step.run, donate_argnums=0)
    for stage in "trace", "lower", "compile":
        started = time.perf_counter()
        program = getattr(program, stage)(*args if stage == "trace" else ())
        seconds[stage] = time.perf_counter() - started
    return seconds


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m jaxfused.bench.compiling", description=__doc__)
    parser.add_argument(
        "--tree",
        nargs="*",
        choices=("gpt2", "resnet50", "lora", "llama"),
        default=("gpt2", "lora"),
        help="for both libraries (gpt2 lora)",
    )
    parser.add_argument(
        "--leaves",
        nargs="*",
        type=int,
        default=(625, 1250, 2500, 5000),
        help="for jaxfused alone, trees of this many adapters (625 1250 2500 5000)",
    )
    parser.add_argument("--json", type=pathlib.Path, help="write the results to this file")
    args = parser.parse_args(argv)
    # The first tree pays what a process pays once, such as loading Mosaic GPU and the probe.
    named = [(name, getattr(trees, name)()) for name in ("mlp", *args.tree)]
    runs = [(name, shapes, library) for name, shapes in named for library in workloads.LIBRARIES]
    runs += [(f"{count} leaves", trees.adapters(count), "jaxfused") for count in args.leaves]
    results: dict[str, dict[str, dict[str, float]]] = {}
    report = {"device": jax.devices()[0].device_kind, "jax": jax.__version__, "seconds": results}
    print(f"{'':24}   trace   lower compile   total")
    for name, shapes, library in runs:
        seconds = results.setdefault(name, {})[library] = _seconds(shapes, library)
        cells = (f"{x:8.2f}" for x in (*seconds.values(), sum(seconds.values())))
        print(f"{name:14}{library:10}", *cells, sep="", flush=True)
        if args.json:
            args.json.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
