"""Address lookup, load, store and the exchange between threads, written in MLIR.

Plain Pallas cannot pick a buffer at run time without one copy of the kernel's body for each, and
has no masked access. An address crosses between these functions as two int32 words, because JAX
has no int64 unless x64 mode is on.
"""

import contextlib
import enum
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, scf, vector
from jaxlib.mlir.dialects import math as math_dialect

from jaxfused._types import PyTree
from jaxfused.internals import mosaic
from jaxfused.pallas.multi_tensor.tiling import ALIGNMENT_BYTES, THREADS, Tiling

Address = tuple[jax.Array, jax.Array]  # low word, high word
# Inside `inline_mgpu`, each array of an argument is a `FragmentedArray`: its thread's registers.
Fragments: TypeAlias = Any

_CACHE_LINE_BYTES = 128
_SCALAR = plgpu.Layout.WG_SPLAT(())
_WORD = plgpu.ShapeDtypeStruct((), jnp.int32, layout=_SCALAR)


# By the kind of dtype. The floats' maximum and minimum keep a NaN.
_FOLDS: dict[str, dict[str, Any]] = {
    "add": {"f": arith.addf, "i": arith.addi, "u": arith.addi},
    "max": {"f": arith.maximumf, "i": arith.maxsi, "u": arith.maxui},
    "min": {"f": arith.minimumf, "i": arith.minsi, "u": arith.minui},
}


class Access(enum.Enum):
    """How a thread moves a vector, of which each element has an index."""

    VECTOR = enum.auto()  # At once. The indices must be neighbours, and the first one aligned.
    EACH = enum.auto()  # Element by element.
    FIRST = enum.auto()  # The first element stands for all.


class Found(NamedTuple):
    """The leaf that owns a block."""

    leaf: jax.Array
    block: jax.Array  # Its number among the leaf's.
    facts: dict[str, jax.Array]
    addresses: list[Address]  # Of the leaf's buffer in each column.
    shared: list[Address]  # Of the buffers that belong to no leaf.


def layout(tiling: Tiling) -> Any:
    """Each thread holds vectors of `tiling.vector` elements, and a warp's follow one another."""
    return plgpu.Layout.WG_STRIDED((tiling.tile,), vec_size=tiling.vector)


def _int(value: int, bits: int = 32) -> ir.Value:
    return utils.c(value, ir.IntegerType.get_signless(bits))


def _below(a: ir.Value, b: ir.Value) -> ir.Value:
    return arith.cmpi(arith.CmpIPredicate.ult, a, b)


def _word(value: ir.Value) -> mgpu.FragmentedArray:
    return mgpu.FragmentedArray.splat(value, (), is_signed=True)


def _search(
    block: ir.Value,
    firsts: Sequence[int],
    leaves: range,
    types: Sequence[ir.Type],
    tip: Callable[[int], list[ir.Value]],
) -> list[ir.Value]:
    """`tip(leaf)` of the leaf that owns the block, found by a binary tree of branches.

    A search in a table made short blocks slower.
    """
    if len(leaves) == 1:
        return tip(leaves[0])
    half = len(leaves) // 2
    if_op: Any = scf.IfOp  # Its stubs describe the generated base class.
    branch = if_op(_below(block, _int(firsts[leaves[half]])), types, has_else=True)
    for region, part in (branch.then_block, leaves[:half]), (branch.else_block, leaves[half:]):
        with ir.InsertionPoint(region):
            scf.yield_(_search(block, firsts, part, types, tip))
    return list(branch.results)


def _address(value: ir.Value) -> tuple[mgpu.FragmentedArray, ...]:
    i32 = ir.IntegerType.get_signless(32)
    return tuple(_word(arith.trunci(i32, x)) for x in (value, arith.shrui(value, _int(32, 64))))


def _joined(address: Fragments) -> ir.Value:
    i64 = ir.IntegerType.get_signless(64)
    low, high = (arith.extui(i64, word.registers.item()) for word in address)
    return arith.ori(low, arith.shli(high, _int(32, 64)))


def locate(
    columns: Sequence[range],
    shared: Sequence[int],
    firsts: Sequence[int],
    facts: Mapping[str, Sequence[int]],
    block: jax.Array,
    tiling: Tiling,
) -> Found:
    """Buffers go by their numbers, as in `mosaic.addresses`. A column has one for each leaf.

    `firsts` has each leaf's first block, and each of `facts` has a number for each leaf.
    """
    pair, leaves = (_WORD, _WORD), range(len(columns[0]))
    buffers = max(columns[-1].stop, max(shared, default=0) + 1)
    # Addresses from fixed places stay in uniform registers. That takes longer to compile, and only
    # pays where instructions are the limit, as in the kernels that fetch ahead.
    in_tips = columns if tiling.ahead else ()

    @plgpu.inline_mgpu(
        arg_types=(_SCALAR,),
        return_type=(
            *(_WORD, _WORD, dict.fromkeys(facts, _WORD)),
            *([pair] * len(columns), [pair] * len(shared)),
        ),
    )
    def lookup(_: object, block_word: Fragments) -> Any:
        i32, i64 = ir.IntegerType.get_signless(32), ir.IntegerType.get_signless(64)
        number, table = block_word.registers.item(), mosaic.addresses(buffers)

        def entry(index: ir.Value | int) -> ir.Value:
            return llvm.load(i64, utils.getelementptr(table, [index], i64))

        def tip(leaf: int) -> list[ir.Value]:
            numbers = leaf, firsts[leaf], *(values[leaf] for values in facts.values())
            bases = [entry(column[leaf]) for column in in_tips]
            # With no side effect here, LLVM flattens the tree into one select for every leaf, which
            # ran 2 to 3 times slower.
            void, kinds = ir.Type.parse("!llvm.void"), ",".join("l" * len(bases))
            llvm.inline_asm(void, bases, f"// leaf {leaf}", kinds, has_side_effects=True)
            return [*map(_int, numbers), *bases]

        types = [i32] * (2 + len(facts)) + [i64] * len(in_tips)
        leaf, first, *rest = _search(number, firsts, leaves, types, tip)
        bases = rest[len(facts) :] or [entry(arith.addi(leaf, _int(x.start))) for x in columns]
        return (
            _word(leaf),
            _word(arith.subi(number, first)),
            dict(zip(facts, map(_word, rest), strict=False)),
            list(map(_address, bases)),
            [_address(entry(i)) for i in shared],
        )

    return Found._make(lookup(block))


def advance(
    addresses: Sequence[Address],
    steps: jax.Array,
    length: jax.Array,
    items: Sequence[tuple[np.dtype, int]],
) -> list[Address]:
    """Each address, `steps * length` elements on. `items` has its dtype and its span."""

    @plgpu.inline_mgpu(
        arg_types=_word_types(list(addresses), steps, length),
        return_type=[(_WORD, _WORD)] * len(items),
    )
    def move(_: object, addresses: Fragments, *words: Fragments) -> Any:
        i64 = ir.IntegerType.get_signless(64)
        steps, length = (arith.extui(i64, word.registers.item()) for word in words)

        def moved(address: Fragments, dtype: np.dtype, span: int) -> Any:
            stride = arith.muli(arith.divui(length, _int(span, 64)), _int(dtype.itemsize, 64))
            return _address(arith.addi(_joined(address), arith.muli(steps, stride)))

        return [moved(address, *item) for address, item in zip(addresses, items, strict=True)]

    return move(list(addresses), steps, length)


def thread() -> jax.Array:
    """This thread's number. Pallas takes a scalar to be the same in all, but never relies on it."""
    return plgpu.inline_mgpu(return_type=_WORD)(lambda _: _word(utils.thread_idx()))()


def _pointer(address: Fragments, index: ir.Value, element: ir.Type) -> ir.Value:
    base = llvm.inttoptr(ir.Type.parse("!llvm.ptr<1>"), _joined(address))
    return utils.getelementptr(base, [index], element)


def _elements(register: ir.Value) -> list[ir.Value]:
    (count,) = ir.VectorType(register.type).shape
    return [vector.extract(register, [], [i]) for i in range(count)]


def _alignment(dtype: np.dtype, tiling: Tiling) -> int:
    return min(tiling.vector * dtype.itemsize, ALIGNMENT_BYTES)


def _tile(registers: Sequence[ir.Value], dtype: np.dtype, tiling: Tiling) -> mgpu.FragmentedArray:
    return mosaic.fragmented(registers, layout(tiling), dtype)


def _tile_type(dtype: np.dtype, tiling: Tiling) -> Any:
    return plgpu.ShapeDtypeStruct((tiling.tile,), dtype, layout=layout(tiling))


def _word_types(*words: PyTree) -> Any:
    return jax.tree.map(lambda _: _SCALAR, words)


def load(
    address: Address, index: jax.Array, dtype: np.dtype, access: Access, tiling: Tiling
) -> jax.Array:
    """The elements at a tile of indices."""

    @plgpu.inline_mgpu(
        arg_types=(*_word_types(address), layout(tiling)), return_type=_tile_type(dtype, tiling)
    )
    def read(_: object, address: Fragments, index: Fragments) -> Any:
        element = utils.dtype_to_ir_type(dtype)
        vector_type = ir.VectorType.get((tiling.vector,), element)

        def read_vector(indices: ir.Value) -> ir.Value:
            pointers = (_pointer(address, i, element) for i in _elements(indices))
            if access is Access.VECTOR:
                return llvm.load(vector_type, next(pointers), alignment=_alignment(dtype, tiling))
            if access is Access.FIRST:
                return vector.broadcast(vector_type, llvm.load(element, next(pointers)))
            return vector.from_elements(vector_type, [llvm.load(element, p) for p in pointers])

        return _tile(list(map(read_vector, index.registers.flat)), dtype, tiling)

    return read(address, spread(index, tiling))


def prefetch(
    addresses: Sequence[Address], sizes_bytes: Sequence[int], following: jax.Array, tiling: Tiling
) -> None:
    """Has the L2 cache fetch a later block, if it is whole and among the `following` ones."""

    @plgpu.inline_mgpu(arg_types=_word_types(addresses, following))
    def ask(_: object, addresses: Fragments, following: Fragments) -> None:
        void, byte = ir.Type.parse("!llvm.void"), ir.IntegerType.get_signless(8)
        with utils.when(_below(_int(tiling.ahead), following.registers.item())):
            for address, size_bytes in zip(addresses, sizes_bytes, strict=True):
                for first in range(0, size_bytes, THREADS * _CACHE_LINE_BYTES):
                    mine = arith.muli(utils.thread_idx(), _int(_CACHE_LINE_BYTES))
                    with utils.when(_below(mine, _int(size_bytes - first))):
                        index = arith.addi(mine, _int(first + tiling.ahead * size_bytes))
                        line, text = [_pointer(address, index, byte)], "prefetch.global.L2 [$0];"
                        llvm.inline_asm(void, line, text, "l", has_side_effects=True)

    ask(addresses, following)


def store(
    address: Address,
    index: jax.Array,
    value: jax.Array,
    wanted: jax.Array | None,
    access: Access,
    tiling: Tiling,
) -> None:
    """Writes a tile at a tile of indices, or only the elements that are `wanted`."""
    alignment = _alignment(value.dtype, tiling) if access is Access.VECTOR else None
    tiles = [spread(x, tiling) for x in (index, value, wanted) if x is not None]

    @plgpu.inline_mgpu(arg_types=(*_word_types(address), *[layout(tiling)] * len(tiles)))
    def write(_: object, address: Fragments, *tiles: Fragments) -> None:
        if access is Access.FIRST:
            utils.warp_barrier()  # Other threads may have to read the old value.
        for indices, values, *flags in zip(*(x.registers.flat for x in tiles), strict=True):
            items = [values] if access is Access.VECTOR else _elements(values)
            for i, item in enumerate(items if access is Access.EACH else items[:1]):
                with utils.when(_elements(flags[0])[i]) if flags else contextlib.nullcontext():
                    pointer = _pointer(address, _elements(indices)[i], tiles[1].mlir_dtype)
                    llvm.store(item, pointer, alignment=alignment)

    write(address, *tiles)


def store_scalar(address: Address, index: jax.Array, value: jax.Array) -> None:
    """Writes a value that all threads have."""

    @plgpu.inline_mgpu(arg_types=_word_types(address, index, value))
    def write(_: object, address: Fragments, index: Fragments, value: Fragments) -> None:
        with utils.when(_below(utils.thread_idx(), _int(1))):
            pointer = _pointer(address, index.registers.item(), value.mlir_dtype)
            llvm.store(value.registers.item(), pointer)

    write(address, index, value)


def _exchanged(value: ir.Value, distance: int) -> ir.Value:
    """The value of the thread whose number differs in that bit. Mosaic GPU shuffles no float64."""
    bits = arith.bitcast(ir.IntegerType.get_signless(utils.bitwidth(value.type)), value)
    return arith.bitcast(value.type, utils.shfl_bfly(bits, distance))


def fold_neighbours(x: jax.Array, fold: str, count: int, tiling: Tiling) -> jax.Array:
    """Gives each element the fold of its group of `count`, which neighbouring threads hold."""
    dtype = x.dtype
    pair = _FOLDS[fold][dtype.kind]

    @plgpu.inline_mgpu(arg_types=(layout(tiling),), return_type=_tile_type(dtype, tiling))
    def call(_: object, tile: Fragments) -> Any:
        def of_vector(register: ir.Value) -> ir.Value:
            total = functools.reduce(pair, _elements(register))
            for level in range((count // tiling.vector).bit_length() - 1):
                total = pair(total, _exchanged(total, 2**level))
            return vector.broadcast(register.type, total)

        return _tile(list(map(of_vector, tile.registers.flat)), dtype, tiling)

    return call(spread(x, tiling))


def fold_vectors(x: jax.Array, fold: str, tiling: Tiling) -> jax.Array:
    """Gives each vector of a thread the fold of all that thread's vectors."""
    dtype = x.dtype

    @plgpu.inline_mgpu(arg_types=(layout(tiling),), return_type=_tile_type(dtype, tiling))
    def call(_: object, tile: Fragments) -> Any:
        total = functools.reduce(_FOLDS[fold][dtype.kind], tile.registers.flat)
        return _tile([total] * tile.registers.size, dtype, tiling)

    return call(spread(x, tiling))


def indices(start: jax.Array, steps: tuple[int, int], tiling: Tiling) -> jax.Array:
    """`start`, plus one step for each of a thread's vectors and the other for each element."""
    dtype, vectors = np.dtype(np.int32), range(tiling.tile // (THREADS * tiling.vector))

    @plgpu.inline_mgpu(arg_types=(_SCALAR,), return_type=_tile_type(dtype, tiling))
    def count(_: object, start: Fragments) -> Any:
        vector_type = ir.VectorType.get((tiling.vector,), utils.dtype_to_ir_type(dtype))

        def of_vector(number: int) -> ir.Value:
            offsets = (number * steps[0] + i * steps[1] for i in range(tiling.vector))
            elements = [arith.addi(start.registers.item(), _int(x)) for x in offsets]
            return vector.from_elements(vector_type, elements)

        return _tile(list(map(of_vector, vectors)), dtype, tiling)

    return count(start)


def library_call(name: str, *operands: jax.Array, tiling: Tiling) -> jax.Array:
    """An operation of MLIR's math dialect, on tiles."""
    dtype, function = operands[0].dtype, getattr(math_dialect, name)

    @plgpu.inline_mgpu(
        arg_types=(layout(tiling),) * len(operands), return_type=_tile_type(dtype, tiling)
    )
    def call(_: object, *tiles: Fragments) -> Any:
        return _tile(list(map(function, *(tile.registers.flat for tile in tiles))), dtype, tiling)

    return call(*(spread(x, tiling) for x in operands))


def assembly(
    *operands: jax.Array, code: tuple[str, int], dtype: np.dtype, tiling: Tiling
) -> jax.Array:
    """PTX on tiles, with the number of neighbours that it takes at once.

    Its operands are words of 32 bits: first the results, and then each tile's elements in turn.
    """
    text, count = code
    results = count * dtype.itemsize // 4

    @plgpu.inline_mgpu(
        arg_types=(layout(tiling),) * len(operands), return_type=_tile_type(dtype, tiling)
    )
    def call(_: object, *tiles: Fragments) -> Any:
        i32, runs = ir.IntegerType.get_signless(32), tiling.vector // count
        result_type = llvm.StructType.get_literal([i32] * results) if results > 1 else i32

        def words(register: ir.Value) -> np.ndarray:
            length = utils.bitwidth(register.type) // 32
            all_words = _elements(llvm.bitcast(ir.VectorType.get((length,), i32), register))
            return np.array(all_words, object).reshape(runs, -1)

        def of_words(given: list[ir.Value]) -> list[ir.Value]:
            kinds = ",".join(["=r"] * results + ["r"] * len(given))
            x: Any = llvm.inline_asm(result_type, given, text, kinds)
            return [llvm.extractvalue(i32, x, [i]) for i in range(results)] if results > 1 else [x]

        def of_vectors(*registers: ir.Value) -> ir.Value:
            made = [
                x for run in np.hstack(list(map(words, registers))) for x in of_words(list(run))
            ]
            joined = vector.from_elements(ir.VectorType.get((len(made),), i32), made)
            element = utils.dtype_to_ir_type(dtype)
            return llvm.bitcast(ir.VectorType.get((tiling.vector,), element), joined)

        return _tile(list(map(of_vectors, *(x.registers.flat for x in tiles))), dtype, tiling)

    return call(*(spread(x, tiling) for x in operands))


def spread(x: jax.Array, tiling: Tiling) -> jax.Array:
    """A scalar or a tile as a tile in `layout`; Pallas keeps uniform values in one register."""
    return plgpu.layout_cast(jnp.broadcast_to(x, (tiling.tile,)), layout(tiling))
