"""Keeps traces for calls outside `jit`, where tracing takes far longer than the step."""

import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxfused import _trees
from jaxfused._types import Operand
from jaxfused.internals import jaxprs

Traced = Callable[..., Any]

_MOST_TRACES = 8
_EMPTY_CELL = types.CellType()


def _snapshot(x: Any) -> object:
    """A value that is equal for as long as a setting means the same. Raises if there is none."""
    if isinstance(x, type) or x is jnp.minimum or x is jnp.maximum:  # A schedule may hold these.
        return x
    if isinstance(x, types.FunctionType):
        module = x.__globals__.get("__name__", "")
        if module.startswith("optax.schedules."):  # These read nothing but their closure.
            cells = (cell for cell in x.__closure__ or () if cell != _EMPTY_CELL)
            return x, _snapshot([cell.cell_contents for cell in cells])
    if not callable(x):
        if x is None or isinstance(x, int | float | str | np.dtype | np.number):
            return x
        if isinstance(x, tuple | list | dict):
            return tuple(map(_snapshot, x.items() if isinstance(x, dict) else x))
    raise TypeError("An array, an object or a user's function can change unseen.")


class Memo:
    """The traces of one function, which must depend on nothing but its arguments and `settings`."""

    def __init__(self, *settings: object) -> None:
        self._settings = settings
        self._traces: dict[Hashable, Traced] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """Traces cannot be pickled, and an optimizer that is sent elsewhere needs none."""
        return Memo, self._settings

    def get(
        self,
        arrays: Sequence[Operand],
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
        key: Hashable
        try:
            key = skeleton.structure, kinds, how, _snapshot(self._settings), jaxprs.trace_context()
            found = self._traces.get(key)
        except (TypeError, ValueError):  # A setting or a node's static field cannot be compared.
            key = found = None
        if found is None:
            found = trace()
            if key is not None:
                if len(self._traces) >= _MOST_TRACES:
                    self._traces.clear()
                self._traces[key] = found
        return found
