r"""One Mosaic GPU kernel over many leaves, with one copy of the maths.

The grid has one axis. Each leaf takes as many blocks as it needs, and no block crosses two leaves.
Here are leaves of 20,000 and 9,000 float32 elements in a norm's launch, with 8 tiles a block:

    leaf    |               0: 20,000                  |      1: 9,000      |
    block   |    0: 8,192   |    1: 8,192   | 2: 3,616 |  3: 8,192 | 4: 808 |
                                           /            \
    tile            |   1,024   |   1,024   |   1,024   |  544, ragged  |
                   /             \
    thread  | 0 | 1 | ... | 127 | 0 | 1 | ... | 127 |     each box is a vector of 4 elements

A block's 128 threads take its tiles in turn. In a whole tile each thread makes two accesses of 16
bytes to each array, and a warp's accesses are contiguous. A ragged tile goes element by element,
so no leaf is padded or copied. `tiling.choose` sets these sizes for each program.
"""

import functools
import itertools
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxfused._types import Ref
from jaxfused.internals import mosaic
from jaxfused.pallas import devices
from jaxfused.pallas.multi_tensor import memory, ops
from jaxfused.pallas.multi_tensor.program import (
    Columns,
    Function,
    Operation,
    Places,
    Program,
    Results,
    Scalars,
    Table,
    pack,
    unpack,
)
from jaxfused.pallas.multi_tensor.tiling import Tiling, choose, count_tiles, first_blocks

_GRID_AXIS = "jaxfused_block"  # It shares a namespace with the axes of the user's mesh.
# A thread keeps only what it read from elements that it alone writes, so it needs no barrier.
_PARAMS = plgpu.CompilerParams(
    lowering_semantics=plgpu.LoweringSemantics.Lane, unsafe_no_auto_barriers=True
)


def _columns(program: Program) -> list[int]:
    """The register of each buffer of a leaf: the arrays, then the stores that overwrite none."""
    fresh = (store.register for store in program.stores if store.overwrites is None)
    return [*range(len(program.arrays)), *fresh]


def _run_block(
    program: Program, tiling: Tiling, place: memory.Block, scalars: Sequence[jax.Array]
) -> list[jax.Array]:
    """Does one block's work and returns its reductions."""
    fresh = itertools.count(len(program.arrays))
    targets = [next(fresh) if s.overwrites is None else s.overwrites for s in program.stores]
    columns = _columns(program)
    spans = list(map(program.span, columns))
    first, count, addresses = place.start, place.elements, place.addresses
    spread = functools.partial(memory.spread, tiling=tiling)
    overrides: dict[Operation, Function] = {
        operation: functools.partial(memory.library_call, operation.library, tiling=tiling)
        for operation in ops.OPERATIONS.values()
        if operation.library
    }
    overrides[ops.GROUP_MAX] = lambda x: memory.group_max(x, program.group, tiling)
    folds = [ops.FOLDS[reduction.fold] for reduction in program.reductions]

    def identities() -> list[jax.Array]:
        return [spread(jnp.asarray(ops.identity(a).item(), a.dtype)) for a in program.accumulators]

    def run_tile(index: jax.Array, totals: list[jax.Array], ragged: bool) -> list[jax.Array]:
        window = memory.Window(index * tiling.tile, count if ragged else None)
        # Every load comes before any store, since a result may overwrite any operand.
        tiles = [
            memory.load(addresses[i], window, dtype, spans[i], tiling)
            for i, dtype in enumerate(program.arrays)
        ]

        def position(*scalars: jax.Array) -> jax.Array:
            index = memory.indices(first + window.start, tiling).astype(jnp.uint32)
            return ops.position(index, *scalars)

        here = overrides | {ops.POSITION: position}
        values, terms = ops.evaluate(program, tiles, list(map(spread, scalars)), here)
        for target, value in zip(targets, values, strict=True):
            assert value.dtype == program.dtype(columns[target]), "a store of the wrong width"
            if spans[target] > 1:
                memory.store_groups(addresses[target], window, spread(value), spans[target], tiling)
            else:
                memory.store(addresses[target], window, spread(value), tiling)
        if ragged and terms:
            inside = memory.indices(window.start, tiling) < count
            terms = [
                lax.select(inside, spread(term), identity)
                for term, identity in zip(terms, identities(), strict=True)
            ]
        return [f.pair(total, term) for f, total, term in zip(folds, totals, terms, strict=True)]

    in_vectors = (low for (low, _), span in zip(addresses, spans, strict=True) if span == 1)
    address_bits = functools.reduce(operator.or_, in_vectors, jnp.int32(0))
    whole, tiles = count_tiles(count, address_bits, tiling)
    totals = identities()
    totals = lax.fori_loop(jnp.int32(0), whole, functools.partial(run_tile, ragged=False), totals)
    totals = lax.fori_loop(whole, tiles, functools.partial(run_tile, ragged=True), totals)
    # With x64 on, a sum of int32 comes back as int64.
    return [f.along(total).astype(total.dtype) for f, total in zip(folds, totals, strict=True)]


@functools.lru_cache(maxsize=256)
def _lower(
    program: Program,
    tiling: Tiling,
    sizes: tuple[int, ...],
    tables: tuple[tuple[Table, int], ...],
    first: int,
    **context: bool,
) -> mosaic.Kernel:
    """The kernel's buffers: the tables, from `first` on each of `_columns`, and the partials."""
    blocks, leaves, registers = first_blocks(sizes, tiling)[-1], len(sizes), _columns(program)
    starts = range(first, first + leaves * len(registers), leaves)
    columns = [range(start, start + leaves) for start in starts]
    partials = range(starts.stop, starts.stop + len(program.partials_rows))
    strides_bytes = [tiling.block // program.span(r) * program.dtype(r).itemsize for r in registers]

    def multi_tensor(tables_gmem: dict[Table, Ref], _: Ref) -> None:
        mosaic.name_dumps("multi_tensor")
        block = lax.axis_index(_GRID_AXIS)
        if not program.stores:  # Backwards, so that the next pass starts on what L2 still holds.
            block = jnp.int32(blocks - 1) - block
        place = memory.locate(columns, strides_bytes, partials, sizes, block, tiling)
        if tiling.ahead:
            memory.prefetch(place, len(program.arrays), tiling)
        scalars = unpack(program, tables_gmem, place.leaf, leaves)
        totals = _run_block(program, tiling, place, scalars)
        for address, (kind, rows) in zip(place.shared, program.partials_rows.items(), strict=True):
            for row, number in enumerate(rows):
                assert totals[number].dtype == kind.dtype, "a store of the wrong width"
                memory.store_scalar(address, block + jnp.int32(row * blocks), totals[number])

    kernel = pl.kernel(
        multi_tensor,
        out_type=jax.ShapeDtypeStruct((1,), jnp.int32),  # Never written. It keeps the call alive.
        mesh=plgpu.Mesh(grid=(blocks,), grid_names=(_GRID_AXIS,)),
        compiler_params=_PARAMS,
    )
    types = {key: jax.ShapeDtypeStruct((size,), key[0]) for key, size in tables}
    # Later cards add no instruction that it uses, so one kernel serves all, and can be exported.
    lowered = mosaic.lower(kernel, types, devices.OLDEST, **context)
    if not context["for_export"] and (gpus := devices.gpus()):
        mosaic.compile_ahead(lowered, gpus[0])
    return lowered


def run(
    program: Program,
    scalars: Scalars,
    arrays: Columns,
    *,
    for_export: bool = False,
    padding: int = 0,
    aligned: Places = frozenset(),
) -> Results:
    """See `program.Executor`. A kernel for export is written so that an older JAX can load it.

    `padding` is a number of further buffers, which the kernel is passed and never reads. XLA
    copies an array that is a slice of a larger buffer, unless it is only read and is in `aligned`.
    """
    tiling, tables = choose(program), pack(program, scalars)
    sizes = tuple(x.size * program.span(0) for x in arrays[0])
    lengths = tuple((key, len(table)) for key, table in tables.items())
    context = {"x64": jax.enable_x64.value, "for_export": for_export}
    kernel = _lower(program, tiling, sizes, lengths, len(tables) + padding, **context)

    def types(register: int) -> list[jax.ShapeDtypeStruct]:
        shapes = (program.shape(register, x.shape) for x in arrays[0])
        return [jax.ShapeDtypeStruct(shape, program.dtype(register)) for shape in shapes]

    fresh = list(map(types, _columns(program)[len(arrays) :]))
    partials = [  # Few arrays, since XLA finishes each in a kernel of its own.
        jax.ShapeDtypeStruct((len(rows), first_blocks(sizes, tiling)[-1]), accumulator.dtype)
        for accumulator, rows in program.partials_rows.items()
    ]
    overwritten = [store.overwrites for store in program.stores if store.overwrites is not None]
    refs = tables, [arrays[-1][0]] * padding
    (fresh, partials), written = kernel.call(refs, arrays, (fresh, partials), overwritten, aligned)
    made, new = iter(fresh), dict(zip(overwritten, written, strict=True))
    return [next(made) if i is None else new[i] for _, i in program.stores], partials
