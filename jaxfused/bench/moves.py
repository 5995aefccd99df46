"""Counts the copies and transposes that XLA put in a compiled program."""

import collections
import math
import re
from collections.abc import Container

_MOVE = re.compile(r"= (\w+)\[([\d,]+)\]\S* (copy|transpose)\(")


def count(hlo: str, sizes: Container[int]) -> dict[str, int]:
    """By kind and dtype, those of arrays with one of these sizes, inside fusions too."""
    found = collections.Counter(
        f"{dtype} {kind}"
        for dtype, shape, kind in _MOVE.findall(hlo)
        if math.prod(map(int, shape.split(","))) in sizes
    )
    return dict(sorted(found.items()))
