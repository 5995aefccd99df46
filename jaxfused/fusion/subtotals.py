"""Finishes reductions in ordinary JAX, from the partial results of the launches' blocks."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxfused.fusion.classify import fold_of
from jaxfused.fusion.graph import Node
from jaxfused.fusion.plan import Launch
from jaxfused.pallas import ops, tiling
from jaxfused.pallas.spec import Accumulator, carrier


class Subtotal(NamedTuple):
    """One launch's share of a reduction: `row[run]`."""

    row: jax.Array
    run: int


def of_launch(
    launch: Launch, accumulator: Accumulator, numbers: Sequence[int], partials: jax.Array
) -> Iterator[tuple[Node, Subtotal]]:
    """Folds the blocks of each run of leaves that belong to the same reductions."""
    owners = list(zip(*(launch.reductions[i] for i in numbers), strict=True))
    starts = [i for i, owner in enumerate(owners) if i == 0 or owner != owners[i - 1]]
    blocks = partials[:, None]
    if len(starts) > 1:
        # With a mask, since a scatter-add on a GPU adds in whatever order its threads arrive.
        firsts = tiling.first_blocks(launch.sizes, tiling.choose(launch.program))
        edges = np.array([[firsts[i]] for i in (*starts, -1)], np.int32)
        block = jnp.arange(firsts[-1], dtype=jnp.int32)[None]
        inside = (block >= edges[:-1]) & (block < edges[1:])
        blocks = jnp.where(inside[None], blocks, ops.identity(accumulator))
    totals = ops.FOLDS[accumulator.fold].along(blocks, 2).astype(accumulator.dtype)
    for i, row in enumerate(totals):
        for run, start in enumerate(starts):
            yield owners[start][i], Subtotal(row, run)


def gather(subtotals: Sequence[Subtotal]) -> jax.Array:
    """The subtotals as one vector."""
    rows = {id(s.row): s.row for s in subtotals}
    offsets = dict(zip(rows, np.cumsum([0, *map(len, rows.values())]), strict=False))
    indices = [offsets[id(s.row)] + s.run for s in subtotals]
    joined = jnp.concatenate(list(rows.values()))
    return joined if indices == list(range(len(joined))) else joined[np.array(indices, np.int32)]


def finish(node: Node, subtotals: Sequence[Any], scalars: Sequence[Any]) -> jax.Array:
    """A reduction's result, from the values of its subtotals and of its scalar inputs."""
    dtype = node.outputs[0].dtype
    terms = [*subtotals, *(jnp.asarray(x, dtype).astype(carrier(dtype)) for x in scalars)]
    return functools.reduce(ops.FOLDS[fold_of(node)].pair, terms).astype(dtype)
