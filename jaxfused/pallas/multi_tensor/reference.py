"""The kernel's results in `jnp`, block for block, so that plans can be tested without a GPU."""

import itertools
import math

import jax
import jax.numpy as jnp

from jaxfused._intrinsics import group_max, once, repeat
from jaxfused.pallas.multi_tensor import ops, tiling
from jaxfused.pallas.multi_tensor.program import (
    Accumulator,
    Columns,
    Program,
    Results,
    Scalars,
    pack,
    unpack,
)


def _by_block(term: jax.Array, accumulator: Accumulator, block: int) -> jax.Array:
    padding = (0, -term.size % block)
    padded = jnp.pad(term.ravel(), padding, constant_values=ops.identity(accumulator))
    blocks = padded.reshape(-1, block)
    totals = ops.FOLDS[accumulator.fold].along(blocks, 1).astype(term.dtype)
    if accumulator.fold == "add" or accumulator.dtype not in ops.FLOATS:
        return totals
    return jnp.where(jnp.isnan(blocks).any(1), jnp.nan, totals)  # A CPU's long maximum drops NaN.


def _overrides(shape: tuple[int, ...], group: int) -> ops.Overrides:
    def position(*scalars: jax.Array) -> jax.Array:
        return ops.position(jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape), *scalars)

    return {
        ops.GROUP_MAX: lambda x: repeat(group_max(x, group), group),
        ops.POSITION: position,
        ops.ONCE: once,
    }


def run(program: Program, scalars: Scalars, arrays: Columns) -> Results:
    """See `program.Executor`."""
    block, tables, stored, partials = tiling.choose(program).block, pack(program, scalars), [], []
    for leaf, operands in enumerate(zip(*arrays, strict=True)):
        spans = (program.span(i) for i in range(len(operands)))
        tiles = [repeat(x, n) if n > 1 else x for x, n in zip(operands, spans, strict=True)]
        shape = tiles[0].shape
        uniform = [
            jnp.broadcast_to(x, shape) for x in unpack(program, tables, leaf, len(arrays[0]))
        ]
        values, terms = ops.evaluate(program, tiles, uniform, _overrides(shape, program.group))
        spans = (program.span(store.register) for store in program.stores)
        stored.append([x[..., ::n] for x, n in zip(values, spans, strict=True)])
        partials.append(list(map(_by_block, terms, program.accumulators, itertools.repeat(block))))
    totals = [jnp.concatenate(row) for row in zip(*partials, strict=True)]
    return (
        [list(column) for column in zip(*stored, strict=True)],
        [jnp.stack([totals[i] for i in rows]) for rows in program.partials_rows.values()],
    )
