"""The `jnp` executor: a launch's contract without a GPU, for checking plans."""

import jax.numpy as jnp

from jaxfused.pallas import ops, tiling
from jaxfused.pallas.scalars import pack, unpack
from jaxfused.pallas.spec import Columns, Program, Results


def run(program: Program, scalars: Columns, arrays: Columns) -> Results:
    """See `spec.Executor`."""
    tables, block = pack(program, scalars), tiling.choose(program).block
    stored, partials = [], []
    for leaf, operands in enumerate(zip(*arrays, strict=True)):
        shape, padding = operands[0].shape, -operands[0].size % block
        uniform = [
            jnp.broadcast_to(x, shape) for x in unpack(program, tables, leaf, len(arrays[0]))
        ]
        values, terms = ops.evaluate(program, operands, uniform, {})
        stored.append(values)
        partials.append([jnp.pad(t.ravel(), (0, padding)).reshape(-1, block).sum(1) for t in terms])
    rows = [
        jnp.concatenate(row).astype(program.partials_dtype) for row in zip(*partials, strict=True)
    ]
    return [list(column) for column in zip(*stored, strict=True)], jnp.stack(rows) if rows else None
