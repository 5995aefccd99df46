"""Disjoint sets, of objects that are compared by identity."""

from collections.abc import Hashable


class Regions:
    def __init__(self) -> None:
        self._parents: dict[Hashable, Hashable] = {}

    def of(self, item: Hashable) -> Hashable:
        while (parent := self._parents.get(item, item)) is not item:
            self._parents[item] = self._parents.get(parent, parent)  # Halves the path.
            item = self._parents[item]
        return item

    def join(self, a: Hashable, b: Hashable) -> None:
        self._parents[self.of(a)] = self.of(b)
