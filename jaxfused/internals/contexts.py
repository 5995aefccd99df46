"""Leaves all of JAX's contexts for a while, so that a lowering rule can build a program of its own.

A new thread would start outside them too, but Python 3.12.0 to 3.12.2 start none once the main
thread has ended.
"""

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any

import jax
from jax._src.config import config_ext


@functools.cache
def _settings() -> list[Any]:
    """What JAX keeps for each thread: its options, the current trace, the mesh, the named axes."""
    modules = [module for name, module in sys.modules.copy().items() if name.startswith("jax._src")]
    values = (value for module in modules for value in list(vars(module).values()))
    return list({id(x): x for x in values if issubclass(type(x), config_ext.Config)}.values())


@contextlib.contextmanager
def top_level() -> Iterator[None]:
    """Inside, JAX is as at the start of a program, but for what `jax.config.update` has set."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(jax.transfer_guard("allow"))  # The runtime keeps its own copy of this.
        for setting in _settings():
            stack.callback(setting.set_local, setting.swap_local(config_ext.unset))
        with jax.no_tracing(False):
            yield
