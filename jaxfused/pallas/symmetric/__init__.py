"""Batched matrix products that have a kernel: what they are, and their tiles.

All but one form are known to be symmetric, so that half of the result need not be computed.
The other, Muon's product by its iterate, is here too: on cuBLAS it makes Llama's step 7% slower.
"""

import enum
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxfused._types import Aval

TILE = 128  # The side of a block's part of the result.
DEPTH = 64  # How far along the summed axis a block goes in one step.
DTYPES = (np.dtype(jnp.bfloat16), np.dtype(np.float16))
# With fewer, much of the card is idle, and cuBLAS wins by cutting the work finer.
_FEWEST_TILES = 120


class Form(enum.Enum):
    ROWS = "bik,bjk->bij"
    COLUMNS = "bki,bkj->bij"
    PLAIN = "bik,bkj->bij"
    SPLIT = "bij,bjk->bik"  # Not symmetric. Its result has twice the bits, as the sum of two parts.

    def sizes(self, x: Aval, y: Aval) -> tuple[int, int, int, int]:
        """The batch, the result's rows and columns, and the length of the sums."""
        batch, rows, length = x.shape
        if self is Form.COLUMNS:
            rows, length = length, rows
        return batch, rows, y.shape[2] if self is Form.SPLIT else rows, length

    def tiles(self, rows: int, columns: int) -> int:
        """How many are computed for one matrix."""
        return rows // TILE * (columns // TILE) if self is Form.SPLIT else count_tiles(rows)


# `(form, x, y, factors, *addends)` to the `parts` of `p * x y + q * I + r * sum(addends)`, where
# `factors` is `(p, q, r)` in float32. The other arrays share a dtype. `Form.SPLIT` ignores `q`.
Executor = Callable[..., list[jax.Array]]


def suits_kernel(form: Form, x: Aval, y: Aval) -> bool:
    """Whether the kernel takes a product, and is then the faster."""
    batch, rows, columns, length = sizes = form.sizes(x, y)
    if x.dtype not in DTYPES or not all(isinstance(size, int) for size in sizes):
        return False
    is_tiled = rows % TILE == columns % TILE == length % DEPTH == 0
    return is_tiled and batch * form.tiles(rows, columns) >= _FEWEST_TILES


def combine(form: Form, product: jax.Array, factors: jax.Array, *addends: jax.Array) -> jax.Array:
    total = factors[0] * product.astype(factors.dtype)
    if form is not Form.SPLIT:
        total += factors[1] * jnp.eye(product.shape[-1], dtype=factors.dtype)[None]
    return sum((factors[2] * x.astype(factors.dtype) for x in addends), total)


def split(x: jax.Array, dtype: np.dtype) -> list[jax.Array]:
    """`x` rounded to a narrower dtype, and what that leaves."""
    # Not a cast there and back, which XLA may drop. With `x`'s own range, or subnormals become 0.
    high = lax.reduce_precision(x, jnp.finfo(x.dtype).nexp, jnp.finfo(dtype).nmant)
    return [high.astype(dtype), (x - high).astype(dtype)]


def parts(form: Form, total: jax.Array, dtype: np.dtype) -> list[jax.Array]:
    return split(total, dtype) if form is Form.SPLIT else [total.astype(dtype)]


def count_tiles(side: int) -> int:
    """Of one matrix, counting one for each mirrored pair."""
    return side // TILE * (side // TILE + 1) // 2


def place(tile: Any, side: int) -> tuple[Any, Any]:
    """A tile's row and column. They go along the diagonals, which wrap around."""
    across = side // TILE
    row = tile % across
    return row, (row + tile // across) % across
