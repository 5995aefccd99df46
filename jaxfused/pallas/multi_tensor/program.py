"""What a launch computes, as plain hashable data, and the contract of its executors."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np


def carrier(dtype: np.dtype) -> np.dtype:
    """What is narrower than 32 bits travels in a dtype of 32 that holds it exactly."""
    if dtype.itemsize >= 4:
        return dtype
    return np.dtype(np.int32 if dtype.kind in "iu" else np.float32)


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


class Reduction(NamedTuple):
    """A register whose elements are folded with "add", "max" or "min"."""

    register: int
    fold: str


class Accumulator(NamedTuple):
    """How reductions are carried. Those with one accumulator share an array of partial results."""

    fold: str
    dtype: np.dtype


@dataclasses.dataclass(frozen=True)
class Program:
    """The work on one element. Registers number the arrays, then the scalars, then the ops.

    The arrays and stores in the registers `grouped` have one value for each `group` elements.
    """

    arrays: tuple[np.dtype, ...]
    scalars: tuple[Scalar, ...]
    ops: tuple[Op, ...]
    stores: tuple[Store, ...]
    reductions: tuple[Reduction, ...]
    group: int = 1
    grouped: frozenset[int] = frozenset()

    def span(self, register: int) -> int:
        """The number of elements that share a value of an array or a store."""
        return self.group if register in self.grouped else 1

    def shape(self, register: int, first: tuple[int, ...]) -> tuple[int, ...]:
        """Of an array or a store, from the shape of the leaf's first array."""
        return *first[:-1], first[-1] * self.span(0) // self.span(register)

    def dtype(self, register: int) -> np.dtype:
        dtypes = (*self.arrays, *(s.dtype for s in self.scalars), *(op.dtype for op in self.ops))
        return dtypes[register]

    @property
    def stored_dtypes(self) -> tuple[np.dtype, ...]:
        return tuple(self.dtype(store.register) for store in self.stores)

    @property
    def accumulators(self) -> list[Accumulator]:
        """One for each reduction. Booleans and 16-bit floats are carried as float32."""
        return [Accumulator(r.fold, carrier(self.dtype(r.register))) for r in self.reductions]

    @property
    def partials_rows(self) -> dict[Accumulator, list[int]]:
        """For each array of partial results, the reduction in each of its rows."""
        rows: dict[Accumulator, list[int]] = {}
        for number, accumulator in enumerate(self.accumulators):
            rows.setdefault(accumulator, []).append(number)
        return rows

    @property
    def in_memory(self) -> list[int]:
        """The registers that are loaded, and those that are stored."""
        return [*range(len(self.arrays)), *(store.register for store in self.stores)]

    def bytes_moved(self, elements: int) -> int:
        return sum(self.dtype(r).itemsize * elements // self.span(r) for r in self.in_memory)


Scalars = Sequence[jax.Array]
Columns = Sequence[Sequence[jax.Array]]
Places = frozenset[tuple[int, int]]  # Some arrays of `Columns`, each by its column and leaf.
Results = tuple[list[list[jax.Array]], list[jax.Array]]


class Executor(Protocol):
    """Runs a program over leaves.

    `arrays[i][leaf]` is array operand i. `scalars[i]` belongs to the i-th scalar that is not a
    constant, and holds one value, or one for each leaf. The results are
    `stored[i][leaf]`, and `partials[i][row, block]` for each entry of `program.partials_rows`,
    over the blocks of `tiling.first_blocks`.
    """

    def __call__(self, program: Program, scalars: Scalars, arrays: Columns) -> Results: ...


Table = tuple[str, bool]  # The name of a dtype, and whether the scalars differ by leaf.


def _table_of(scalar: Scalar) -> Table:
    return carrier(scalar.dtype).name, scalar.per_leaf


def pack(program: Program, scalars: Scalars) -> dict[Table, jax.Array]:
    entries: dict[Table, list[jax.Array]] = {}
    passed = (scalar for scalar in program.scalars if scalar.constant is None)
    for scalar, values in zip(passed, scalars, strict=True):
        dtype = carrier(scalar.dtype)
        entries.setdefault(_table_of(scalar), []).append(values.reshape(-1).astype(dtype))
    return {name: jnp.concatenate(table) for name, table in entries.items()}


def unpack(
    program: Program, tables: Mapping[Table, Any], leaf: jax.Array | int, leaves: int
) -> list[jax.Array]:
    """Every scalar of one leaf, in its carrier dtype. The tables are arrays or kernel refs."""
    values, offsets = [], dict.fromkeys(tables, 0)
    for scalar in program.scalars:
        dtype = carrier(scalar.dtype)
        if scalar.constant is not None:
            values.append(
                jnp.asarray(np.frombuffer(scalar.constant, scalar.dtype).astype(dtype)[0])
            )
            continue
        table = _table_of(scalar)
        values.append(tables[table][leaf + offsets[table] if scalar.per_leaf else offsets[table]])
        offsets[table] += leaves if scalar.per_leaf else 1
    return values
