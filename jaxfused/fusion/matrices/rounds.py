"""Decides which device gets which matrices, and when.

In a round each device runs at most one batch. Rounds follow one another, so the costliest batch of
each is what counts.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxfused._trees import even_parts

# Of a batch's largest array. It takes a few times that. Larger batches fill a card more evenly,
# but where gradients come layer by layer, they hold several hundred MB more of them than optax.
_IN_ORDER_BYTES = 2**27
_AT_ONCE_BYTES = 2**29  # Twice that is no faster on an H200.
_STACK_BYTES = 2**30  # A stack up to this size is not cut, which would cost a copy of its results.


class Kind(NamedTuple):
    """Leaves whose matrices can share a batch. They are numbered through, leaf after leaf."""

    leaves: int
    stack: int  # The matrices in each leaf.
    cost: int  # Of one matrix.
    size_bytes: int  # Of one matrix.


class Part(NamedTuple):
    """Neighbouring devices get `each` of these matrices in turn. The last may get fewer."""

    kind: int
    matrices: range
    each: int

    @property
    def devices(self) -> int:
        return -(-len(self.matrices) // self.each)


Round = list[Part]


def _full_rounds(number: int, kind: Kind, devices: int, most_bytes: int) -> Iterator[Round]:
    """Those in which all devices get equal batches of one kind."""
    is_whole = devices == 1 and kind.stack * kind.size_bytes <= _STACK_BYTES
    unit = kind.stack if is_whole else 1
    if kind.stack > 1 and not is_whole:
        most_bytes = _AT_ONCE_BYTES
    units = list(range(kind.leaves * kind.stack // (devices * unit)))
    for some in even_parts(units, max(1, most_bytes // (unit * kind.size_bytes))) if units else ():
        start, each = some[0] * unit * devices, len(some) * unit
        yield [Part(number, range(start, start + each * devices), each)]


def _mixed_rounds(kinds: Sequence[Kind], devices: int) -> Iterator[Round]:
    """For what is left of each kind, which is fewer matrices than devices.

    The costliest go first, one to a device. The other devices get as many cheaper ones as take no
    longer, and are no larger to send.
    """
    totals = [kind.leaves * kind.stack for kind in kinds]
    left = {i: range(n - n % devices, n) for i, n in enumerate(totals) if n % devices}
    while left:
        numbers = sorted(left, key=lambda i: -kinds[i].cost)
        first, free, parts = kinds[numbers[0]], devices, list[Part]()
        for i in numbers:
            each = min(first.cost // kinds[i].cost, first.size_bytes // kinds[i].size_bytes)
            each = max(1, min(each, len(left[i])))
            if free:
                parts.append(Part(i, left[i][: free * each], each))
                left[i], free = left[i][free * each :], free - parts[-1].devices
        left = {i: rest for i, rest in left.items() if rest}
        yield parts


def plan(kinds: Sequence[Kind], devices: int, *, in_order: bool) -> list[Round]:
    """Rounds that hold each matrix once. `in_order` says that leaves may come one by one."""
    most_bytes = _IN_ORDER_BYTES if in_order else _AT_ONCE_BYTES
    full = (x for i, kind in enumerate(kinds) for x in _full_rounds(i, kind, devices, most_bytes))
    return [*full, *_mixed_rounds(kinds, devices)]


def team_size(parts: Sequence[Part], devices: int, shards: int) -> int:
    """The fewest devices that hold a round and all shards, if the others form equal teams."""
    busy = sum(part.devices for part in parts)
    return next(n for n in range(shards, devices + 1, shards) if n >= busy and devices % n == 0)


def leaves_of(part: Part, kind: Kind) -> range:
    """Among those of its kind."""
    return range(part.matrices.start // kind.stack, (part.matrices.stop - 1) // kind.stack + 1)
