"""Keeps traces for calls outside `jit`, where tracing takes far longer than the step."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np

from jaxfused import _trees
from jaxfused.internals import jaxprs

Traced = Callable[..., Any]

_MOST_TRACES = 8


def is_fixed(argument: Any) -> bool:
    """Whether a value can never change, as an array, a dict or a schedule's answer could."""
    if isinstance(argument, tuple):
        return all(map(is_fixed, argument))
    return argument is None or isinstance(argument, int | float | str | type | np.dtype | np.number)


class Memo:
    """The traces of one function, which must depend on nothing but its arguments."""

    def __init__(self) -> None:
        self._traces: dict[Any, Traced] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """Traces cannot be pickled, and an optimizer that is sent elsewhere needs none."""
        return Memo, ()

    def get(
        self,
        arrays: Sequence[Any],
        skeleton: _trees.Skeleton,
        how: Hashable,
        trace: Callable[[], Traced],
    ) -> Traced:
        """What `trace` gave for arguments of the same kind, or else what it gives now."""
        static = len(skeleton.leaves) > len(arrays)
        if static or jaxprs.is_staging() or any(isinstance(x, jax.core.Tracer) for x in arrays):
            return trace()
        first: dict[int, int] = {}  # An array that is passed twice is one input of the trace.
        kinds = tuple((jax.typeof(x), first.setdefault(id(x), i)) for i, x in enumerate(arrays))
        key = skeleton.structure, kinds, how, jaxprs.trace_context()
        try:
            found = self._traces.get(key)
        except (TypeError, ValueError):  # A node's static fields cannot be compared.
            return trace()
        if found is None:
            if len(self._traces) >= _MOST_TRACES:
                self._traces.clear()
            found = self._traces[key] = trace()
        return found
