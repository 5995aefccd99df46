r"""A block's work where each segment is one run of elements.

Here are leaves of 20,000 and 9,000 float32 elements in a norm's launch, with 8 tiles a block:

    leaf    |               0: 20,000                  |      1: 9,000      |
    block   |    0: 8,192   |    1: 8,192   | 2: 3,616 |  3: 8,192 | 4: 808 |
                                           /            \
    tile            |   1,024   |   1,024   |   1,024   |  544, ragged  |
                   /             \
    thread  | 0 | 1 | ... | 127 | 0 | 1 | ... | 127 |     each box is a vector of 4 elements

A block's 128 threads take its tiles in turn. In a whole tile each thread makes two accesses of 16
bytes to each array, and a warp's accesses are contiguous. A ragged tile goes element by element,
so no leaf is padded or copied. `tiling.choose` sets these sizes for each program.
"""

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxfused.pallas.multi_tensor import memory, ops, tile
from jaxfused.pallas.multi_tensor.memory import Access
from jaxfused.pallas.multi_tensor.program import Grid, Program
from jaxfused.pallas.multi_tensor.tiling import THREADS, Tiling, count_tiles, last_count


def facts(program: Program, grid: Grid, tiling: Tiling) -> dict[str, Sequence[int]]:
    """What a block has to know of its leaf."""
    sizes = [extent.columns for extent in grid.extents]
    return {
        "last": [(size - 1) // tiling.block for size in sizes],
        "last_count": [last_count(size, tiling) for size in sizes],
        **({"size": sizes} if grid.segments > 1 else {}),
    }


def run(block: tile.Block, number: jax.Array) -> None:
    """`number` is the block's among those of its segment."""
    program, tiling, (_, within, known, addresses, _) = block.program, block.tiling, block.found
    length = jnp.int32(tiling.block)
    count = lax.select(within < known["last"], length, known["last_count"])
    addresses, start = memory.advance(addresses, within, length, block.items), within * length
    if "size" in known:
        addresses = memory.advance(addresses, block.segment, known["size"], block.items)
        start += block.segment * known["size"]
    if tiling.ahead:
        loaded = block.items[: len(program.arrays)]
        sizes_bytes = [tiling.block // span * dtype.itemsize for dtype, span in loaded]
        memory.prefetch(addresses[: len(loaded)], sizes_bytes, known["last"] - within, tiling)
    scalars: Any = list(block.scalars.values())
    folds = [ops.FOLDS[reduction.fold] for reduction in program.reductions]

    def run_tile(step: jax.Array, totals: list[jax.Array], ragged: bool) -> list[jax.Array]:
        own = dataclasses.replace(tiling, tile=tiling.ragged or tiling.tile) if ragged else tiling
        first = step * own.tile + memory.thread() * own.vector
        index = memory.indices(first, (THREADS * own.vector, 1), own)
        if ragged:
            where = index, lax.min(index, count - 1), index < count, Access.EACH
            window = tile.Window(addresses, start, *where)
        else:
            window = tile.Window(addresses, start, index, index, None, Access.VECTOR)
        terms = tile.run(dataclasses.replace(block, tiling=own), window, scalars)
        return [f.pair(total, term) for f, total, term in zip(folds, totals, terms, strict=True)]

    pairs = zip(addresses, block.items, strict=True)
    in_vectors = (low for (low, _), (_, span) in pairs if span == 1)
    address_bits = functools.reduce(operator.or_, in_vectors, jnp.int32(0))
    whole, others = count_tiles(count, address_bits, tiling)
    totals = block.identities()
    totals = lax.fori_loop(jnp.int32(0), whole, functools.partial(run_tile, ragged=False), totals)
    totals = lax.fori_loop(*others, functools.partial(run_tile, ragged=True), totals)
    for reduction, total in enumerate(totals):
        tile.store_total(block, reduction, number, total)
