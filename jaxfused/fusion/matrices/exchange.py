"""Brings a round's matrices whole to their devices, and the results back, in one collective each.

All of this runs on one device's shards. A piece is one device's shard of one matrix. A message is
the pieces that one device has for another, flat and padded to the round's longest.
"""

import dataclasses
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxfused.fusion.matrices.rounds import Part, team_size
from jaxfused.pallas.multi_tensor.tiling import BUFFER_ALIGNMENT_BYTES

Names = tuple[Hashable, ...]


class Piece(NamedTuple):
    shape: tuple[int, ...]
    splits: tuple[Names, ...]  # For each axis, the axes of the mesh that split it.

    @property
    def is_whole(self) -> bool:
        return not any(self.splits)

    def whole_shape(self, sizes: Mapping[Hashable, int]) -> tuple[int, ...]:
        ways = (math.prod(sizes[name] for name in names) for names in self.splits)
        return tuple(n * way for n, way in zip(self.shape, ways, strict=True))


def _padded(x: jax.Array, *shape: int) -> jax.Array:
    """With zeros after its first axes."""
    after = [n - own for n, own in zip(shape, x.shape, strict=False)] + [0] * (x.ndim - len(shape))
    return jnp.pad(x, [(0, n) for n in after])


def message_length(parts: Sequence[Part], pieces: Sequence[Piece], dtype: np.dtype) -> int:
    """It keeps each message aligned, so that kernels can read results where they arrive."""
    longest = max(x.each * math.prod(piece.shape) for x, piece in zip(parts, pieces, strict=True))
    return longest + -longest % (BUFFER_ALIGNMENT_BYTES // dtype.itemsize)


@dataclasses.dataclass(frozen=True)
class Team:
    """The devices that share a round. A device's rank counts along `copying`, then `splitting`.

    With few matrices the replicas form several teams, which all do the same. Their devices would
    be idle otherwise, and in one team each would receive a message from every idle one.
    """

    sizes: Mapping[Hashable, int]
    copying: Names  # Along these axes, devices hold the same pieces.
    splitting: Names
    parts: Sequence[Part]
    coordinates: Mapping[Hashable, jax.Array]

    @property
    def shards(self) -> int:
        return math.prod(self.sizes[name] for name in self.splitting)

    @property
    def _all(self) -> int:
        return self.shards * math.prod(self.sizes[name] for name in self.copying)

    @property
    def size(self) -> int:
        return team_size(self.parts, self._all, self.shards)

    @property
    def rank(self) -> jax.Array:
        rank = jnp.int32(0)
        for name in self.copying + self.splitting:
            rank = rank * self.sizes[name] + self.coordinates[name].astype(jnp.int32)
        return rank % self.size

    @property
    def part(self) -> jax.Array:
        """The number of this device's part, or that of the parts if it has none."""
        ends = np.cumsum([x.devices for x in self.parts], dtype=np.int32)
        return jnp.sum(ends <= self.rank, dtype=jnp.int32)

    def send(self, batches: Sequence[jax.Array], pieces: Sequence[Piece]) -> jax.Array:
        """From each part's pieces to this device's messages, one from each shard."""
        length = message_length(self.parts, pieces, batches[0].dtype)
        rows = (
            _padded(
                _padded(x, part.devices * part.each).reshape(part.devices, -1), part.devices, length
            )
            for part, x in zip(self.parts, batches, strict=True)
        )
        messages = _padded(jnp.concatenate(list(rows)), self.size)
        if pieces[0].is_whole:
            return lax.dynamic_index_in_dim(messages, self.rank)
        start = self.rank - self.rank % self.shards
        messages = lax.dynamic_slice_in_dim(messages, start, self.shards)
        return lax.all_to_all(messages, self.splitting, 0, 0, tiled=True)

    def send_back(self, messages: jax.Array, pieces: Sequence[Piece]) -> list[jax.Array]:
        """From this device's messages, one for each shard, to each part's pieces."""
        names = self.copying + self.splitting
        teams = np.arange(self._all).reshape(-1, self.size).tolist()
        groups = teams if len(teams) > 1 else None
        if pieces[0].is_whole:
            messages = lax.all_gather(messages, names, axis_index_groups=groups, tiled=True)
        else:
            messages = jnp.tile(messages, (self.size // self.shards, 1))
            messages = lax.all_to_all(messages, names, 0, 0, axis_index_groups=groups, tiled=True)
        batches, start = [], 0
        for part, piece in zip(self.parts, pieces, strict=True):
            own = messages[start : start + part.devices, : part.each * math.prod(piece.shape)]
            batches.append(own.reshape(-1, *piece.shape)[: len(part.matrices)])
            start += part.devices
        return batches

    def _layout(self, each: int, piece: Piece) -> tuple[list[int], list[int]]:
        """The shape of a part's messages, and the order of its axes in whole matrices."""
        names = () if piece.is_whole else self.splitting
        order = [len(names)]
        for axis, splits in enumerate(piece.splits, len(names) + 1):
            order += [*map(names.index, splits), axis]
        return [*(self.sizes[name] for name in names), each, *piece.shape], order

    def assemble(self, messages: jax.Array, each: int, piece: Piece) -> jax.Array:
        """A batch of whole matrices."""
        shape, order = self._layout(each, piece)
        pieces = messages[:, : each * math.prod(piece.shape)].reshape(shape)
        return pieces.transpose(order).reshape(each, *piece.whole_shape(self.sizes))

    def take_apart(self, batch: jax.Array, piece: Piece, length: int) -> jax.Array:
        """The inverse of `assemble`."""
        shape, order = self._layout(len(batch), piece)
        pieces = batch.reshape([shape[i] for i in order]).transpose(np.argsort(order).tolist())
        messages = pieces.reshape(1 if piece.is_whole else self.shards, -1)
        return _padded(messages, len(messages), length)
