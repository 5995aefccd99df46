"""Batched matrix products that are known to be symmetric: what they are, and their tiles."""

import enum
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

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

    def sizes(self, x: Aval) -> tuple[int, int, int]:
        """The batch, the result's side and the length of the sums, from the left operand."""
        batch, rows, columns = x.shape
        return (batch, columns, rows) if self is Form.COLUMNS else (batch, rows, columns)


# `(form, x, y, factors, addend)` to `factors[0] * x y + factors[1] * I + factors[2] * addend`.
# `factors` is float32, `addend` is symmetric or absent, and the other arrays share a dtype.
Executor = Callable[..., jax.Array]


def suits_kernel(form: Form, x: Aval) -> bool:
    """Whether the kernel takes a product with this left operand, and is then the faster."""
    batch, side, length = sizes = form.sizes(x)
    if x.dtype not in DTYPES or not all(isinstance(size, int) for size in sizes):
        return False
    return side % TILE == length % DEPTH == 0 and batch * count_tiles(side) >= _FEWEST_TILES


def combine(product: jax.Array, factors: jax.Array, *addend: jax.Array) -> jax.Array:
    identity = jnp.eye(product.shape[-1], dtype=factors.dtype)[None]
    total = factors[0] * product.astype(factors.dtype) + factors[1] * identity
    return sum((factors[2] * x.astype(factors.dtype) for x in addend), total)


def count_tiles(side: int) -> int:
    """Of one matrix, counting one for each mirrored pair."""
    return side // TILE * (side // TILE + 1) // 2


def place(tile: Any, side: int) -> tuple[Any, Any]:
    """A tile's row and column. They go along the diagonals, which wrap around."""
    across = side // TILE
    row = tile % across
    return row, (row + tile // across) % across
