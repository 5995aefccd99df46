"""Cuts a launch's leaves into parts, so that early gradients do not wait for late ones.

One launch over a whole unrolled model would need all its gradients at once. In parts, XLA can
update the last layers, and free their gradients, while the backward pass goes on.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jaxfused.fusion.planning import shards
from jaxfused.fusion.planning.graph import MATRICES, Graph, Value
from jaxfused.fusion.planning.jobs import Job

# On one device. XLA's scheduler puts off whatever writes the most, in place or not, so a part
# should be no larger than a large leaf. AdamW's then takes 50 microseconds or more on an H200.
MOST_WAITING_BYTES = 2**25


class Arrival(NamedTuple):
    """When a program makes a value. Two are equal only for the results of one operation."""

    depth: int  # The longest chain of operations that leads to it.
    number: int
    is_stack: bool = False  # Whether a `scan` makes it, a layer at a time.


AT_THE_START = Arrival(0, 0)


class Cutter:
    """Knows when each value is there: a gradient, or what goes into and out of a matrix batch."""

    def __init__(self, graph: Graph, arrivals: Sequence[Arrival]) -> None:
        self._ready: dict[Value, Arrival] = dict(zip(graph.inputs, arrivals, strict=False))
        self._taken: dict[Value, Arrival] = {}
        for number, node in enumerate(graph.nodes):
            ready = self.latest(node.inputs)
            if node.name == MATRICES:
                ready = Arrival(ready.depth + 1, number)
                self._taken.update(dict.fromkeys(node.inputs, ready))
            self._ready.update(dict.fromkeys(node.outputs, ready))

    def latest(self, values: Iterable[Value]) -> Arrival:
        return max((self._ready.get(v, AT_THE_START) for v in values), default=AT_THE_START)

    def turn(self, job: Job) -> Arrival:
        """When a leaf's work can be done or, if it is for a batch, when that can."""
        takers = (self._taken[v] for v in job.stores if v in self._taken)
        return max(takers, default=self.latest([*job.arrays, *dict(job.scalars)]))

    def _waiting_bytes(self, job: Job) -> int:
        """Of what comes last or goes into a batch. The rest, such as moments, is there anyway."""
        waiting, last = [v for v in job.stores if v in self._taken], self.latest(job.arrays)
        waiting += (v for v in job.arrays if self.latest([v]) == last != AT_THE_START)
        most_bytes = max((v.size * v.dtype.itemsize for v in waiting), default=0)
        return most_bytes // shards.count(job.sharding)

    def _is_large_stack(self, job: Job) -> bool:
        """One launch for all stacks would be the peak of XLA's estimate of memory, in any schedule.

        XLA could then not tell whether a tied embedding's gradient is best made before the loop.
        """
        is_stack = job.stores and self.latest(job.arrays).is_stack
        return bool(is_stack) and self._waiting_bytes(job) > MOST_WAITING_BYTES

    def parts(self, work: list[Job]) -> list[list[Job]]:
        """Leaves that wait for the same thing, such as a global norm, stay together."""
        alone: list[list[int]] = []
        turns: dict[Arrival, list[int]] = {}
        for i, job in enumerate(work):
            if self._is_large_stack(job):
                alone.append([i])
            else:
                turns.setdefault(self.turn(job), []).append(i)
        parts: list[list[int]] = [[]]
        held_bytes = 0
        for _, numbers in sorted(turns.items()):
            waiting_bytes = sum(self._waiting_bytes(work[i]) for i in numbers)
            if held_bytes and waiting_bytes and held_bytes + waiting_bytes > MOST_WAITING_BYTES:
                parts.append([])
                held_bytes = 0
            parts[-1] += numbers
            held_bytes += waiting_bytes
        return [[work[i] for i in sorted(part)] for part in alone + parts if part]
