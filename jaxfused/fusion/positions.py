"""The scalars that turn an element's index in its shard into its position in the whole leaf.

`position = index + offset + sum(index // run * gap)`, with a term for each split axis but the first
of the array: after `run` elements of the shard, `gap` elements of other shards follow.
"""

import math
from collections.abc import Hashable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from jaxfused.fusion import shards

Shape = tuple[int, ...]


def count(shape: Shape, sharding: NamedSharding | None) -> int:
    """How many scalars a leaf needs."""
    if sharding is None or shards.count(sharding) == 1:
        return 0
    return 1 + 2 * sum(map(bool, shards.dimensions(sharding, len(shape))[1:]))


def _of_leaf(shape: Shape, sharding: NamedSharding) -> tuple[dict[Hashable, int], list[int]]:
    """How far the offset moves with each step along a mesh axis; and the runs and gaps."""
    mesh, splits = sharding.mesh.shape, shards.dimensions(sharding, len(shape))
    local = [n // math.prod(mesh[a] for a in axes) for n, axes in zip(shape, splits, strict=True)]
    steps, terms = {}, []
    for i, axes in enumerate(splits):
        stride = math.prod(shape[i + 1 :])
        for k, name in enumerate(axes):
            steps[name] = stride * local[i] * math.prod(mesh[a] for a in axes[k + 1 :])
        if i and axes:
            terms += [min(math.prod(local[i:]), 2**32 - 1), (shape[i] - local[i]) * stride]
    return steps, terms


def _words(numbers: Sequence[int]) -> np.ndarray:
    return np.array([n % 2**32 for n in numbers], np.uint32)


def scalars(
    shapes: Sequence[Shape],
    shardings: Sequence[NamedSharding],
    device: Mapping[Hashable, jax.Array],
) -> list[jax.Array]:
    """Vectors over the leaves, for the device that has these coordinates in the mesh."""
    steps, terms = zip(*map(_of_leaf, shapes, shardings), strict=True)
    moves = (x * _words([step.get(name, 0) for step in steps]) for name, x in device.items())
    columns = [jnp.asarray(_words(column)) for column in zip(*terms, strict=True)]
    return [sum(moves, jnp.uint32(0)), *columns]
