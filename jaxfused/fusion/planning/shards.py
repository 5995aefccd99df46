"""Decides which shard of each leaf a device's kernels work on.

Any choice gives the right values, since XLA moves an operand that lies elsewhere. The right choice
moves nothing.
"""

import collections
import dataclasses
import enum
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

from jaxfused._types import Aval
from jaxfused.fusion.planning.axes import is_reshape
from jaxfused.fusion.planning.graph import Graph, Kind, find_leaves


class Evidence(enum.IntEnum):
    """How sure a hint is."""

    WANTED = 0  # The array, or one that is tied to it, is to be sharded so afterwards.
    TIED = 1  # Elementwise work ties the array to one that is sharded so.
    STATED = 2  # The array is an argument of the program, or the result of a constraint.


class Hint(NamedTuple):
    """How XLA will shard an array on an Auto mesh, where its type does not say."""

    evidence: Evidence
    sharding: NamedSharding
    of_argument: bool = False


@dataclasses.dataclass(frozen=True)
class Placement:
    """The mesh of a function, with a hint or None for each of its inputs and outputs."""

    mesh: AbstractMesh
    hints: Sequence[Hint | None]


def axes_of(sharding: NamedSharding) -> tuple[Hashable, ...]:
    """The axes of the mesh along which devices hold different shards."""
    named = jax.tree.leaves(tuple(sharding.spec))
    return tuple(name for name, size in sharding.mesh.shape.items() if name in named and size > 1)


def dimensions(sharding: NamedSharding, rank: int) -> tuple[tuple[Hashable, ...], ...]:
    """For each dimension of an array, the axes that split it."""
    splitting, spec = axes_of(sharding), tuple(sharding.spec)
    spec += (None,) * (rank - len(spec))
    return tuple(tuple(a for a in jax.tree.leaves(axes) if a in splitting) for axes in spec)


def splits(sharding: NamedSharding, rank: int) -> tuple[tuple[tuple[Hashable, ...], int], ...]:
    """`dimensions`, each with its number of shards."""
    sizes = sharding.mesh.shape
    return tuple((axes, math.prod(sizes[a] for a in axes)) for axes in dimensions(sharding, rank))


def local_shape(shape: Sequence[int], sharding: NamedSharding | None) -> tuple[int, ...]:
    if sharding is None:
        return tuple(shape)
    return tuple(
        n // ways for n, (_, ways) in zip(shape, splits(sharding, len(shape)), strict=True)
    )


def spec_of(splits: Iterable[tuple[Hashable, ...]]) -> PartitionSpec:
    """The inverse of `dimensions`."""
    return PartitionSpec(*(axes or None for axes in splits))


def refined(
    splits: Sequence[tuple[Hashable, ...]],
    shape: Sequence[int],
    names: Iterable[Hashable],
    sizes: Mapping[Hashable, int],
) -> list[tuple[Hashable, ...]]:
    """`dimensions` with these axes too, each on the first dimension that it divides, if any."""
    splits = list(splits)
    for name in names:
        for i, (axes, n) in enumerate(zip(splits, shape, strict=True)):
            is_free = sizes[name] > 1 and all(name not in x for x in splits)
            if is_free and n % math.prod(sizes[x] for x in (*axes, name)) == 0:
                splits[i] = (*axes, name)
    return splits


def count(sharding: NamedSharding | None) -> int:
    """The number of different shards."""
    return math.prod(sharding.mesh.shape[name] for name in axes_of(sharding)) if sharding else 1


def strongest(hints: Iterable[Hint | None]) -> Hint | None:
    """That of a sharded argument, which should stay where it is.

    Of otherwise equal hints the finest wins, as in ZeRO: a slice is free, and a gather is not.
    """

    def strength(hint: Hint) -> tuple[bool, Evidence, int]:
        pieces = count(hint.sharding)
        return hint.of_argument and pieces > 1, hint.evidence, pieces

    return max(filter(None, hints), key=strength, default=None)


def open_axes(mesh: AbstractMesh) -> tuple[Hashable, ...]:
    """The axes that no `shard_map` or `pmap` has taken. XLA nests Auto ones in Explicit ones."""
    return *mesh.explicit_axes, *mesh.auto_axes


def is_left_to_xla(mesh: AbstractMesh) -> bool:
    """Whether XLA chooses shardings on this mesh that the types do not show."""
    kinds = zip(mesh.axis_types, mesh.axis_sizes, strict=True)
    return any(kind == AxisType.Auto and size > 1 for kind, size in kinds)


def hint_from(sharding: object, evidence: Evidence, *, of_argument: bool = False) -> Hint | None:
    """None unless the sharding is named, and settles every dimension."""
    if not isinstance(sharding, NamedSharding) or PartitionSpec.UNCONSTRAINED in sharding.spec:
        return None
    return Hint(evidence, sharding, of_argument)


def fitted(sharding: NamedSharding | None, aval: Aval, mesh: AbstractMesh) -> Any:
    """The sharding over the mesh's open axes, or None if it gives devices no equal shards."""
    typed = aval.sharding.spec
    if sharding is None or typed.unreduced or typed.reduced:
        return None
    if axes_of(sharding) and sharding.mesh.shape_tuple != mesh.shape_tuple:
        return None
    kept = open_axes(mesh)
    spec = [tuple(a for a in axes if a in kept) for axes in dimensions(sharding, aval.ndim)]
    ways = [math.prod(mesh.shape[a] for a in axes) for axes in spec]
    if any(n % way for n, way in zip(aval.shape, ways, strict=True)):
        return None
    return NamedSharding(mesh, spec_of(spec))


def assign(graph: Graph, placement: Placement) -> None:
    """Gives each array of the kernels its sharding, or hands all the work on its leaf to XLA."""
    leaves, hints = find_leaves(graph), collections.defaultdict(list)
    nodes = [node for node in graph.nodes if not node.on_xla]
    for value, hint in zip(graph.inputs + graph.outputs, placement.hints, strict=True):
        hints[leaves.find(value)].append(hint)
    for node in graph.nodes:
        if node.name == "sharding_constraint":
            (operand,), (result,), sharding = node.inputs, node.outputs, node.eqn.params["sharding"]
            hints[leaves.find(operand)].append(hint_from(sharding, Evidence.WANTED))
            hints[leaves.find(result)].append(hint_from(sharding, Evidence.STATED))
    chosen = {leaf: hint.sharding for leaf in hints if (hint := strongest(hints[leaf]))}
    by_hint, lost = placement.mesh.empty or is_left_to_xla(placement.mesh), set()
    known: dict[Hashable, Any] = {}
    arrays = [v for node in nodes for v in node.arrays if v not in graph.uniform]
    # What is reshaped in a kernel's registers goes by the leaf's buffers, which have one shape.
    reshaped = {leaves.find(node) for node in nodes if is_reshape(node)}
    buffers = {leaf: v for v in arrays if not v.is_mapped and (leaf := leaves.find(v)) in reshaped}
    for value in set(arrays):
        like = buffers.get(leaves.find(value), value)
        sharding = chosen.get(leaves.find(value)) if by_hint else like.aval.sharding
        if (sharding, like.aval) not in known:
            known[sharding, like.aval] = fitted(sharding, like.aval, placement.mesh)
        value.sharding = known[sharding, like.aval]
        if value.sharding is None:
            lost.add(leaves.find(value))
    for node in nodes:
        if leaves.find(node) in lost:
            node.kind = Kind.UNPLACED


Shape = tuple[int, ...]


def count_position_scalars(shape: Shape, sharding: NamedSharding | None) -> int:
    """How many `position_scalars` a leaf needs."""
    if sharding is None or count(sharding) == 1:
        return 0
    return 1 + 2 * sum(map(bool, dimensions(sharding, len(shape))[1:]))


def _position_terms(shape: Shape, sharding: NamedSharding) -> tuple[dict[Hashable, int], list[int]]:
    """How far the offset moves with each step along a mesh axis; and the runs and gaps."""
    mesh, local = sharding.mesh.shape, local_shape(shape, sharding)
    steps, terms = {}, []
    for i, axes in enumerate(dimensions(sharding, len(shape))):
        stride = math.prod(shape[i + 1 :])
        for k, name in enumerate(axes):
            steps[name] = stride * local[i] * math.prod(mesh[a] for a in axes[k + 1 :])
        if i and axes:
            terms += [min(math.prod(local[i:]), 2**32 - 1), (shape[i] - local[i]) * stride]
    return steps, terms


def _words(numbers: Sequence[int]) -> np.ndarray:
    return np.array([n % 2**32 for n in numbers], np.uint32)


def position_scalars(
    shapes: Sequence[Shape],
    shardings: Sequence[NamedSharding],
    device: Mapping[Hashable, jax.Array],
) -> list[jax.Array]:
    """What turns an index in a shard into a position in the whole leaf, as vectors over the leaves.

    `position = index + offset + sum(index // run * gap)`, with a term for each split axis but the
    first: after `run` elements of this shard come `gap` elements of others. The right half of a
    4 x 6 array has offset 3, run 3 and gap 3. `device` has this device's coordinates in the mesh.
    """
    steps, terms = zip(*map(_position_terms, shapes, shardings), strict=True)
    moves = (x * _words([step.get(name, 0) for step in steps]) for name, x in device.items())
    columns = [jnp.asarray(_words(column)) for column in zip(*terms, strict=True)]
    return [sum(moves, jnp.uint32(0)), *columns]
