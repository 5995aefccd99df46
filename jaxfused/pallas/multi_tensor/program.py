"""What a launch computes, as plain hashable data, and how its operands are passed."""

import dataclasses
import enum
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, Protocol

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


class Per(enum.IntEnum):
    """What a statistic has one value for. See `Grid`."""

    SEGMENT = 0
    ROW = 1  # Of each segment.
    COLUMN = 2


class Extent(NamedTuple):
    """One segment of a leaf. The rows of `interleaved` segments take turns in memory."""

    rows: int
    columns: int
    interleaved: int = 1

    def length(self, per: Per) -> int:
        """Of a statistic, in this segment."""
        return (1, self.rows, self.columns)[per]


@dataclasses.dataclass(frozen=True)
class Grid:
    """A launch's leaves. Each is `segments` matrices, such as layers or the members of a `vmap`.

    A leaf that needs no axes is one segment of one row. Only `in_strips` can it have more rows, and
    can a program tell rows or columns apart.
    """

    segments: int
    extents: tuple[Extent, ...]
    in_strips: bool = False

    @property
    def sizes(self) -> list[int]:
        return [self.segments * x.rows * x.columns for x in self.extents]


class Scalar(NamedTuple):
    """A value that many elements share: a constant, or an operand of the launch."""

    dtype: np.dtype
    constant: bytes | None = None  # Bytes, so that NaN equals itself and -0.0 differs from 0.0.
    per_leaf: bool = False
    per: Per = Per.SEGMENT


class Store(NamedTuple):
    """A register that is written to memory, over an array operand or to a fresh buffer."""

    register: int
    overwrites: int | None


class Reduction(NamedTuple):
    """A register whose elements are folded with "add", "max" or "min"."""

    register: int
    fold: str
    per: Per = Per.SEGMENT


class Accumulator(NamedTuple):
    """How reductions are carried. Those with one accumulator share an array of partial results."""

    fold: str
    dtype: np.dtype
    per: Per = Per.SEGMENT


@dataclasses.dataclass(frozen=True)
class Program:
    """The work on one element. Registers number the arrays, the scalars and the instructions.

    `p - 0.1 * g` loads p and g into registers 0 and 1, and has the constant in 2. Its instructions
    are `mul(2, 1)` and `sub(0, 3)`, and it stores register 4 over array 0.

    The arrays and stores in the registers `grouped` have one value for each `group` elements. The
    arrays in `stacked` hold several layers, of which the launch is told to work on one.
    """

    arrays: tuple[np.dtype, ...]
    scalars: tuple[Scalar, ...]
    instructions: tuple[Instruction, ...]
    stores: tuple[Store, ...]
    reductions: tuple[Reduction, ...]
    group: int = 1
    grouped: frozenset[int] = frozenset()
    stacked: frozenset[int] = frozenset()

    def span(self, register: int) -> int:
        """The number of elements that share a value of an array or a store."""
        return self.group if register in self.grouped else 1

    def dtype(self, register: int) -> np.dtype:
        scalars, results = (x.dtype for x in self.scalars), (x.dtype for x in self.instructions)
        return (*self.arrays, *scalars, *results)[register]

    @property
    def stored_dtypes(self) -> tuple[np.dtype, ...]:
        return tuple(self.dtype(store.register) for store in self.stores)

    @property
    def accumulators(self) -> list[Accumulator]:
        """One for each reduction. Booleans and 16-bit floats are carried as float32."""
        return [Accumulator(fold, carrier(self.dtype(r)), per) for r, fold, per in self.reductions]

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

    @property
    def buffers(self) -> list[int]:
        """The registers of a leaf's buffers: the arrays, then the stores that overwrite none."""
        fresh = (store.register for store in self.stores if store.overwrites is None)
        return [*range(len(self.arrays)), *fresh]

    def bytes_moved(self, elements: int) -> int:
        return sum(self.dtype(r).itemsize * elements // self.span(r) for r in self.in_memory)


Scalars = Sequence[jax.Array]
Columns = Sequence[Sequence[jax.Array]]  # A column has one operand's array for each leaf.
Places = frozenset[tuple[int, int]]  # Some arrays of `Columns`, each by its column and leaf.
Results = tuple[list[list[jax.Array]], list[jax.Array]]


class Executor(Protocol):
    """Runs a program over leaves.

    `arrays[i][leaf]` is array operand i. `scalars[i][segment]` belongs to the i-th scalar that is
    not a constant. It holds one value, or those of each leaf in turn. The results are
    `stored[i][leaf]`, in any shape, and `partials[i][row, segment]` for each entry of
    `program.partials_rows`, which holds each leaf's `tiling.partials_shape` in turn.

    If the program has stacks, the layer's number comes before the scalars, and a store over a stack
    gives the whole stack.
    """

    def __call__(
        self, program: Program, grid: Grid, scalars: Scalars, arrays: Columns
    ) -> Results: ...


class Table(NamedTuple):
    """Scalars that are passed in one array, so that XLA fills it in one kernel.

    Per-leaf scalars get tables of their own. XLA merges kernels that share an operand, and one
    kernel for all launches' tables would make the first launch wait for the last one's gradients.
    """

    dtype: str
    per_leaf: bool
    per: Per


LAYER = -1  # Among the numbers of the scalars, that of the layer's number. It has no register.


def places(program: Program, grid: Grid) -> tuple[dict[int, tuple[Table, int]], dict[Table, int]]:
    """Where each passed scalar starts, by its number; and each table's length for a segment."""
    starts, lengths = {}, dict[Table, int]()
    layer = [(LAYER, Scalar(np.dtype(np.int32)))] if program.stacked else []
    for number, (dtype, constant, per_leaf, per) in (*layer, *enumerate(program.scalars)):
        if constant is None:
            table = Table(carrier(dtype).name, per_leaf, per)
            starts[number] = table, lengths.setdefault(table, 0)
            lengths[table] += sum(x.length(per) for x in grid.extents) if per_leaf else 1
    return starts, lengths


def pack(program: Program, grid: Grid, scalars: Scalars) -> dict[Table, jax.Array]:
    """The tables, each flat, with one segment after another."""
    entries: dict[Table, list[jax.Array]] = {}
    for (table, _), values in zip(places(program, grid)[0].values(), scalars, strict=True):
        entries.setdefault(table, []).append(values.astype(table.dtype))
    return {table: jnp.concatenate(values, 1).ravel() for table, values in entries.items()}


def constant_of(scalar: Scalar) -> jax.Array:
    assert scalar.constant is not None
    value = np.frombuffer(scalar.constant, scalar.dtype).astype(carrier(scalar.dtype))
    return jnp.asarray(value[0])
