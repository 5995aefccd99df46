"""One Mosaic GPU kernel over many leaves, with one copy of the maths.

The grid has one axis: the blocks of every leaf's first segment, then those of the second, and so
on. No block crosses a leaf or a segment. It finds its place, and works as `runs` or `strips` says.
"""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxfused._types import Ref
from jaxfused.internals import mosaic
from jaxfused.pallas import devices
from jaxfused.pallas.multi_tensor import memory, runs, shortcuts, strips, tile
from jaxfused.pallas.multi_tensor.memory import Address
from jaxfused.pallas.multi_tensor.program import (
    LAYER,
    Columns,
    Grid,
    Per,
    Places,
    Program,
    Results,
    Scalars,
    Table,
    constant_of,
    pack,
    places,
)
from jaxfused.pallas.multi_tensor.tiling import (
    Tiling,
    choose,
    first_blocks,
    first_partials,
    partials_types,
)

_GRID_AXIS = "jaxfused_block"  # It shares a namespace with the axes of the user's mesh.
# A thread keeps only what it read from elements that it alone writes, so it needs no barrier.
_PARAMS = plgpu.CompilerParams(
    lowering_semantics=plgpu.LoweringSemantics.Lane, unsafe_no_auto_barriers=True
)


def _moved(address: Address, steps: jax.Array | int, length: int, dtype: np.dtype) -> Address:
    return memory.advance([address], jnp.int32(steps), jnp.int32(length), [(dtype, 1)])[0]


def _scalars(
    program: Program,
    grid: Grid,
    tables: Mapping[Table, tuple[Ref, Address]],
    segment: jax.Array,
    leaf: jax.Array,
) -> Iterator[jax.Array | Address]:
    """See `tile.Block.scalars`."""
    starts, lengths = places(program, grid)
    for number, scalar in enumerate(program.scalars):
        if number not in starts:
            yield constant_of(scalar)
            continue
        table, start = starts[number]
        (ref, address), dtype = tables[table], np.dtype(table.dtype)
        if table.per is Per.SEGMENT:
            yield ref[segment * lengths[table] + start + (leaf if table.per_leaf else 0)]
        else:
            yield _moved(_moved(address, segment, lengths[table], dtype), 1, start, dtype)


def _in_layer(
    program: Program, grid: Grid, refs: Mapping[Table, Ref], found: memory.Found
) -> memory.Found:
    """Moves the addresses of the stacks to the launch's layer."""
    (table, start), stacked = places(program, grid)[0][LAYER], sorted(program.stacked)
    items = [(program.arrays[i], program.span(i)) for i in stacked]
    starts = [found.addresses[i] for i in stacked]
    moved = memory.advance(starts, refs[table][start], found.facts["layer size"], items)
    addresses = dict(enumerate(found.addresses)) | dict(zip(stacked, moved, strict=True))
    return found._replace(addresses=list(addresses.values()))


@functools.lru_cache(maxsize=256)
def _lower(
    program: Program, grid: Grid, tiling: Tiling, padding: int, **context: bool
) -> mosaic.Kernel:
    """The kernel's buffers: the tables, padding, each of `program.buffers`, and the partials."""
    lengths, walk = (
        dict(sorted(places(program, grid)[1].items())),
        strips if grid.in_strips else runs,
    )
    firsts, leaves, first = first_blocks(grid, tiling), len(grid.extents), len(lengths) + padding
    blocks = grid.segments * firsts[-1]
    starts = range(first, first + leaves * len(program.buffers), leaves)
    columns = [range(start, start + leaves) for start in starts]
    shared = [*range(len(lengths)), *range(starts.stop, starts.stop + len(program.partials_rows))]

    def multi_tensor(refs: dict[Table, Ref], _: Ref) -> None:
        mosaic.name_dumps("multi_tensor")
        number, segment = lax.axis_index(_GRID_AXIS), jnp.int32(0)
        if not program.stores:  # Backwards, so that the next pass starts on what L2 still holds.
            number = jnp.int32(blocks - 1) - number
        if grid.segments > 1:
            segment, number = (op(number, jnp.int32(firsts[-1])) for op in (lax.div, lax.rem))
        facts = walk.facts(program, grid, tiling)
        facts |= {"layer size": grid.sizes} if program.stacked else {}
        found = memory.locate(columns, shared, firsts, facts, number, tiling)
        found = _in_layer(program, grid, refs, found) if program.stacked else found
        addresses, partials = iter(found.shared), {}
        tables = {table: (refs[table], next(addresses)) for table in lengths}
        for address, (kind, rows) in zip(addresses, program.partials_rows.items(), strict=True):
            length = first_partials(grid, kind.per, tiling)[-1]
            for row, reduction in enumerate(rows):
                steps = segment + row * grid.segments
                partials[reduction] = _moved(address, steps, length, kind.dtype)
        scalars = dict(enumerate(_scalars(program, grid, tables, segment, found.leaf)))
        in_order = [partials[i] for i in sorted(partials)]
        walk.run(tile.Block(program, grid, tiling, segment, found, scalars, in_order), number)

    kernel = pl.kernel(
        multi_tensor,
        out_type=jax.ShapeDtypeStruct((1,), jnp.int32),  # Never written. It keeps the call alive.
        mesh=plgpu.Mesh(grid=(blocks,), grid_names=(_GRID_AXIS,)),
        compiler_params=_PARAMS,
    )
    types = {x: jax.ShapeDtypeStruct((grid.segments * n,), x.dtype) for x, n in lengths.items()}
    # Later cards add no instruction that it uses, so one kernel serves all, and can be exported.
    lowered = mosaic.lower(kernel, types, devices.OLDEST, **context)
    if not context["for_export"] and (gpus := devices.gpus()):
        mosaic.compile_ahead(lowered, gpus[0])
    return lowered


def run(
    program: Program,
    grid: Grid,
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
    tiling, tables = choose(program, grid), pack(program, grid, scalars)
    context = {"x64": jax.enable_x64.value, "for_export": for_export}
    kernel = _lower(
        shortcuts.taken(program) if tiling.ahead else program, grid, tiling, padding, **context
    )
    fresh = [
        [jax.ShapeDtypeStruct((n // program.span(r),), program.dtype(r)) for n in grid.sizes]
        for r in program.buffers[len(arrays) :]
    ]
    partials = [jax.ShapeDtypeStruct(*x) for x in partials_types(program, grid)]
    overwritten = [store.overwrites for store in program.stores if store.overwrites is not None]
    refs: Any = tables, [arrays[-1][0] for _ in range(padding)]
    (fresh, partials), written = kernel.call(refs, arrays, (fresh, partials), overwritten, aligned)
    made, new = iter(fresh), dict(zip(overwritten, written, strict=True))
    return [next(made) if i is None else new[i] for _, i in program.stores], partials
