"""Address lookup, load, store and the exchange between threads, written in MLIR.

Plain Pallas cannot pick a buffer at run time without one copy of the kernel's body for each, and
has no masked access. An address crosses between these functions as two int32 words, because JAX
has no int64 unless x64 mode is on.
"""

import functools
from collections.abc import Callable, Sequence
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
from jaxfused.pallas.multi_tensor.tiling import (
    ALIGNMENT_BYTES,
    THREADS,
    Tiling,
    first_blocks,
    last_count,
)

Address = tuple[jax.Array, jax.Array]  # low word, high word
# Inside `inline_mgpu`, each array of an argument is a `FragmentedArray`: its thread's registers.
Fragments: TypeAlias = Any

_CACHE_LINE_BYTES = 128
_SCALAR = plgpu.Layout.WG_SPLAT(())
_WORD = plgpu.ShapeDtypeStruct((), jnp.int32, layout=_SCALAR)


class Window(NamedTuple):
    """One tile of a block: its first element and, if it may be ragged, the block's end."""

    start: jax.Array
    end: jax.Array | None


class Block(NamedTuple):
    """Where a block works."""

    leaf: jax.Array
    start: jax.Array  # The index of its first element in the leaf, modulo 2^32.
    elements: jax.Array
    following: jax.Array  # The number of the leaf's blocks after it.
    addresses: list[Address]  # Where it starts in each column of buffers.
    shared: list[Address]  # Of the buffers that belong to no leaf.
    strides_bytes: Sequence[int]  # From one block to the next, in each column.


def layout(tiling: Tiling) -> Any:
    """Each thread holds runs of `tiling.vector` neighbours, and a warp's runs are contiguous."""
    return plgpu.Layout.WG_STRIDED((tiling.tile,), vec_size=tiling.vector)


def _int(value: int, bits: int = 32) -> ir.Value:
    return utils.c(value, ir.IntegerType.get_signless(bits))


def _below(a: ir.Value, b: ir.Value) -> ir.Value:
    return arith.cmpi(arith.CmpIPredicate.ult, a, b)


def _over(index: ir.Value, span: int) -> ir.Value:
    return arith.divui(index, _int(span)) if span > 1 else index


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


def locate(
    columns: Sequence[range],
    strides_bytes: Sequence[int],
    shared: range,
    sizes: Sequence[int],
    block: jax.Array,
    tiling: Tiling,
) -> Block:
    """A column has a buffer for each leaf, and `shared` follows them. See `mosaic.addresses`."""
    firsts, pair = first_blocks(sizes, tiling), (_WORD, _WORD)
    # Addresses from fixed places stay in uniform registers. That takes longer to compile, and only
    # pays where instructions are the limit, as in the kernels that fetch ahead.
    in_tips = columns if tiling.ahead else ()

    @plgpu.inline_mgpu(
        arg_types=(_SCALAR,),
        return_type=(*[_WORD] * 4, [pair] * len(columns), [pair] * len(shared)),
    )
    def lookup(_: object, block_word: Fragments) -> Any:
        i32, i64 = ir.IntegerType.get_signless(32), ir.IntegerType.get_signless(64)
        number, table = block_word.registers.item(), mosaic.addresses(shared.stop)

        def entry(index: ir.Value | int) -> ir.Value:
            return llvm.load(i64, utils.getelementptr(table, [index], i64))

        def tip(leaf: int) -> list[ir.Value]:
            facts = leaf, firsts[leaf], firsts[leaf + 1] - 1, last_count(sizes[leaf], tiling)
            bases = [entry(column[leaf]) for column in in_tips]
            # With no side effect here, LLVM flattens the tree into one select for every leaf, which
            # ran 2 to 3 times slower.
            void, kinds = ir.Type.parse("!llvm.void"), ",".join("l" * len(bases))
            llvm.inline_asm(void, bases, f"// leaf {leaf}", kinds, has_side_effects=True)
            return [*map(_int, facts), *bases]

        types = [i32] * 4 + [i64] * len(in_tips)
        leaf, first, last, tail, *bases = _search(number, firsts, range(len(sizes)), types, tip)
        bases = bases or [entry(arith.addi(leaf, _int(column.start))) for column in columns]
        count = arith.select(_below(number, last), _int(tiling.block), tail)
        within = arith.subi(number, first)
        addresses = [
            _address(arith.addi(base, arith.muli(arith.extui(i64, within), _int(stride, 64))))
            for base, stride in zip(bases, strides_bytes, strict=True)
        ]
        words = leaf, arith.muli(within, _int(tiling.block)), count, arith.subi(last, number)
        return *map(_word, words), addresses, [_address(entry(i)) for i in shared]

    return Block._make((*lookup(block), strides_bytes))


def _runs(start: Fragments, tiling: Tiling) -> list[ir.Value]:
    """The index, in its block, of each of this thread's runs in the tile at `start`."""
    mine = arith.addi(start.registers.item(), arith.muli(utils.thread_idx(), _int(tiling.vector)))
    return [arith.addi(mine, _int(i)) for i in range(0, tiling.tile, THREADS * tiling.vector)]


def _lanes(run: ir.Value, tiling: Tiling) -> list[ir.Value]:
    return [arith.addi(run, _int(i)) for i in range(tiling.vector)]


def _pointer(address: Fragments, index: ir.Value, element: ir.Type) -> ir.Value:
    i64 = ir.IntegerType.get_signless(64)
    low, high = (arith.extui(i64, word.registers.item()) for word in address)
    base = arith.ori(low, arith.shli(high, _int(32, 64)))
    return utils.getelementptr(llvm.inttoptr(ir.Type.parse("!llvm.ptr<1>"), base), [index], element)


def _alignment(dtype: np.dtype, tiling: Tiling) -> int:
    return min(tiling.vector * dtype.itemsize, ALIGNMENT_BYTES)


def _tile(registers: Sequence[ir.Value], dtype: np.dtype, tiling: Tiling) -> mgpu.FragmentedArray:
    return mosaic.fragmented(registers, layout(tiling), dtype)


def _tile_type(dtype: np.dtype, tiling: Tiling) -> Any:
    return plgpu.ShapeDtypeStruct((tiling.tile,), dtype, layout=layout(tiling))


def _word_types(*words: PyTree) -> Any:
    return jax.tree.map(lambda _: _SCALAR, words)


def load(address: Address, window: Window, dtype: np.dtype, span: int, tiling: Tiling) -> jax.Array:
    """A tile, with each value `span` times. Lanes past a ragged one's end repeat the last value."""

    @plgpu.inline_mgpu(
        arg_types=_word_types(address, window), return_type=_tile_type(dtype, tiling)
    )
    def read(_: object, address: Fragments, window: Fragments) -> Any:
        element = utils.dtype_to_ir_type(dtype)
        run_type = ir.VectorType.get((tiling.vector,), element)

        def read_one(index: ir.Value) -> ir.Value:
            if window.end is not None:
                index = arith.minui(index, arith.subi(window.end.registers.item(), _int(1)))
            return llvm.load(element, _pointer(address, _over(index, span), element))

        def read_run(run: ir.Value) -> ir.Value:
            if span > 1:
                return vector.broadcast(run_type, read_one(run))
            if window.end is None:
                pointer = _pointer(address, run, element)
                return llvm.load(run_type, pointer, alignment=_alignment(dtype, tiling))
            return vector.from_elements(run_type, list(map(read_one, _lanes(run, tiling))))

        return _tile([read_run(run) for run in _runs(window.start, tiling)], dtype, tiling)

    return read(address, window)


def prefetch(block: Block, columns: int, tiling: Tiling) -> None:
    """Has the L2 cache fetch a later block of the first columns, if the leaf holds all of it."""
    words, sizes_bytes = (block.addresses[:columns], block.following), block.strides_bytes[:columns]

    @plgpu.inline_mgpu(arg_types=_word_types(*words))
    def ask(_: object, addresses: Fragments, following: Fragments) -> None:
        void, byte = ir.Type.parse("!llvm.void"), ir.IntegerType.get_signless(8)
        mine = arith.muli(utils.thread_idx(), _int(_CACHE_LINE_BYTES))
        with utils.when(_below(_int(tiling.ahead), following.registers.item())):
            for address, size_bytes in zip(addresses, sizes_bytes, strict=True):
                with utils.when(_below(mine, _int(size_bytes))):
                    index = arith.addi(mine, _int(tiling.ahead * size_bytes))
                    line, text = [_pointer(address, index, byte)], "prefetch.global.L2 [$0];"
                    llvm.inline_asm(void, line, text, "l", has_side_effects=True)

    ask(*words)


def store(address: Address, window: Window, value: jax.Array, tiling: Tiling) -> None:
    """Writes a tile, but for the lanes past the end of a ragged one."""
    alignment = _alignment(value.dtype, tiling)

    @plgpu.inline_mgpu(arg_types=(*_word_types(address, window), layout(tiling)))
    def write(_: object, address: Fragments, window: Fragments, tile: Fragments) -> None:
        for run, register in zip(_runs(window.start, tiling), tile.registers.flat, strict=True):
            if window.end is None:
                llvm.store(register, _pointer(address, run, tile.mlir_dtype), alignment=alignment)
                continue
            for lane, index in enumerate(_lanes(run, tiling)):
                with utils.when(_below(index, window.end.registers.item())):
                    pointer = _pointer(address, index, tile.mlir_dtype)
                    llvm.store(vector.extract(register, [], [lane]), pointer)

    write(address, window, value)


def store_groups(
    address: Address, window: Window, value: jax.Array, group: int, tiling: Tiling
) -> None:
    """Writes the first lane of each group of a tile."""

    @plgpu.inline_mgpu(arg_types=(*_word_types(address, window), layout(tiling)))
    def write(_: object, address: Fragments, window: Fragments, tile: Fragments) -> None:
        utils.warp_barrier()  # The group's other threads must have read the old value.
        for run, register in zip(_runs(window.start, tiling), tile.registers.flat, strict=True):
            writes = _below(arith.remui(run, _int(group)), _int(1))
            if window.end is not None:
                writes = arith.andi(writes, _below(run, window.end.registers.item()))
            with utils.when(writes):
                pointer = _pointer(address, _over(run, group), tile.mlir_dtype)
                llvm.store(vector.extract(register, [], [0]), pointer)

    write(address, window, value)


def store_scalar(address: Address, index: jax.Array, value: jax.Array) -> None:
    """Writes a value that all threads have."""

    @plgpu.inline_mgpu(arg_types=_word_types(address, index, value))
    def write(_: object, address: Fragments, index: Fragments, value: Fragments) -> None:
        with utils.when(_below(utils.thread_idx(), _int(1))):
            pointer = _pointer(address, index.registers.item(), value.mlir_dtype)
            llvm.store(value.registers.item(), pointer)

    write(address, index, value)


def group_max(x: jax.Array, group: int, tiling: Tiling) -> jax.Array:
    """Gives each element the maximum of its group, which neighbouring threads hold."""
    dtype = x.dtype
    larger = {"f": arith.maximumf, "i": arith.maxsi, "u": arith.maxui}[dtype.kind]

    @plgpu.inline_mgpu(arg_types=(layout(tiling),), return_type=_tile_type(dtype, tiling))
    def call(_: object, tile: Fragments) -> Any:
        def of_run(run: ir.Value) -> ir.Value:
            lanes = (vector.extract(run, [], [lane]) for lane in range(tiling.vector))
            largest = functools.reduce(larger, lanes)
            for level in range((group // tiling.vector).bit_length() - 1):
                largest = larger(largest, utils.shfl_bfly(largest, 2**level))
            return vector.broadcast(run.type, largest)

        return _tile(list(map(of_run, tile.registers.flat)), dtype, tiling)

    return call(spread(x, tiling))


def indices(start: jax.Array, tiling: Tiling) -> jax.Array:
    """The index, in its block, of each element of the tile at `start`."""
    dtype = np.dtype(np.int32)

    @plgpu.inline_mgpu(arg_types=(_SCALAR,), return_type=_tile_type(dtype, tiling))
    def count(_: object, start: Fragments) -> Any:
        run_type = ir.VectorType.get((tiling.vector,), utils.dtype_to_ir_type(dtype))
        runs = [vector.from_elements(run_type, _lanes(r, tiling)) for r in _runs(start, tiling)]
        return _tile(runs, dtype, tiling)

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


def spread(x: jax.Array, tiling: Tiling) -> jax.Array:
    """A scalar or a tile as a tile in `layout`; Pallas keeps uniform values in one register."""
    return plgpu.layout_cast(jnp.broadcast_to(x, (tiling.tile,)), layout(tiling))
