"""Runs the rounds of `each_matrix` on one device's shards."""

import collections
import functools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxfused._trees import even_parts
from jaxfused.fusion.matrices import exchange, primitive, rounds
from jaxfused.fusion.matrices.exchange import Names, Piece, Team
from jaxfused.fusion.matrices.primitive import BatchFunction, Work
from jaxfused.fusion.matrices.rounds import Part

# XLA vectorizes no loop around a concatenation of over ten arrays, which then takes twice as long.
_MOST_OPERANDS = 8
# Runs a function on a batch's arrays.
Call = Callable[[BatchFunction, list[jax.Array]], Sequence[jax.Array]]


class TeamAxes(NamedTuple):
    """See `exchange.Team`."""

    copying: Names
    splitting: Names


class Leaf(NamedTuple):
    """A leaf as one device has it. Equal ones are of one kind."""

    work: Work
    team: TeamAxes
    shapes: tuple[tuple[int, ...], ...]
    pieces: tuple[Piece, ...]
    dtypes: tuple[np.dtype, ...]
    result_dtypes: tuple[np.dtype, ...]  # Before the cast, so that no more bits travel than count.

    @property
    def stack(self) -> int:
        return self.work.count(self.shapes[0])

    @property
    def company(self) -> Hashable:
        """Equal for the kinds whose messages can go in one collective."""
        return self.team, self.dtypes, self.result_dtypes, tuple(x.is_whole for x in self.pieces)


class _Share(NamedTuple):
    """A round's part, with its leaves: the number of each, and which of its matrices."""

    part: Part
    leaf: Leaf
    members: list[tuple[int, range]]


def _rounds(
    leaves: Sequence[Leaf], sizes: Mapping[Hashable, int], in_order: bool
) -> Iterator[list[_Share]]:
    companies: dict[Hashable, dict[Leaf, list[int]]] = collections.defaultdict(dict)
    for number, leaf in enumerate(leaves):
        companies[leaf.company].setdefault(leaf, []).append(number)
    for company in companies.values():
        kinds, alike = list[rounds.Kind](), list(company.items())
        for leaf, numbers in alike:
            arrays = zip(leaf.pieces, leaf.dtypes, strict=True)
            size_bytes = max(math.prod(x.whole_shape(sizes)) * t.itemsize for x, t in arrays)
            kinds.append(rounds.Kind(len(numbers), leaf.stack, leaf.work.cost, size_bytes))
        devices = math.prod(sizes[name] for names in alike[0][0].team for name in names)
        for parts in rounds.plan(kinds, devices, in_order=in_order):
            yield [_share(part, kinds[part.kind], *alike[part.kind]) for part in parts]


def _share(part: Part, kind: rounds.Kind, leaf: Leaf, numbers: Sequence[int]) -> _Share:
    members = []
    for i in rounds.leaves_of(part, kind):
        start, stop = (x - i * kind.stack for x in (part.matrices.start, part.matrices.stop))
        members.append((numbers[i], range(max(start, 0), min(stop, kind.stack))))
    return _Share(part, leaf, members)


def _concatenate(stacks: list[jax.Array]) -> jax.Array:
    if len(stacks) <= _MOST_OPERANDS:
        return jnp.concatenate(stacks)
    # In one axis and then in two, or XLA would make one concatenation of them again.
    rest = stacks[0].shape[1:]
    flat = (jnp.concatenate(some, axis=None) for some in even_parts(stacks, _MOST_OPERANDS))
    return _concatenate([x.reshape(-1, *rest[-1:]) for x in flat]).reshape(-1, *rest)


def _on_team(
    team: Team, leaves: Sequence[Leaf], batches: Sequence[Sequence[jax.Array]], call: Call
) -> Iterator[Sequence[jax.Array]]:
    """From the pieces of each part's arrays to those of its results."""
    pieces, dtypes = list(zip(*(x.pieces for x in leaves), strict=True)), leaves[0].result_dtypes
    messages = list(map(team.send, zip(*batches, strict=True), pieces))
    lengths = list(map(functools.partial(exchange.message_length, team.parts), pieces, dtypes))

    def compute(part: Part, leaf: Leaf, *messages: jax.Array) -> list[jax.Array]:
        arrays = [
            team.assemble(x, part.each, y) for x, y in zip(messages, leaf.pieces, strict=True)
        ]
        return list(map(team.take_apart, call(leaf.work.fn, arrays), leaf.pieces, lengths))

    def idle(*messages: jax.Array) -> list[jax.Array]:
        return [
            jnp.zeros((len(x), n), t) for x, n, t in zip(messages, lengths, dtypes, strict=False)
        ]

    branches = [functools.partial(compute, *x) for x in zip(team.parts, leaves, strict=True)]
    if len(branches) == 1:  # A device without matrices then works on zeros, and takes no longer.
        results = branches[0](*messages)
    else:
        results = lax.switch(team.part, [*branches, idle], *messages)
    return zip(*map(team.send_back, results, pieces), strict=True)


def _written(start: int, old: jax.Array, part: jax.Array, axes: primitive.Axes) -> jax.Array:
    batch = lax.dynamic_update_slice_in_dim(primitive.to_batch(old, axes), part, start, 0)
    return primitive.from_batch(batch, old.shape, axes)


def run(
    leaves: Sequence[Leaf],
    arrays: Sequence[Sequence[jax.Array]],
    token: jax.Array,
    call: Call,
    sizes: Mapping[Hashable, int],
    coordinates: Mapping[Hashable, jax.Array],
    *,
    in_order: bool,
) -> list[jax.Array]:
    """The primitive's results. `coordinates` are this device's in a mesh of these `sizes`."""
    arrays = list(arrays)
    done: list[dict[int, Sequence[jax.Array]]] = [{} for _ in leaves]  # By their first matrix.

    def joined(share: _Share, given: Mapping[int, Any]) -> Iterator[jax.Array]:
        for i, axes in enumerate(share.leaf.work.batch_axes):
            stacks = ((primitive.to_batch(given[n][i], axes), some) for n, some in share.members)
            yield _concatenate([x[some.start : some.stop] for x, some in stacks])

    def parted(share: _Share, whole: Sequence[jax.Array], given: Mapping[int, Any]) -> Any:
        """Parts of a whole buffer, which the next kernel reads where they lie if it can."""
        ends, work = np.cumsum([len(some) for _, some in share.members]), share.leaf.work
        parts = zip(*(jnp.split(x, ends[:-1]) for x in whole), strict=True)
        for (number, some), own in zip(share.members, parts, strict=True):
            if work.is_spread:  # Such a state may be too large to hold twice.
                write = functools.partial(_written, some.start)
                own = tuple(map(write, given[number], own, work.batch_axes))
            yield (number, some.start), own

    # In the order of the tree, in which XLA will ask for the results.
    ordered = sorted(_rounds(leaves, sizes, in_order), key=lambda x: x[0].members[0][0])
    for shares in ordered:
        given = {number: arrays[number] for x in shares for number, _ in x.members}
        given, passed = lax.optimization_barrier((given, token))
        batches, first = [list(joined(x, given)) for x in shares], shares[0].leaf
        if any(first.team):
            team = Team(sizes, *first.team, [x.part for x in shares], coordinates)
            results = list(_on_team(team, [x.leaf for x in shares], batches, call))
        else:
            results = [call(first.work.fn, batches[0])]
        results, passed = lax.optimization_barrier((results, passed))
        parts = dict(x for pair in zip(shares, results, strict=True) for x in parted(*pair, given))
        if in_order or len(ordered) == 1:
            token = passed  # XLA drops what only one barrier uses, and may then follow gradients.
        else:
            parts, token = lax.optimization_barrier((parts, token))
        for (number, start), own in parts.items():
            if leaves[number].work.is_spread:
                arrays[number] = own
            else:
                done[number][start] = own
    finished = [token]
    for leaf, own, by_start in zip(leaves, arrays, done, strict=True):
        if by_start:
            columns = map(
                jnp.concatenate, zip(*(by_start[i] for i in sorted(by_start)), strict=True)
            )
            own = list(map(primitive.from_batch, columns, leaf.shapes, leaf.work.batch_axes))
        finished += (x.astype(dtype) for x, dtype in zip(own, leaf.work.dtypes, strict=True))
    return finished
