"""How a launch's leaves are cut into blocks and tiles. `runs` and `strips` have pictures."""

import dataclasses
import itertools
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxfused.pallas.multi_tensor.program import Extent, Grid, Per, Program

WARPS, LANES = 4, 32
THREADS = WARPS * LANES  # One warpgroup.
STRIP = 4 * LANES  # The columns that a warp takes.
ALIGNMENT_BYTES = 16  # The widest access that a thread can make.
BUFFER_ALIGNMENT_BYTES = 256  # Mosaic GPU refuses to launch on a buffer that has less.
# Each buffer's address takes 8 bytes of a kernel's parameters. CUDA allows 32,764 bytes in all
# since version 12.1, and 4,096 before. Twice as many buffers would save a step of 448 leaves one
# launch, or 6 microseconds on an H200, and take a tenth longer to compile.
MAX_BUFFERS = 1024
MAX_SHARED_BUFFERS = 52  # In each of four dtypes: four tables of scalars, nine kinds of partials.
GROUPS = (4, 8, 16, 32, 64, 128)  # A group is a whole number of vectors, within one warp.


@dataclasses.dataclass(frozen=True)
class Tiling:
    """A block covers up to `tiles` tiles of one leaf. A thread takes `vector` elements at once."""

    vector: int
    tile: int
    tiles: int
    ahead: int = 0  # Each block has the L2 cache fetch the operands of the one this far on.
    ragged: int | None = None  # A shorter tile for the end of a run, in a program without sums.

    @property
    def block(self) -> int:
        return self.tile * self.tiles

    @property
    def height(self) -> int:
        """In strips, the rows that a warp takes."""
        return self.block // (WARPS * STRIP)


# In strips, by whether there are reductions.
IN_STRIPS = {False: Tiling(4, tile=1024, tiles=4), True: Tiling(4, tile=2048, tiles=8)}


def choose(program: Program, grid: Grid) -> Tiling:
    """About 4 kB of each array a block, or 32 where it ends in a reduction, to spread that cost.

    On an H200, tiles of 512 to 2,048 elements were within 4% of this for updates; for sums, larger
    tiles were mostly slower. Work on 8-bit codes takes so many instructions and registers that too
    few loads are under way at once. Fetching ahead gains 7% there, and a longer tile 4%. A ragged
    tile of that length would set the kernel's registers, and so how many blocks run at once. Two
    tiles a block, or vectors of 16, are slower there. On an H100 these tilings are within 1.2% of
    the best.
    """
    if grid.in_strips:
        return IN_STRIPS[bool(program.reductions)]
    sizes = [program.dtype(r).itemsize for r in program.in_memory if program.span(r) == 1]
    narrow = max(sizes, default=4) <= 2 and program.group != 4
    if program.reductions:
        return Tiling(8, tile=1024, tiles=16) if narrow else Tiling(4, tile=1024, tiles=8)
    if narrow and 1 in sizes:
        return Tiling(8, tile=2048, tiles=1, ahead=256, ragged=1024)
    return Tiling(8, tile=1024, tiles=2) if narrow else Tiling(4, tile=1024, tiles=1)


def max_leaves(program: Program) -> int:
    """How many leaves one launch can take."""
    return max(1, MAX_BUFFERS // len(program.buffers))


def count_pieces(extent: Extent, tiling: Tiling) -> tuple[int, int]:
    """In strips, how often a segment is cut across its rows, and across its columns."""
    return -(-extent.rows // tiling.height), -(-extent.columns // STRIP)


def partials_shape(extent: Extent, per: Per, tiling: Tiling, in_strips: bool) -> tuple[int, int]:
    """For one segment of a leaf: how many partial results each statistic has, and their length."""
    if not in_strips:
        return -(-extent.columns // tiling.block), 1
    bands, strips = count_pieces(extent, tiling)
    return (-(-bands * strips // WARPS), strips, bands)[per], extent.length(per)


def _firsts(lengths: Iterable[int]) -> list[int]:
    return list(itertools.accumulate(lengths, initial=0))


def first_partials(grid: Grid, per: Per, tiling: Tiling) -> list[int]:
    """Where each leaf's partial results start among a segment's, followed by their number."""
    shapes = (partials_shape(extent, per, tiling, grid.in_strips) for extent in grid.extents)
    return _firsts(count * length for count, length in shapes)


def partials_types(program: Program, grid: Grid) -> list[tuple[tuple[int, ...], np.dtype]]:
    """Of a launch's arrays of partial results. They are few, since XLA finishes each on its own."""
    tiling = choose(program, grid)
    return [
        ((len(rows), grid.segments, first_partials(grid, kind.per, tiling)[-1]), kind.dtype)
        for kind, rows in program.partials_rows.items()
    ]


def first_blocks(grid: Grid, tiling: Tiling) -> list[int]:
    """The first block of each leaf among a segment's, followed by their number."""
    return first_partials(grid, Per.SEGMENT, tiling)


def first_entries(grid: Grid, per: Per) -> list[int]:
    """Where each leaf's values of a scalar start among a segment's, followed by their number."""
    return _firsts(extent.length(per) for extent in grid.extents)


def last_count(size: int, tiling: Tiling) -> int:
    """The number of elements in the last block of a run."""
    return (size - 1) % tiling.block + 1


def count_tiles(
    count: jax.Array, address_bits: jax.Array, tiling: Tiling
) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    """Of a block of `count` elements: the tiles that can use vector accesses, and the other ones.

    The others have `tiling.ragged` elements, and are given by the first and the one after the last.
    `address_bits` is the bitwise or of the addresses that the block uses.
    """
    tile, zero = jnp.int32(tiling.tile), jnp.int32(0)
    aligned = address_bits & jnp.int32(ALIGNMENT_BYTES - 1) == zero
    whole, short = lax.select(aligned, lax.div(count, tile), zero), tiling.ragged or tiling.tile
    return whole, (whole * (tiling.tile // short), lax.div(count + (short - 1), jnp.int32(short)))
