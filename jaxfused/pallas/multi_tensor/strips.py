"""A block's work where a segment is a matrix, whose rows or columns have to be told apart.

The matrix is cut into strips of 128 columns and bands of rows. A warp takes one piece, and a block
four pieces in turn. Here are 50 rows and 300 columns, in bands of 32:

    columns   0 to 127         128 to 255       256 to 299
    rows    +----------------+----------------+---------+
    0 to 31 | block 0 warp 0 | block 0 warp 1 | 0, 2    |
            +----------------+----------------+---------+
    32 to 49| block 0 warp 3 | block 1 warp 0 | 1, 1    |
            +----------------+----------------+---------+

A thread has four columns, and goes down the rows with one vector of its tile in each. So it keeps
a column's operands and totals in registers, and a row's total is a few shuffles. Each piece writes
partial results for its rows and its columns, and no warp waits for another.

A thread's columns are neighbours if four divides the length of a row. Otherwise rows are not
aligned for vectors, and its columns lie 32 apart, so that a warp's accesses are still contiguous.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxfused.pallas.multi_tensor import memory, ops, tile
from jaxfused.pallas.multi_tensor.memory import Access
from jaxfused.pallas.multi_tensor.program import Extent, Grid, Per, Program, carrier
from jaxfused.pallas.multi_tensor.tiling import (
    LANES,
    STRIP,
    WARPS,
    Tiling,
    first_entries,
    first_partials,
)


def facts(program: Program, grid: Grid, tiling: Tiling) -> dict[str, Sequence[int]]:
    """What a block has to know of its leaf."""
    known: dict[str, Any] = dict(zip(Extent._fields, zip(*grid.extents, strict=True), strict=True))
    if max(known["interleaved"]) == 1:
        del known["interleaved"]
    for per in Per.ROW, Per.COLUMN:
        if any(scalar.per is per for scalar in program.scalars):
            known[f"entries {per}"] = first_entries(grid, per)
        if any(reduction.per is per for reduction in program.reductions):
            known[f"partials {per}"] = first_partials(grid, per, tiling)
    return known


def run(block: tile.Block, number: jax.Array) -> None:
    """`number` is the block's among those of its segment."""
    program, tiling, (_, within, known, addresses, _) = block.program, block.tiling, block.found
    rows, columns = known["rows"], known["columns"]
    interleaved, lane = known.get("interleaved", jnp.int32(1)), memory.thread() & (LANES - 1)
    piece = within * WARPS + lax.div(memory.thread(), jnp.int32(LANES))
    strips = lax.div(columns + (STRIP - 1), jnp.int32(STRIP))
    band, strip = lax.div(piece, strips), lax.rem(piece, strips)
    top, step_rows = band * tiling.height, tiling.height // tiling.tiles
    height = jnp.minimum(rows - top, tiling.height)  # A leaf's last block may have idle warps.
    outer, inner = lax.div(block.segment, interleaved), lax.rem(block.segment, interleaved)
    line, pitch = (outer * rows + top) * interleaved + inner, columns * interleaved
    addresses = memory.advance(addresses, line, columns, block.items)
    indices = functools.partial(memory.indices, tiling=tiling)

    def walk(access: Access) -> list[jax.Array]:
        last: Any = columns - 1
        if access is Access.VECTOR:
            column = indices(strip * STRIP + lane * tiling.vector, (0, 1))
            last = indices(columns - tiling.vector, (0, 1))
        else:
            column = indices(strip * STRIP + lane, (0, LANES))
        in_columns, near_column = column <= last, lax.min(column, last)

        def operands(per: Per, index: jax.Array, access: Access) -> dict[int, jax.Array]:
            return {
                i: memory.load(
                    at, index + known[f"entries {per}"], carrier(x.dtype), access, tiling
                )
                for i, x in enumerate(program.scalars)
                if x.per is per and isinstance(at := block.scalars[i], tuple)
            }

        scalars: Any = {**block.scalars, **operands(Per.COLUMN, near_column, Access.EACH)}

        def run_tile(step: jax.Array, totals: list[jax.Array]) -> list[jax.Array]:
            row = indices(step * step_rows, (1, 0))
            in_rows, near_row = row < height, lax.min(row, height - 1)
            offsets = row * pitch + column, near_row * pitch + near_column
            window = tile.Window(addresses, line * columns, *offsets, in_rows & in_columns, access)
            here = scalars | operands(Per.ROW, top + near_row, Access.FIRST)
            terms = tile.run(block, window, list(here.values()))
            totals = list(totals)
            for i, (_, fold, per) in enumerate(program.reductions):
                if per is Per.ROW:
                    index = row + (known[f"partials {per}"] + strip * rows + top)
                    total = memory.fold_neighbours(terms[i], fold, STRIP, tiling)
                    wanted = in_rows & (indices(lane, (0, 0)) == 0)
                    memory.store(block.partials[i], index, total, wanted, Access.FIRST, tiling)
                else:
                    totals[i] = ops.FOLDS[fold].pair(totals[i], terms[i])
            return totals

        steps = lax.div(height + (step_rows - 1), jnp.int32(step_rows))
        totals = lax.fori_loop(jnp.int32(0), steps, run_tile, block.identities())
        for i, (_, fold, per) in enumerate(program.reductions):
            if per is Per.COLUMN:
                index = column + (known[f"partials {per}"] + band * columns)
                total = memory.fold_vectors(totals[i], fold, tiling)
                wanted = in_columns & (indices(jnp.int32(0), (1, 0)) < jnp.minimum(height, 1))
                memory.store(block.partials[i], index, total, wanted, Access.EACH, tiling)
        return totals

    aligned = {extent.columns % tiling.vector == 0 for extent in block.grid.extents}
    in_vectors, one_by_one = (functools.partial(walk, x) for x in (Access.VECTOR, Access.EACH))
    if len(aligned) == 1:
        totals = in_vectors() if aligned.pop() else one_by_one()
    else:
        totals = lax.cond(columns & (tiling.vector - 1) == 0, in_vectors, one_by_one)
    for i, reduction in enumerate(program.reductions):
        if reduction.per is Per.SEGMENT:
            tile.store_total(block, i, number, totals[i])
