"""The kernel's results in `jnp`, block for block, so that plans can be tested without a GPU."""

from collections.abc import Iterator, Mapping

import jax
import jax.numpy as jnp

from jaxfused._intrinsics import group_max, once, repeat
from jaxfused.pallas.multi_tensor import ops, tiling
from jaxfused.pallas.multi_tensor.program import (
    Accumulator,
    Columns,
    Extent,
    Grid,
    Per,
    Program,
    Results,
    Scalars,
    Table,
    constant_of,
    pack,
    places,
)


def _fold(x: jax.Array, axis: int, count: int, accumulator: Accumulator) -> jax.Array:
    """Folds each `count` neighbours along an axis."""
    padding = [(0, -n % count if i == axis else 0) for i, n in enumerate(x.shape)]
    padded = jnp.pad(x, padding, constant_values=ops.identity(accumulator))
    parts = padded.reshape(*x.shape[:axis], -1, count, *x.shape[axis + 1 :])
    totals = ops.FOLDS[accumulator.fold].along(parts, axis + 1).astype(x.dtype)
    if accumulator.fold == "add" or accumulator.dtype not in ops.FLOATS:
        return totals
    # A CPU's long maximum drops NaN.
    return jnp.where(jnp.isnan(parts).any(axis + 1), jnp.nan, totals)


def _partials(term: jax.Array, kind: Accumulator, cut: tiling.Tiling, in_strips: bool) -> jax.Array:
    if not in_strips:
        term = _fold(term, 2, cut.block, kind)
    elif kind.per is Per.ROW:
        term = _fold(term, 2, tiling.STRIP, kind).mT
    elif kind.per is Per.COLUMN:
        term = _fold(term, 1, cut.height, kind)
    else:
        pieces = _fold(_fold(term, 2, tiling.STRIP, kind), 1, cut.height, kind)
        term = _fold(pieces.reshape(len(term), -1), 1, tiling.WARPS, kind)
    return term.reshape(len(term), -1)


def _matrices(x: jax.Array, extent: Extent) -> jax.Array:
    """A leaf by segment, row and column."""
    x = x.reshape(-1, extent.rows, extent.interleaved, extent.columns)
    return x.swapaxes(1, 2).reshape(-1, extent.rows, extent.columns)


def _flat(x: jax.Array, extent: Extent) -> jax.Array:
    return x.reshape(-1, extent.interleaved, *x.shape[1:]).swapaxes(1, 2).ravel()


def _scalars(
    program: Program, grid: Grid, tables: Mapping[Table, jax.Array], leaf: int
) -> Iterator[jax.Array]:
    """Each in its carrier dtype, and ready to broadcast against the leaf's `_matrices`."""
    starts, _ = places(program, grid)
    for number, scalar in enumerate(program.scalars):
        if number not in starts:
            yield constant_of(scalar)
            continue
        table, start = starts[number]
        start += tiling.first_entries(grid, table.per)[leaf] if table.per_leaf else 0
        stop = start + grid.extents[leaf].length(table.per)
        values = tables[table].reshape(grid.segments, -1)[:, start:stop]
        yield jnp.expand_dims(values, 1 if table.per is Per.COLUMN else 2)


def _overrides(index: jax.Array, group: int) -> ops.Overrides:
    return {
        ops.GROUP_MAX: lambda x: repeat(group_max(x, group), group),
        ops.POSITION: lambda *scalars: ops.position(index, *scalars),
        ops.ONCE: once,
    }


def _on_leaves(
    program: Program, grid: Grid, tables: Mapping[Table, jax.Array], arrays: Columns
) -> Results:
    cut, stored, partials = tiling.choose(program, grid), [], []
    for leaf, (extent, size) in enumerate(zip(grid.extents, grid.sizes, strict=True)):
        index = _matrices(jnp.arange(size, dtype=jnp.uint32), extent)
        tiles = [_matrices(repeat(x[leaf], program.span(i)), extent) for i, x in enumerate(arrays)]
        uniform = [jnp.broadcast_to(x, index.shape) for x in _scalars(program, grid, tables, leaf)]
        values, terms = ops.evaluate(program, tiles, uniform, _overrides(index, program.group))
        spans = (program.span(store.register) for store in program.stores)
        stored.append([_flat(x, extent)[::n] for x, n in zip(values, spans, strict=True)])
        pairs = zip(terms, program.accumulators, strict=True)
        partials.append([_partials(term, kind, cut, grid.in_strips) for term, kind in pairs])
    totals = [jnp.concatenate(row, 1) for row in zip(*partials, strict=True)]
    return (
        [list(column) for column in zip(*stored, strict=True)],
        [jnp.stack([totals[i] for i in rows]) for rows in program.partials_rows.values()],
    )


def run(program: Program, grid: Grid, scalars: Scalars, arrays: Columns) -> Results:
    """See `program.Executor`."""
    stacks = {
        i: [x.reshape(-1, n // program.span(i)) for x, n in zip(arrays[i], grid.sizes, strict=True)]
        for i in program.stacked
    }
    layer = scalars[0][0, 0] if stacks else None
    leaves = [[x[layer] for x in stacks[i]] if i in stacks else own for i, own in enumerate(arrays)]
    stored, partials = _on_leaves(program, grid, pack(program, grid, scalars), leaves)
    for (_, i), column in zip(program.stores, stored, strict=True):
        if i in stacks:
            column[:] = (x.at[layer].set(new) for x, new in zip(stacks[i], column, strict=True))
    return stored, partials
