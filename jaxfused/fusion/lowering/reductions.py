"""Finishes reductions in ordinary JAX, from the partial results of the launches' blocks."""

import functools
import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree
from jax.sharding import AbstractMesh, PartitionSpec

from jaxfused.fusion.lowering import tables
from jaxfused.fusion.lowering.launch import coordinates, on_shards, partials_spec
from jaxfused.fusion.planning import shards
from jaxfused.fusion.planning.classify import fold_of
from jaxfused.fusion.planning.graph import Node
from jaxfused.fusion.planning.plan import Launch
from jaxfused.fusion.planning.views import Layout
from jaxfused.pallas.multi_tensor import ops, tiling
from jaxfused.pallas.multi_tensor.program import Accumulator, Per, carrier

_COLLECTIVES = {"add": lax.psum, "max": lax.pmax, "min": lax.pmin}


class Subtotal(NamedTuple):
    """One launch's share of a reduction: `stack[run]`. See `tables`."""

    stack: jax.Array
    run: int


class _Stack(NamedTuple):
    """What is known of a stack of subtotals before it is computed."""

    owners: Sequence[Node]
    layout: Layout
    kind: tuple[str, np.dtype]  # Its fold, and its dtype.
    split: frozenset[Hashable]  # The axes of the mesh that its leaves are sharded along.

    @property
    def kept(self) -> set[Hashable]:
        return {name for axis in self.layout if axis.varies for name in axis.split}

    @property
    def reduced(self) -> frozenset[Hashable]:
        return self.split - self.kept


class _Type(NamedTuple):
    """Of a leaf's results. Neighbours of one type are finished together."""

    layouts: tuple[Layout, ...]  # One for each row of the partial results.
    split: frozenset[Hashable]  # The axes of the mesh that the leaf is sharded along.
    partials: tuple[int, int] | None  # Their shape, if they are for rows or columns.


class _Runs:
    """The runs of a launch: neighbouring leaves with the same reductions and the same replicas.

    A global norm has one run of all leaves. LAMB's norms have a run for each leaf.
    """

    def __init__(self, launch: Launch, accumulator: Accumulator) -> None:
        (fold, dtype, per), grid = accumulator, launch.grid
        cut, runs = tiling.choose(launch.program, grid), list[tuple[_Type, tuple[Node, ...]]]()
        firsts, self._edges = tiling.first_partials(grid, per, cut), []
        rows = (launch.reductions[i] for i in launch.program.partials_rows[accumulator])
        for leaf, totals in enumerate(zip(*rows, strict=True)):
            (owners, layouts), sharding = zip(*totals, strict=True), launch.shardings[leaf]
            split = frozenset(shards.axes_of(sharding) if sharding else ())
            shape = tiling.partials_shape(grid.extents[leaf], per, cut, grid.in_strips)
            run = _Type(layouts, split, None if per is Per.SEGMENT else shape), owners
            if per is not Per.SEGMENT or run not in runs[-1:]:
                runs.append(run)
                self._edges.append(firsts[leaf])
        self._edges.append(firsts[-1])
        self._accumulator, self._types, self.stacks = accumulator, list[tuple[_Type, int]](), []
        for kind, alike in itertools.groupby(runs, lambda run: run[0]):
            by_row = list(zip(*(owners for _, owners in alike), strict=True))
            self._types.append((kind, len(by_row[0])))
            for owners, layout in zip(by_row, kind.layouts, strict=True):
                self.stacks.append(_Stack(owners, layout, (fold, dtype), kind.split))

    def _along(self, x: jax.Array, axis: int) -> jax.Array:
        return ops.FOLDS[self._accumulator.fold].along(x, axis).astype(x.dtype)

    def _of_segments(self, partials: jax.Array) -> jax.Array:
        """`totals[row, segment, run]`, for runs of any lengths."""
        blocks, edges = partials[:, :, None], np.array(self._edges, np.int32)[:, None]
        if len(edges) > 2:
            # XLA would merge the folds that share a mask, and so tie their launches together.
            blocks, edges = lax.optimization_barrier((blocks, edges))
            # With a mask, since a scatter-add on a GPU adds in whatever order its threads arrive.
            block = jnp.arange(partials.shape[2], dtype=jnp.int32)[None]
            inside = (block >= edges[:-1]) & (block < edges[1:])
            blocks = jnp.where(inside[None, None], blocks, ops.identity(self._accumulator))
        return self._along(blocks, 3)

    def fold(self, partials: jax.Array) -> Iterator[jax.Array]:
        """This device's value of each of the `stacks`."""
        if self._accumulator.per is Per.SEGMENT:
            partials = self._of_segments(partials)
        stop = 0
        for (layouts, _, shape), count in self._types:
            first, stop = stop, stop + count
            if shape is None:
                totals = partials[:, :, first:stop, None]
            else:
                own = partials[:, :, self._edges[first] : self._edges[stop]]
                totals = self._along(own.reshape(*own.shape[:2], -1, *shape), 3)
            for row, layout in zip(totals, layouts, strict=True):
                yield tables.stack(row, layout, self._accumulator.fold)


def _collectives(stacks: Sequence[_Stack]) -> list[tuple[set[Hashable], list[int]]]:
    """The axes and the stacks of each all-reduce. None runs over an axis that its stacks keep."""
    found: list[tuple[set[Hashable], list[int]]] = []
    for i, stack in enumerate(stacks):
        if not stack.reduced:
            continue
        for axes, numbers in found:
            joined, others = axes | stack.reduced, [stacks[n] for n in numbers]
            if stack.kind == others[0].kind and not any(joined & x.kept for x in (stack, *others)):
                axes |= stack.reduced
                numbers.append(i)
                break
        else:
            found.append((set(stack.reduced), [i]))
    return found


def _over_devices(
    mesh: AbstractMesh, parts: Sequence[_Runs], partials: Sequence[jax.Array]
) -> Sequence[jax.Array]:
    """The stacks of all devices together."""
    stacks = [stack for runs in parts for stack in runs.stacks]
    names = [name for name in mesh.axis_names if any(name in x.reduced for x in stacks)]

    def combine(*operands: jax.Array) -> list[jax.Array]:
        positions = dict(zip(names, operands, strict=False))
        totals = list(itertools.chain(*map(_Runs.fold, parts, operands[len(names) :])))
        for axes, numbers in _collectives(stacks):
            kind, over = Accumulator(*stacks[numbers[0]].kind), [x for x in names if x in axes]
            for i in numbers:  # Of a shard's replicas, only the first counts.
                for name in (x for x in over if x not in stacks[i].reduced):
                    totals[i] = jnp.where(positions[name][0] == 0, totals[i], ops.identity(kind))
            joined, separate = ravel_pytree([totals[i] for i in numbers])
            combined = separate(_COLLECTIVES[kind.fold](joined, tuple(over)))
            for i, total in zip(numbers, combined, strict=True):
                totals[i] = total
        return totals

    specs = [*map(PartitionSpec, names), *[partials_spec(mesh)] * len(parts)]
    out_specs = [tables.spec(stack.layout) for stack in stacks]
    return on_shards(combine, mesh, [*coordinates(mesh, names), *partials], specs, out_specs)


def of_stage(
    launches: Sequence[Launch], partials: Sequence[jax.Array]
) -> Iterator[tuple[Node, Subtotal]]:
    """Folds the blocks of a stage's launches, whose arrays of partial results come in order."""
    parts = [_Runs(x, accumulator) for x in launches for accumulator in x.program.partials_rows]
    if parts and (sharding := launches[0].shardings[0]):
        totals = _over_devices(sharding.mesh.abstract_mesh, parts, partials)
    else:
        totals = list(itertools.chain(*map(_Runs.fold, parts, partials)))
    for stack, total in zip((x for runs in parts for x in runs.stacks), totals, strict=True):
        shaped = functools.cache(lambda shape, total=total: total.reshape(len(total), *shape))
        for run, owner in enumerate(stack.owners):
            yield owner, Subtotal(shaped(tables.squeezed(owner.outputs[0].aval.shape)), run)


def gather(subtotals: Sequence[Subtotal]) -> jax.Array:
    """Subtotals of one shape as one stack."""
    stacks = {id(s.stack): s.stack for s in subtotals}
    offsets = dict(zip(stacks, np.cumsum([0, *map(len, stacks.values())]), strict=False))
    indices = [offsets[id(s.stack)] + s.run for s in subtotals]
    joined = jnp.concatenate(list(stacks.values()))
    if indices == list(range(indices[0], indices[0] + len(indices))):
        return lax.slice_in_dim(joined, indices[0], indices[0] + len(indices))
    return joined[np.array(indices, np.int32)]


def finish(node: Node, subtotals: Sequence[Any], scalars: Sequence[Any]) -> jax.Array:
    """A reduction's result, without its axes of extent 1. So come its subtotals and its scalars."""
    dtype = node.outputs[0].dtype
    terms = [*subtotals, *(jnp.asarray(x, dtype).astype(carrier(dtype)) for x in scalars)]
    return functools.reduce(ops.FOLDS[fold_of(node)].pair, terms).astype(dtype)
