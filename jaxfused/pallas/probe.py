"""Finds out whether the kernels work on this machine's GPUs, by running a tiny one."""

import concurrent.futures
import functools
from typing import Any

import jax
import numpy as np

from jaxfused.pallas.spec import Executor, Op, Program, Reduction, Scalar, Store

_FLOAT32 = np.dtype(np.float32)
# x <- sqrt(y * scalar), in place, and the sum of x's old values.
_PROGRAM = Program(
    arrays=(_FLOAT32, _FLOAT32),
    scalars=(Scalar(_FLOAT32, per_leaf=True),),
    ops=(Op("mul", (1, 2), _FLOAT32), Op("sqrt", (3,), _FLOAT32)),
    stores=(Store(4, overwrites=0),),
    reductions=(Reduction(0, "add"),),
)


def gpus() -> list[Any]:
    """This process's NVIDIA GPUs."""
    try:
        return jax.local_devices(backend="cuda")
    except RuntimeError:
        return []


def try_launch(run: Executor, device: Any) -> str | None:
    """Why `run` cannot be trusted on `device`, or None if it gave the right answer."""
    roots = [np.arange(size, dtype=np.float32) % 50 for size in (3, 9001)]
    factors = np.array([4, 9], np.float32)
    operands = [factors], [[x + 1 for x in roots], [x * x for x in roots]]
    try:
        launch = jax.jit(functools.partial(run, _PROGRAM))
        (stored,), (partials,) = jax.device_get(launch(*jax.device_put(operands, device)))
    except Exception as error:  # Any failure of an untried compiler or card means the same.
        return f"a probe launch failed with {type(error).__name__}: {str(error)[:200]}"
    expected = [x * np.sqrt(factor) for x, factor in zip(roots, factors, strict=True)]
    if all(map(np.allclose, stored, expected)) and partials.sum() == sum(map(sum, operands[1][0])):
        return None
    return "a probe launch gave a wrong result"


def _try_gpu(device: Any) -> str | None:
    # An illegal instruction would break the whole process's CUDA context, so do not even try.
    if float(device.compute_capability) < 8:
        return f"Mosaic GPU needs an Ampere card or later, and this is a {device.device_kind}"

    def run(*args: Any) -> Any:
        from jaxfused.pallas import kernel  # Inside the probe, so that a failed import counts.

        return kernel.run(*args)

    return try_launch(run, device)  # type: ignore[arg-type]


@functools.cache
def failure() -> str | None:
    """Why the kernels cannot run here. None if they can, or if there is no GPU to ask."""
    kinds = {device.device_kind: device for device in gpus()}
    # JAX's tracing, lowering and configuration state is per thread, and the caller is mid-lowering.
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        return next(filter(None, thread.map(_try_gpu, kinds.values())), None)
