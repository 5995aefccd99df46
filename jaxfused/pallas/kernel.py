"""The Pallas executor: one Mosaic GPU kernel over many leaves, with one copy of the maths."""

import functools
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxfused.pallas import memory, ops
from jaxfused.pallas.scalars import pack, unpack
from jaxfused.pallas.spec import Columns, Program, Results, Scalars
from jaxfused.pallas.tiling import Tiling, choose, count_tiles, first_blocks

_GRID_AXIS = "jaxfused_block"  # It shares a namespace with the axes of the user's mesh.
# A thread keeps only what it read from elements that it alone writes, so it needs no barrier.
_PARAMS = plgpu.CompilerParams(
    lowering_semantics=plgpu.LoweringSemantics.Lane, unsafe_no_auto_barriers=True
)


def _run_block(
    program: Program,
    tiling: Tiling,
    block: jax.Array,
    tables_gmem: Mapping[str, Any],
    columns_gmem: Sequence[Sequence[Any]],
) -> list[jax.Array]:
    """Does one block's work and returns its reductions. Columns are the arrays, then fresh ones."""
    fresh = iter(range(len(program.arrays), len(columns_gmem)))
    targets = [next(fresh) if s.overwrites is None else s.overwrites for s in program.stores]
    written = [column in targets for column in range(len(columns_gmem))]
    spans = [program.span(i) for i in range(len(program.arrays))]
    spans += [program.span(s.register) for s in program.stores if s.overwrites is None]
    place = memory.locate(columns_gmem, written, spans, block, tiling)
    leaf, first, count, addresses = place.leaf, place.start, place.elements, place.addresses
    if tiling.ahead:
        memory.prefetch(place, len(program.arrays), tiling)
    scalars = unpack(program, tables_gmem, leaf, len(columns_gmem[0]))
    spread = functools.partial(memory.spread, tiling=tiling)
    overrides: dict[str, ops.Function] = {
        primitive: functools.partial(memory.library_call, name, tiling=tiling)
        for primitive, name in ops.LIBRARY_CALLS.items()
    }
    overrides["group_max"] = functools.partial(memory.group_max, group=program.group, tiling=tiling)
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
        here = {"index": lambda: memory.indices(first + window.start, tiling).astype(jnp.uint32)}
        values, terms = ops.evaluate(program, tiles, list(map(spread, scalars)), overrides | here)
        for target, value in zip(targets, values, strict=True):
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
    return [fold.along(total) for fold, total in zip(folds, totals, strict=True)]


def _whole(arrays: Iterable[jax.Array]) -> list[jax.Array]:
    """Keeps XLA from making these slices of larger buffers.

    It would do so for an operand or a result even if the two are aliased. The kernel would then
    write into the operand's buffer, and the result would be garbage.
    """
    return lax.optimization_barrier(list(arrays))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _launch(program: Program, tiling: Tiling, scalars: Scalars, arrays: Columns) -> Results:
    blocks = first_blocks([x.size * program.span(0) for x in arrays[0]], tiling)[-1]
    overwritten = [s.overwrites for s in program.stores if s.overwrites is not None]
    refs = {i: [jax.new_ref(x) for x in _whole(arrays[i])] for i in overwritten}
    read_only = {i: list(column) for i, column in enumerate(arrays) if i not in refs}
    fresh_types = [
        [jax.ShapeDtypeStruct(program.shape(r, x.shape), program.dtype(r)) for x in arrays[0]]
        for r, overwrites in program.stores
        if overwrites is None
    ]
    partials_types = [  # Few arrays, since XLA finishes each in a kernel of its own.
        jax.ShapeDtypeStruct((len(rows), blocks), accumulator.dtype)
        for accumulator, rows in program.partials_rows.items()
    ]

    def multi_tensor(tables_gmem: Any, read_gmem: Any, fresh_gmem: Any, partials_gmem: Any) -> None:
        block = lax.axis_index(_GRID_AXIS)
        operands_gmem = [refs[i] if i in refs else read_gmem[i] for i in range(len(arrays))]
        totals = _run_block(program, tiling, block, tables_gmem, [*operands_gmem, *fresh_gmem])
        for ref, rows in zip(partials_gmem, program.partials_rows.values(), strict=True):
            for row, number in enumerate(rows):
                ref[row, block] = totals[number]

    # Not `plgpu.kernel`: on JAX 0.10 it cannot carry the refs that are written in place.
    fresh, partials = pl.kernel(
        multi_tensor,
        out_type=(fresh_types, partials_types),
        mesh=plgpu.Mesh(grid=(blocks,), grid_names=(_GRID_AXIS,)),
        compiler_params=_PARAMS,
    )(pack(program, scalars), read_only)
    unclaimed = iter(fresh)
    stored = [
        next(unclaimed) if s.overwrites is None else _whole(map(jax.freeze, refs[s.overwrites]))
        for s in program.stores
    ]
    return stored, partials


def run(program: Program, scalars: Scalars, arrays: Columns) -> Results:
    """See `spec.Executor`."""
    return _launch(program, choose(program), scalars, arrays)
