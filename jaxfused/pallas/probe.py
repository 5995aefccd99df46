"""Finds out whether the kernels work on this machine's GPUs, by running a tiny one."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxfused._types import Device, PyTree
from jaxfused.internals import contexts
from jaxfused.pallas import devices, executors, symmetric
from jaxfused.pallas.multi_tensor import ops, tiling
from jaxfused.pallas.multi_tensor.program import (
    Columns,
    Executor,
    Extent,
    Grid,
    Instruction,
    Program,
    Reduction,
    Results,
    Scalar,
    Scalars,
    Store,
)

_FLOAT32 = np.dtype(np.float32)
# x <- sqrt(y * scalar), in place, and the sum of x's old values.
_PROGRAM = Program(
    arrays=(_FLOAT32, _FLOAT32),
    scalars=(Scalar(_FLOAT32, per_leaf=True),),
    instructions=(
        Instruction(ops.OPERATIONS[lax.mul_p], (1, 2), _FLOAT32),
        Instruction(ops.OPERATIONS[lax.sqrt_p], (3,), _FLOAT32),
    ),
    stores=(Store(4, overwrites=0),),
    reductions=(Reduction(0, "add"),),
)


def _verdict(
    fn: Callable[..., Any], operands: PyTree, device: Device, is_right: Callable[[Any], bool]
) -> str | None:
    try:
        results = jax.device_get(jax.jit(fn)(*jax.device_put(operands, device)))
    except Exception as error:  # Any failure of an untried compiler or card means the same.
        return f"a probe launch failed with {type(error).__name__}: {str(error)[:200]}"
    return None if is_right(results) else "a probe launch gave a wrong result"


def try_launch(run: Executor, device: Device) -> str | None:
    """Why `run` cannot be trusted on `device`, or None if it gave the right answer."""
    roots = [np.arange(size, dtype=np.float32) % 50 for size in (3, 9001)]
    factors, first = np.array([4, 9], np.float32), [x + 1 for x in roots]
    expected = [x * np.sqrt(factor) for x, factor in zip(roots, factors, strict=True)]

    def is_right(results: PyTree) -> bool:
        (stored,), (partials,) = results
        return all(map(np.allclose, stored, expected)) and partials.sum() == sum(map(sum, first))

    grid = Grid(1, tuple(Extent(1, x.size) for x in roots))
    operands = [factors[None]], [first, [x * x for x in roots]]
    return _verdict(functools.partial(run, _PROGRAM, grid), operands, device, is_right)


def try_product(run: symmetric.Executor, device: Device) -> str | None:
    """Like `try_launch`, with each operand laid out both ways. All numbers are small and whole."""
    side = 2 * symmetric.TILE
    x = np.random.default_rng(0).integers(-1, 2, (1, side, side)).astype(np.float32)
    turned, factors = x.swapaxes(1, 2), np.array([-1, 3, 2], np.float32)
    expected = [3 * np.eye(side) + y for y in (2 * (x + turned) - x @ turned, -turned @ x)]
    expected.append(2**13 * x - x @ x)  # More bits than float16 has.

    def products(x: jax.Array, factors: jax.Array) -> list[jax.Array]:
        float16, bfloat16 = x.astype(jnp.float16), x.astype(jnp.bfloat16)
        results = [
            run(symmetric.Form.ROWS, float16, float16, factors, float16 + float16.mT),
            run(symmetric.Form.COLUMNS, bfloat16, bfloat16, factors),
            run(symmetric.Form.SPLIT, float16, float16, factors, *[2**11 * float16] * 2),
        ]
        return [jnp.stack(parts).astype(x.dtype).sum(0) for parts in results]

    return _verdict(products, (x, factors), device, functools.partial(np.array_equal, expected))


def widest_launch(program: Program, grid: Grid, scalars: Scalars, arrays: Columns) -> Results:
    """A launch with as many bytes of parameters as any, which an old ptxas or driver refuses.

    Real leaves would take seconds to compile, so it is padded.
    """
    padding = tiling.MAX_BUFFERS + tiling.MAX_SHARED_BUFFERS
    # The kernel is imported inside the probe, so that a failed import counts.
    return executors.launch(program, grid, scalars, arrays, padding=padding)


def _first_failure(attempt: Callable[[Any], str | None]) -> str | None:
    kinds = {device.device_kind: device for device in devices.gpus()}
    with contexts.top_level():  # The caller is mid-lowering.
        return next(filter(None, map(attempt, kinds.values())), None)


@functools.cache
def failure() -> str | None:
    """Why the kernels cannot run here. None if they can, or if there is no GPU to ask."""
    attempt = functools.partial(try_launch, widest_launch)
    return devices.too_old(devices.gpus()) or _first_failure(attempt)


@functools.cache
def product_failure() -> str | None:
    """Like `failure`, for symmetric products. Ask only if `devices.is_hopper()`."""
    return _first_failure(functools.partial(try_product, executors.product))
