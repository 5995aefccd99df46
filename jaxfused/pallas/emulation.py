"""The `jnp` executor: a launch's contract without a GPU, for checking plans."""

from collections.abc import Iterator
from itertools import repeat

import jax
import jax.numpy as jnp

from jaxfused.pallas import ops, tiling
from jaxfused.pallas.scalars import pack, unpack
from jaxfused.pallas.spec import Accumulator, Columns, Program, Results, Scalars


def _by_block(term: jax.Array, accumulator: Accumulator, block: int) -> jax.Array:
    padding = (0, -term.size % block)
    padded = jnp.pad(term.ravel(), padding, constant_values=ops.identity(accumulator))
    return ops.FOLDS[accumulator.fold].along(padded.reshape(-1, block), 1).astype(term.dtype)


def evaluate(
    program: Program, scalars: Scalars, arrays: Columns
) -> Iterator[tuple[list[jax.Array], list[jax.Array]]]:
    """For each whole leaf, what the program stores and what it reduces."""
    tables = pack(program, scalars)
    for leaf, operands in enumerate(zip(*arrays, strict=True)):
        shape = operands[0].shape
        uniform = [
            jnp.broadcast_to(x, shape) for x in unpack(program, tables, leaf, len(arrays[0]))
        ]
        yield ops.evaluate(program, operands, uniform, {})


def run(program: Program, scalars: Scalars, arrays: Columns) -> Results:
    """See `spec.Executor`."""
    block, stored, partials = tiling.choose(program).block, [], []
    for values, terms in evaluate(program, scalars, arrays):
        stored.append(values)
        partials.append(list(map(_by_block, terms, program.accumulators, repeat(block))))
    totals = [jnp.concatenate(row) for row in zip(*partials, strict=True)]
    return (
        [list(column) for column in zip(*stored, strict=True)],
        [jnp.stack([totals[i] for i in rows]) for rows in program.partials_rows.values()],
    )
