"""Finds the deepest Llama that each contestant can train with AdamW on one card, and trains it."""

import argparse
import concurrent.futures
import dataclasses
import functools
import gc
import json
import os
import pathlib
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import optax

import jaxfused
from jaxfused._types import Params
from jaxfused.bench import llama, trees

# Adam's first steps move all weights by the rate, so their effect grows with width and depth.
_RATE = 1e-5
_POOL = 0.97  # Of the card. CUDA's libraries and the programs themselves need the rest.
_USABLE = 0.99  # Of the pool, in which the allocator leaves gaps.
# XLA would time its algorithms on buffers as large as whole stacks. This leaves products to cuBLAS.
_UNTUNED: Any = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}


@dataclasses.dataclass(frozen=True)
class _Contestant:
    """All have donation, `remat` and flash attention."""

    tx: optax.GradientTransformation
    dtype: str
    scanned: bool
    wrap: Callable[[Any], Any] = lambda step: step


CONTESTANTS = {
    "jaxfused": _Contestant(
        jaxfused.stochastic_rounding(jaxfused.compact(jaxfused.adamw(_RATE))),
        "bfloat16",
        scanned=True,
        wrap=jaxfused.fuse_fn(in_backward=True),
    ),
    # Unrolled layers take long to compile, but XLA can free each gradient as it goes.
    **{
        f"optax-{dtype}-{layout}": _Contestant(optax.adamw(_RATE), dtype, layout == "scanned")
        for layout in ("scanned", "unrolled")
        for dtype in ("float32", "bfloat16")
    },
}


def _stored_bytes(model: llama.Llama, tx: optax.GradientTransformation) -> int:
    return trees.size_bytes(model.types(tx)[0])


def _at_limit(size: Callable[[int], int], a: int, b: int, limit: int) -> int:
    """Where the line through the sizes at two depths meets the limit."""
    return a + (limit - size(a)) * (b - a) // (size(b) - size(a))


def deepest(stored: Callable[[int], int], planned: Callable[[int], int], limit: int) -> int:
    """The most layers whose planned bytes are within the limit, or 0.

    Planning takes a compilation, so it is asked of few depths, near the answer. Both sizes are
    nearly linear in the depth, and the stored bytes are a part of the planned ones.
    """
    layers = most = max(_at_limit(stored, 1, 2, limit), 0)
    if most > 1 and planned(most) > limit:
        guess = max(most * limit // planned(most), 1)
        layers = max(_at_limit(planned, guess, most, limit), 0)
    while layers and planned(layers) > limit:
        layers -= 1
    return layers


def _plan(who: _Contestant, shape: llama.Llama, limit: int) -> tuple[llama.Llama, Any]:
    """The largest model, and its compiled step."""

    def model(layers: int) -> llama.Llama:
        return dataclasses.replace(shape, layers=layers, dtype=who.dtype, scanned=who.scanned)

    @functools.cache
    def compiled(layers: int) -> Any:
        step = jax.jit(who.wrap(model(layers).step(who.tx)), donate_argnums=0)
        return step.lower(*model(layers).types(who.tx)).compile(_UNTUNED)

    def planned(layers: int) -> int:
        sizes = compiled(layers).memory_analysis()
        new = sizes.output_size_in_bytes - sizes.alias_size_in_bytes
        return sizes.argument_size_in_bytes + new + sizes.temp_size_in_bytes

    if not (layers := deepest(lambda n: _stored_bytes(model(n), who.tx), planned, limit)):
        raise ValueError(f"No layer fits into {limit / 1e9:g} GB. Choose a smaller --width.")
    return model(layers), compiled(layers)


@jax.jit(static_argnums=(1, 2), compiler_options=_UNTUNED)
def _draw(seed: int, like: jax.ShapeDtypeStruct, scale: float) -> jax.Array:
    """A stack is drawn layer by layer, since its random bits would outweigh it."""

    def matrix(key: jax.Array) -> jax.Array:
        return (scale * jax.random.normal(key, like.shape[-2:])).astype(like.dtype)

    key = trees.key(seed)
    return jax.lax.map(matrix, jax.random.split(key, len(like))) if like.ndim > 2 else matrix(key)


def _first_params(model: llama.Llama) -> Params:
    """At this scale, products keep the size of their inputs, and the logits have a spread of 1."""
    leaves, tree = jax.tree.flatten(model.types(optax.identity())[0][0])
    return jax.tree.unflatten(tree, [_draw(i, x, model.width**-0.5) for i, x in enumerate(leaves)])


def _train(who: _Contestant, model: llama.Llama, step: Any, steps: int) -> dict[str, Any]:
    tokens, params = model.batch(), _first_params(model)
    carry = params, jax.jit(who.tx.init, compiler_options=_UNTUNED)(params)
    losses, seconds = [], []
    for _ in range(steps):
        started = time.perf_counter()
        carry, loss = jax.block_until_ready(step(carry, tokens))
        seconds.append(time.perf_counter() - started)
        losses.append(float(loss))
    return {
        "layers": model.layers,
        "parameters": optax.tree.size(carry[0]),
        "stored_bytes": _stored_bytes(model, who.tx),
        "temporary_bytes": step.memory_analysis().temp_size_in_bytes,
        "step_s": statistics.median(seconds),
        "losses": losses,
    }


def _has_learned(losses: Sequence[float]) -> bool:
    return losses[-1] < losses[0]


def _line(result: dict[str, Any]) -> str:
    if "error" in result:
        return f"failed: {result['error']}"
    return (
        f"{result['layers']:6}{result['parameters'] / 1e9:11.2f}B"
        f"{result['stored_bytes'] / 1e9:11.1f}{result['temporary_bytes'] / 1e9:9.1f}"
        f"{result['step_s']:8.2f}{result['losses'][0]:12.3f}{result['losses'][-1]:11.3f}"
    )


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m jaxfused.bench.largest", description=__doc__)
    parser.add_argument("--contestant", nargs="+", choices=CONTESTANTS, default=list(CONTESTANTS))
    sizes = {"vocabulary": 32_000, "width": 6144, "tokens": 2048, "steps": 10}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"({default})")
    parser.add_argument("--gigabytes", type=float, help="the memory to fill (nearly all the card)")
    parser.add_argument("--json", type=pathlib.Path, help="write the results to this file")
    args = parser.parse_args(argv)
    if args.steps < 2:
        parser.error(f"--steps must be at least 2 for the loss to fall, but is {args.steps}")
    if args.json and not args.json.parent.is_dir():
        parser.error(f"--json: there is no folder {args.json.parent}")
    if args.gigabytes is None and jax.default_backend() == "cpu":
        parser.error("a CPU states no limit of memory, so give --gigabytes")
    return args


def main(argv: Sequence[str] | None = None) -> None:
    # A pool that is allocated at once is in one piece again after each contestant.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "true"
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", str(_POOL))
    args, device = _parse(argv), jax.devices()[0]
    limit = int(1e9 * (args.gigabytes or 0) or _USABLE * device.memory_stats()["bytes_limit"])
    shape = llama.Llama(1, args.vocabulary, args.width, args.tokens, remat=True, flash=True)
    results: dict[str, dict[str, Any]] = {}
    report = {
        "device": device.device_kind,
        "jax": jax.__version__,
        "model": {name: getattr(shape, name) for name in ("vocabulary", "width", "tokens")},
        "limit_bytes": limit,
        "largest": results,
    }
    print(f"{device.device_kind}, filling {limit / 1e9:g} GB. Compiling...")
    print(f"{'':26}layers  parameters  stored GB  temp GB  s/step  first loss  last loss")
    with concurrent.futures.ThreadPoolExecutor() as pool:
        plans = {x: pool.submit(_plan, CONTESTANTS[x], shape, limit) for x in args.contestant}
        for name, plan in plans.items():
            try:
                results[name] = _train(CONTESTANTS[name], *plan.result(), args.steps)
            except (ValueError, jax.errors.JaxRuntimeError) as error:
                results[name] = {"error": str(error)}
            gc.collect()
            print(f"{name:26}{_line(results[name])}", flush=True)
            if args.json:
                args.json.write_text(json.dumps(report, indent=1) + "\n")
    if failed := [n for n, x in results.items() if "error" in x or not _has_learned(x["losses"])]:
        raise SystemExit(f"No falling loss for {', '.join(failed)}.")


if __name__ == "__main__":
    main()
