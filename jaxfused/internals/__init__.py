"""Every use of JAX's private behaviour. Each is tested on all supported versions of JAX."""

import functools
from collections.abc import Callable

import jax

from jaxfused._warnings import warn


def self_check(trial: Callable[[], bool], task: str, consequence: str) -> Callable[[], bool]:
    """A function that says whether this JAX passes a trial. It tries once, and warns if not."""

    @functools.cache
    def passes() -> bool:
        try:
            if trial():
                return True
            detail = ""
        except Exception as error:  # A private interface can change in any way.
            detail = f" ({type(error).__name__}: {error})"
        warn(f"jaxfused cannot {task} on JAX {jax.__version__}{detail}, so {consequence}")
        return False

    return passes
