"""The package's warning class, and warnings that point at the user's own line."""

import inspect
import itertools
import warnings

_LIBRARIES = {"jaxfused", "jax", "optax", "flax", "equinox", "contextlib", "functools"}


class NotFusedWarning(UserWarning):
    """A step on a GPU runs, with the right result, on a slower route than it could.

    The message names the cause and the cure. `implementation="xla"` silences it.
    """


def warn(message: str, category: type[Warning] = NotFusedWarning) -> None:
    """Warns from the nearest frame outside the libraries, so that Python shows it once."""
    frame = inspect.currentframe()
    for level in itertools.count(1):
        if frame is None or frame.f_globals.get("__name__", "").split(".")[0] not in _LIBRARIES:
            return warnings.warn(message, category, stacklevel=level)
        frame = frame.f_back
