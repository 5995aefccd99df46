"""Views a leaf as segments of rows and columns, so that a kernel can tell its statistics apart.

The axes of the columns come last, and those of the rows are neighbours. All others number the
segments. A statistic may vary along any of those, and along the rows or the columns, but not both:

    work on a leaf of shape (12, 768, 3072)     segments   rows   columns
    a norm of the whole leaf                    1          1      12 x 768 x 3,072
    a norm of each layer                        12         1      768 x 3,072
    Adafactor's means of rows and of columns    12         768    3,072
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Hashable, Iterable, Iterator, Set
from typing import NamedTuple

from jaxfused.pallas.multi_tensor import tiling
from jaxfused.pallas.multi_tensor.program import Extent, Per

Shape = tuple[int, ...]
# The axes along which a statistic varies, in terms that a reshape keeps: for each, the product of
# the axes before it and that times its own extent. Axis 1 of (12, 768, 3072) is (12, 9216).
Pattern = tuple[tuple[int, int], ...]

_LONGEST = 2**31 - 1  # A kernel counts rows, and the elements that a warp spans, in int32.
# Each number of segments takes a launch of its own. So a segment is one run only if there are as
# few as a model has layers, if it is this long, or if it is a member of a `vmap`.
_FEW_SEGMENTS, _LONG_RUN = 32, 2**16
# Idle threads and statistics may cost a share of the leaf, or what a launch of XLA's would.
_MOST_SLOTS, _FREE_SLOTS = 4, 2**22
_MOST_ENTRIES, _FREE_ENTRIES = 1 / 8, 2**14
_SLOTS = 1024  # The elements that a block could take in the time that it needs anyway.


def edges(shape: Shape) -> list[int]:
    """1, and the product of the first axis, of the first two, and so on."""
    return list(itertools.accumulate(shape, int.__mul__, initial=1))


def pattern(shape: Shape, axes: Iterable[int]) -> Pattern:
    """Of a statistic that varies along these axes. Neighbours count as one."""
    ends, merged = edges(shape), list[tuple[int, int]]()
    for axis in sorted(axis for axis in axes if shape[axis] > 1):
        low = merged.pop()[0] if merged and merged[-1][1] == ends[axis] else ends[axis]
        merged.append((low, ends[axis + 1]))
    return tuple(merged)


def coarsest(size: int, patterns: Iterable[Pattern]) -> Shape | None:
    """The shape with the fewest axes in which each pattern is a set of axes, if there is one."""
    ends = sorted({1, size, *(end for x in patterns for span in x for end in span)})
    pairs = list(itertools.pairwise(ends))
    return None if any(b % a for a, b in pairs) else tuple(b // a for a, b in pairs)


def varying(shape: Shape, of: Pattern) -> tuple[bool, ...]:
    """Which axes a pattern holds."""
    spans = itertools.pairwise(edges(shape))
    return tuple(any(low <= a < b <= high for low, high in of) for a, b in spans)


class Axis(NamedTuple):
    """An axis of a leaf, as one statistic sees it."""

    extent: int  # On one device.
    role: Per
    split: tuple[Hashable, ...]  # The axes of the mesh that share it.
    varies: bool


# The axes for which a kernel has entries of a statistic: the segments', and perhaps the rows' or
# the columns'. It may be the same along some of them, which XLA then broadcasts or folds.
Layout = tuple[Axis, ...]


def per(layout: Layout) -> Per:
    return max((axis.role for axis in layout), default=Per.SEGMENT)


@dataclasses.dataclass(frozen=True, eq=False)
class View:
    """Of one device's shard. Equal arguments of `choose` give the same object."""

    shape: Shape  # Of the whole leaf.
    segments: int
    extent: Extent
    layouts: dict[Pattern, Layout]

    @functools.cached_property
    def in_strips(self) -> bool:
        return self.extent.rows > 1 or any(map(per, self.layouts.values()))

    @property
    def _slots(self) -> int:
        """The elements that its threads could take."""
        if not self.in_strips:
            return self.segments * -(-self.extent.columns // _SLOTS) * _SLOTS
        bands, strips = tiling.count_pieces(self.extent, tiling.IN_STRIPS[True])
        blocks = -(-bands * strips // tiling.WARPS)
        return self.segments * max(self.extent.rows * strips * tiling.STRIP, blocks * _SLOTS)

    @property
    def _entries(self) -> int:
        """Of the longest array of partial results, which no table exceeds."""
        how = tiling.IN_STRIPS[True], self.in_strips
        shapes = (tiling.partials_shape(self.extent, per(x), *how) for x in self.layouts.values())
        return self.segments * max(map(math.prod, shapes), default=0)

    @functools.cached_property
    def tiles_well(self) -> bool:
        size = self.segments * self.extent.rows * self.extent.columns
        return (
            self._slots <= _MOST_SLOTS * size + _FREE_SLOTS
            and self._entries <= _MOST_ENTRIES * size + _FREE_ENTRIES
        )

    def rank(self, members: int) -> tuple[bool, int, int, int]:
        """The least is best."""
        is_usual = self.segments <= _FEW_SEGMENTS or members % self.segments == 0
        suits_runs = is_usual or self.extent.columns >= _LONG_RUN
        preference = 1 if self.in_strips else 0 if suits_runs else 2
        return not self.tiles_well, preference, self._entries, self._slots

    def is_possible(self, group: int) -> bool:
        rows, columns, interleaved = self.extent
        span = columns * interleaved * (tiling.IN_STRIPS[True].height if self.in_strips else 1)
        is_whole = self.segments == 1 and not self.in_strips
        return columns % group == 0 and (is_whole or max(span, self.segments * rows) <= _LONGEST)


def _roles(rank: int) -> Iterator[tuple[Per, ...]]:
    for first, stop, columns in itertools.combinations_with_replacement(range(rank), 3):
        if first < stop or first == columns:
            rows = [Per.ROW if first <= axis < stop else Per.SEGMENT for axis in range(columns)]
            yield *rows, *[Per.COLUMN] * (rank - columns)


Splits = tuple[tuple[tuple[Hashable, ...], int], ...]  # For each axis: mesh axes, and their size.


@functools.lru_cache(maxsize=4096)
def choose(
    shape: Shape, patterns: Set[Pattern], group: int, members: int = 1, splits: Splits = ()
) -> View | None:
    """The best view for statistics with these patterns, which must be sets of the shape's axes."""
    splits, views = splits or (((), 1),) * len(shape), []
    local = [n // ways for n, (_, ways) in zip(shape, splits, strict=True)]
    for roles in _roles(len(shape)) if any(patterns) else [(Per.COLUMN,) * len(shape)]:
        layouts = {}
        for x in patterns:
            axes = map(Axis, local, roles, (names for names, _ in splits), varying(shape, x))
            long = [axis for axis, n in zip(axes, shape, strict=True) if n > 1]
            told_apart = {axis.role for axis in long if axis.varies} | {Per.SEGMENT}
            if len(told_apart) < len(Per):
                layouts[x] = tuple(axis for axis in long if axis.role in told_apart)
        segments, rows, columns = (
            math.prod(n for n, own in zip(local, roles, strict=True) if own is role) for role in Per
        )
        after = roles.index(Per.ROW) + roles.count(Per.ROW) if Per.ROW in roles else len(shape)
        between = local[after : roles.index(Per.COLUMN)] if rows > 1 else []
        extent = Extent(rows, columns, math.prod(between))
        view = View(shape, segments, extent, layouts)
        if len(layouts) == len(patterns) and view.is_possible(group):
            views.append(view)
    return min(views, key=lambda view: view.rank(members), default=None)
