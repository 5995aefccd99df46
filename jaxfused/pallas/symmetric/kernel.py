"""Products on Hopper's tensor cores.

A block computes one tile and writes two: the tile and its mirror image, or its two parts.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxfused._types import PyTree, Ref
from jaxfused.internals import mosaic
from jaxfused.pallas import devices
from jaxfused.pallas.symmetric import DEPTH, TILE, Form, place

_GRID_AXIS = "jaxfused_tile"
# Two blocks then fit in a multiprocessor, and one multiplies while the other writes its tile.
_STAGES = 3
_SWIZZLED = plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128)
_PARAMS = plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane)


def _strip(number: jax.Array, sums_along_rows: bool) -> plgpu.BlockSpec:
    """The part of an operand that goes into one row or column of tiles."""
    return plgpu.BlockSpec(
        (TILE, DEPTH) if sums_along_rows else (DEPTH, TILE),
        lambda step: (number, step) if sums_along_rows else (step, number),
        transforms=_SWIZZLED,
        delay_release=1,  # A step's product is still running when the next one starts.
    )


def _multiply(
    form: Form, x_gmem: Ref, y_gmem: Ref, row: jax.Array, column: jax.Array, steps: int
) -> jax.Array:
    def accumulate(total: Ref) -> jax.Array:
        def step(_: object, x: Ref, y: Ref) -> None:
            x = x.transpose((1, 0)) if form is Form.COLUMNS else x
            y = y.transpose((1, 0)) if form is Form.ROWS else y
            plgpu.wgmma(total, x, y)
            plgpu.wgmma_wait(1)

        strips = [_strip(row, form is not Form.COLUMNS), _strip(column, form is Form.ROWS)]
        plgpu.emit_pipeline(step, grid=(steps,), in_specs=strips, max_concurrent_steps=_STAGES)(
            x_gmem, y_gmem
        )
        return total[...]

    return pl.run_scoped(accumulate, plgpu.ACC((TILE, TILE), jnp.float32))


def _tile(matrix: Ref, row: jax.Array, column: jax.Array) -> Ref:
    return matrix.at[pl.ds(row * TILE, TILE), pl.ds(column * TILE, TILE)]


def _load(tiles_gmem: Sequence[Ref], total: jax.Array, weight: jax.Array) -> jax.Array:
    """`total + weight * sum(tiles)`."""

    def load(arrival: Ref, *buffers: Ref) -> jax.Array:
        for tile_gmem, buffer in zip(tiles_gmem, buffers, strict=True):
            plgpu.copy_gmem_to_smem(tile_gmem, buffer, arrival)
        plgpu.barrier_wait(arrival)
        tiles = (plgpu.layout_cast(buffer[...], plgpu.Layout.WGMMA) for buffer in buffers)
        return sum((weight * tile.astype(total.dtype) for tile in tiles), total)

    buffers = [plgpu.SMEM((TILE, TILE), x.dtype, transforms=_SWIZZLED) for x in tiles_gmem]
    return pl.run_scoped(load, plgpu.Barrier(num_arrivals=len(buffers)), *buffers)


def _store_parts(value: jax.Array, tiles_gmem: Sequence[Ref]) -> None:
    def store(*buffers: Ref) -> None:
        rest = value
        for buffer, tile_gmem in zip(buffers, tiles_gmem, strict=True):
            buffer[...] = part = rest.astype(buffer.dtype)
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(buffer, tile_gmem)
            rest -= part.astype(rest.dtype)
        plgpu.wait_smem_to_gmem(0)

    buffers = [plgpu.SMEM((TILE, TILE), x.dtype, transforms=_SWIZZLED) for x in tiles_gmem]
    pl.run_scoped(store, *buffers)


def _store_mirrored(value: jax.Array, matrix_gmem: Ref, row: jax.Array, column: jax.Array) -> None:
    def store(direct: Ref, mirrored: Ref) -> None:
        direct[...] = value
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(direct, _tile(matrix_gmem, row, column))

        @pl.when(row != column)
        def _() -> None:
            turned = plgpu.layout_cast(value, plgpu.Layout.WGMMA_TRANSPOSED)
            mirrored.transpose((1, 0))[...] = turned
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(mirrored, _tile(matrix_gmem, column, row))

        plgpu.wait_smem_to_gmem(0)

    buffer = plgpu.SMEM((TILE, TILE), value.dtype, transforms=_SWIZZLED)
    pl.run_scoped(store, buffer, buffer)


def _on_diagonal() -> jax.Array:
    rows, columns = (
        plgpu.broadcasted_iota(jnp.int32, (TILE, TILE), axis, layout=plgpu.Layout.WGMMA)
        for axis in range(2)
    )
    return rows == columns


def _place(form: Form, tile: jax.Array, rows: int, columns: int) -> tuple[jax.Array, jax.Array]:
    if form is not Form.SPLIT:
        return place(tile, rows)
    # Along the shorter side first, so that the larger operand leaves memory once.
    across = min(rows, columns) // TILE
    return (tile % across, tile // across) if rows <= columns else (tile // across, tile % across)


def _results(form: Form, x: jax.Array, y: jax.Array) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(form.sizes(x, y)[:3], x.dtype)] * (2 if form is Form.SPLIT else 1)


def _multiply_all(form: Form, operands: PyTree) -> Any:
    x, y, factors, addends = operands
    batch, rows, columns, length = form.sizes(x, y)
    tiles, name = form.tiles(rows, columns), "split" if form is Form.SPLIT else "symmetric"

    def product(x_gmem: Ref, y_gmem: Ref, factors: Ref, addends: Ref, *results: Ref) -> None:
        mosaic.name_dumps(product.__name__)
        block = lax.axis_index(_GRID_AXIS)
        matrix, (row, column) = block // tiles, _place(form, block % tiles, rows, columns)
        scale, weight = factors[0], factors[2]
        shift = jnp.where(row == column, factors[1], 0)
        total = _multiply(form, x_gmem.at[matrix], y_gmem.at[matrix], row, column, length // DEPTH)
        total *= scale
        if addends:
            total = _load([_tile(x.at[matrix], row, column) for x in addends], total, weight)
        if form is Form.SPLIT:
            _store_parts(total, [_tile(x.at[matrix], row, column) for x in results])
        else:
            total = jnp.where(_on_diagonal(), total + shift, total)
            _store_mirrored(total.astype(x.dtype), results[0].at[matrix], row, column)

    product.__name__ = f"{name}_product"  # As profiles show it.
    return pl.kernel(
        product,
        out_type=_results(form, x, y),
        mesh=plgpu.Mesh(grid=(batch * tiles,), grid_names=(_GRID_AXIS,)),
        compiler_params=_PARAMS,
    )(x, y, factors, addends)


@functools.partial(jax.jit, static_argnums=0)  # So that equal products are lowered once.
def run(form: Form, x: jax.Array, y: jax.Array, factors: jax.Array, *addends: jax.Array) -> Any:
    """See `symmetric.Executor`."""
    operands = x, y, factors, addends
    types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), operands)
    fn, x64 = functools.partial(_multiply_all, form), jax.enable_x64.value
    kernel = mosaic.lower(fn, types, devices.HOPPER, x64=x64, for_export=False)
    return kernel.call(operands, [], _results(form, x, y), [])[0]
