"""What a launch computes, as plain hashable data, and how its operands are passed."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np


def carrier(dtype: np.dtype) -> np.dtype:
    """The dtype in which a scalar is passed or a sum is kept: at least 32 bits, and exact."""
    if dtype.itemsize >= 4:
        return dtype
    return np.dtype(np.int32 if dtype.kind in "iu" else np.float32)


Function = Callable[..., jax.Array]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Operation:
    """See `ops.register`."""

    name: str
    accepts: Callable[[Sequence[np.dtype], np.dtype], bool]  # The operands' dtypes, the result's.
    function: Function | None
    library: str | None
    params: tuple[str, ...]
    widens: bool

    def __repr__(self) -> str:
        return self.name


class Instruction(NamedTuple):
    """An operation on earlier registers, whose result is the next register."""

    operation: Operation
    args: tuple[int, ...]
    dtype: np.dtype
    params: tuple[tuple[str, Hashable], ...] = ()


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
    """The work on one element. Registers number the arrays, the scalars and the instructions.

    `p - 0.1 * g` loads p and g into registers 0 and 1, and has the constant in 2. Its instructions
    are `mul(2, 1)` and `sub(0, 3)`, and it stores register 4 over array 0.

    The arrays and stores in the registers `grouped` have one value for each `group` elements.
    """

    arrays: tuple[np.dtype, ...]
    scalars: tuple[Scalar, ...]
    instructions: tuple[Instruction, ...]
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
        scalars, results = (x.dtype for x in self.scalars), (x.dtype for x in self.instructions)
        return (*self.arrays, *scalars, *results)[register]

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
Columns = Sequence[Sequence[jax.Array]]  # A column has one operand's array for each leaf.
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
    """A launch's scalars in a few tables, so that XLA fills each in one kernel.

    Per-leaf scalars get tables of their own. XLA merges kernels that share an operand, and one
    kernel for all launches' tables would make the first launch wait for the last one's gradients.
    """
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
