"""Finishes reductions in ordinary JAX, from the partial results of the launches' blocks."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree
from jax.sharding import AbstractMesh, PartitionSpec

from jaxfused.fusion.lowering.launch import coordinates, on_shards, partials_spec
from jaxfused.fusion.planning import shards
from jaxfused.fusion.planning.classify import fold_of
from jaxfused.fusion.planning.graph import Node
from jaxfused.fusion.planning.plan import Launch
from jaxfused.pallas.multi_tensor import ops
from jaxfused.pallas.multi_tensor.program import Accumulator, carrier

_COLLECTIVES = {"add": lax.psum, "max": lax.pmax, "min": lax.pmin}


class Subtotal(NamedTuple):
    """One launch's share of a reduction: `row[run]`."""

    row: jax.Array
    run: int


class _Runs:
    """The runs of a launch: neighbouring leaves with the same reductions and the same replicas.

    A global norm has one run of all leaves. LAMB's norms have a run for each leaf.
    """

    def __init__(self, launch: Launch, accumulator: Accumulator) -> None:
        numbers = launch.program.partials_rows[accumulator]
        owners = zip(*(launch.reductions[i] for i in numbers), strict=True)
        axes = [shards.axes_of(sharding) if sharding else () for sharding in launch.shardings]
        leaves = list(zip(owners, axes, strict=True))
        starts = [i for i, leaf in enumerate(leaves) if i == 0 or leaf != leaves[i - 1]]
        firsts = launch.first_blocks
        self.accumulator = accumulator
        self.owners, self.axes = zip(*(leaves[i] for i in starts), strict=True)
        self._edges = np.array([[firsts[i]] for i in (*starts, -1)], np.int32)

    def fold(self, partials: jax.Array) -> jax.Array:
        """This device's `totals[row, run]`."""
        blocks, edges = partials[:, None], self._edges
        if len(self.owners) > 1:
            # XLA would merge the folds that share a mask, and so tie their launches together.
            blocks, edges = lax.optimization_barrier((blocks, edges))
            # With a mask, since a scatter-add on a GPU adds in whatever order its threads arrive.
            block = jnp.arange(partials.shape[1], dtype=jnp.int32)[None]
            inside = (block >= edges[:-1]) & (block < edges[1:])
            blocks = jnp.where(inside[None], blocks, ops.identity(self.accumulator))
        return ops.FOLDS[self.accumulator.fold].along(blocks, 2).astype(self.accumulator.dtype)


def _over_devices(
    mesh: AbstractMesh, parts: Sequence[_Runs], partials: Sequence[jax.Array]
) -> Sequence[jax.Array]:
    """The totals of all devices, with one all-reduce for each accumulator."""
    used = {name for runs in parts for axes in runs.axes for name in axes}
    names = tuple(name for name in mesh.axis_names if name in used)

    def combine(*operands: jax.Array) -> list[jax.Array]:
        positions, totals = operands[: len(names)], []
        for runs, blocks in zip(parts, operands[len(names) :], strict=True):
            counts = jnp.ones(len(runs.axes), bool)  # Of a shard's replicas, only the first does.
            for name, position in zip(names, positions, strict=True):
                counts &= (position == 0) | np.array([name in axes for axes in runs.axes])
            totals.append(
                jnp.where(counts[None], runs.fold(blocks), ops.identity(runs.accumulator))
            )
        for accumulator in dict.fromkeys(runs.accumulator for runs in parts if names):
            chosen = [i for i, runs in enumerate(parts) if runs.accumulator == accumulator]
            joined, separate = ravel_pytree([totals[i] for i in chosen])
            combined = _COLLECTIVES[accumulator.fold](joined, names)
            for i, total in zip(chosen, separate(combined), strict=True):
                totals[i] = total
        return totals

    positions = coordinates(mesh, names)
    specs = [*map(PartitionSpec, names), *[partials_spec(mesh)] * len(parts)]
    return on_shards(combine, mesh, [*positions, *partials], specs, [PartitionSpec()] * len(parts))


def of_stage(
    launches: Sequence[Launch], partials: Sequence[jax.Array]
) -> Iterator[tuple[Node, Subtotal]]:
    """Folds the blocks of a stage's launches, whose arrays of partial results come in order."""
    parts = [_Runs(x, accumulator) for x in launches for accumulator in x.program.partials_rows]
    if parts and (sharding := launches[0].shardings[0]):
        totals = _over_devices(sharding.mesh.abstract_mesh, parts, partials)
    else:
        totals = list(map(_Runs.fold, parts, partials))
    for runs, rows in zip(parts, totals, strict=True):
        for i, row in enumerate(rows):
            for run, owners in enumerate(runs.owners):
                yield owners[i], Subtotal(row, run)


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
