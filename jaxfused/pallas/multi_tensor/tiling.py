"""How a launch's leaves are cut into blocks and tiles. `kernel` has a picture."""

import dataclasses
import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxfused.pallas.multi_tensor.program import Program

THREADS = 128  # One warpgroup.
ALIGNMENT_BYTES = 16  # The widest access that a thread can make.
BUFFER_ALIGNMENT_BYTES = 256  # Mosaic GPU refuses to launch on a buffer that has less.
# Each buffer's address takes 8 bytes of a kernel's parameters. CUDA allows 32,764 bytes in all
# since version 12.1, and 4,096 before.
MAX_BUFFERS = 1024
MAX_SHARED_BUFFERS = 20  # In each of four dtypes: two tables of scalars, three kinds of partials.
GROUPS = (4, 8, 16, 32, 64, 128)  # A group is a whole number of vectors, within one warp.


@dataclasses.dataclass(frozen=True)
class Tiling:
    """A block covers up to `tiles` tiles of one leaf. A thread takes `vector` elements at once."""

    vector: int
    tile: int
    tiles: int
    ahead: int = 0  # Each block has the L2 cache fetch the operands of the one this far on.

    @property
    def block(self) -> int:
        return self.tile * self.tiles


def choose(program: Program) -> Tiling:
    """About 4 kB of each array a block, or 32 where it ends in a reduction, to spread that cost.

    On an H200, tiles of 512 to 2,048 elements were within 4% of this for updates; for sums, larger
    tiles were mostly slower. Work on 8-bit codes takes so many instructions and registers that too
    few loads are under way at once. Fetching ahead gains 7% there, and a longer tile 4%.
    """
    sizes = [program.dtype(r).itemsize for r in program.in_memory if program.span(r) == 1]
    narrow = max(sizes, default=4) <= 2 and program.group != 4
    if program.reductions:
        return Tiling(8, tile=1024, tiles=16) if narrow else Tiling(4, tile=1024, tiles=8)
    if narrow and 1 in sizes:
        return Tiling(8, tile=2048, tiles=1, ahead=256)
    return Tiling(8, tile=1024, tiles=2) if narrow else Tiling(4, tile=1024, tiles=1)


def max_leaves(program: Program) -> int:
    """How many leaves one launch can take."""
    fresh = sum(store.overwrites is None for store in program.stores)
    return max(1, MAX_BUFFERS // (len(program.arrays) + fresh))


def first_blocks(sizes: Sequence[int], tiling: Tiling) -> list[int]:
    """The first block of each leaf, followed by the number of blocks."""
    return list(itertools.accumulate((-(-size // tiling.block) for size in sizes), initial=0))


def last_count(size: int, tiling: Tiling) -> int:
    """The number of elements in a leaf's last block."""
    return (size - 1) % tiling.block + 1


def count_tiles(
    count: jax.Array, address_bits: jax.Array, tiling: Tiling
) -> tuple[jax.Array, jax.Array]:
    """Of a block of `count` elements: the tiles that can use vector accesses, and all its tiles.

    `address_bits` is the bitwise or of the addresses that the block uses.
    """
    tile, zero = jnp.int32(tiling.tile), jnp.int32(0)
    aligned = address_bits & jnp.int32(ALIGNMENT_BYTES - 1) == zero
    return lax.select(aligned, lax.div(count, tile), zero), lax.div(count + (tile - 1), tile)
