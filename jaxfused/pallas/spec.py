"""What a launch computes, as plain hashable data, and the contract of its executors."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import jax
import numpy as np


class Op(NamedTuple):
    """One elementwise operation on earlier registers."""

    name: str
    args: tuple[int, ...]
    dtype: np.dtype
    exponent: int | None = None  # of `integer_pow`


class Scalar(NamedTuple):
    """A value that is the same across a leaf: a constant, or an operand of the launch."""

    dtype: np.dtype
    constant: bytes | None = None  # Bytes, so that NaN equals itself and -0.0 differs from 0.0.
    per_leaf: bool = False


class Store(NamedTuple):
    """A register that is written to memory, over an array operand or to a fresh buffer."""

    register: int
    overwrites: int | None


@dataclasses.dataclass(frozen=True)
class Program:
    """The work on one element. Registers number the arrays, then the scalars, then the ops."""

    arrays: tuple[np.dtype, ...]
    scalars: tuple[Scalar, ...]
    ops: tuple[Op, ...]
    stores: tuple[Store, ...]
    sums: tuple[int, ...]

    def dtype(self, register: int) -> np.dtype:
        dtypes = (*self.arrays, *(s.dtype for s in self.scalars), *(op.dtype for op in self.ops))
        return dtypes[register]

    @property
    def stored_dtypes(self) -> tuple[np.dtype, ...]:
        return tuple(self.dtype(store.register) for store in self.stores)

    @property
    def partials_dtype(self) -> np.dtype:
        return np.result_type(*map(self.dtype, self.sums))

    @property
    def bytes_per_element(self) -> int:
        return sum(dtype.itemsize for dtype in self.arrays + self.stored_dtypes)


Columns = Sequence[Sequence[jax.Array]]
Results = tuple[list[list[jax.Array]], jax.Array | None]


class Executor(Protocol):
    """Runs a program over leaves.

    `arrays[i][leaf]` is array operand i. `scalars[i]` belongs to the i-th scalar that is not a
    constant, and holds one value, or one for each leaf. The results are `stored[i][leaf]` and, if
    there are sums, `partials[i, block]` over the blocks of `tiling.first_blocks`.
    """

    def __call__(self, program: Program, scalars: Columns, arrays: Columns) -> Results: ...
