"""Splits a list into parts of even length."""

from collections.abc import Iterator
from typing import TypeVar

T = TypeVar("T")


def even_parts(items: list[T], most: int) -> Iterator[list[T]]:
    """As few parts as hold the items, in order, with at most `most` in each."""
    count = -(-len(items) // most)
    for i in range(count):
        yield items[i * len(items) // count : (i + 1) * len(items) // count]
