"""Tells a transformation where it stands in an `optax.chain`, which only the stack records."""

import inspect
from collections.abc import Mapping
from typing import Any

import optax


def _links(state: Any) -> list[Any]:
    return list(state.values() if isinstance(state, Mapping) else state)


def _is_masked(state: Any) -> bool:
    if type(state) is tuple:
        return all(map(_is_masked, state))
    return isinstance(state, optax.MaskedState | optax.PartitionState)


def has_later_link() -> bool:
    """Whether a chain will hand the updates of the running transformation to another link.

    False where that is unknown: on an optax that is built otherwise, and where both links have
    masks, since they may then be for different leaves.
    """
    frame, behind_mask = inspect.currentframe(), False
    while frame is not None:
        module = frame.f_globals.get("__name__")
        behind_mask |= module == "optax.transforms._masking"
        if module == "optax.transforms._combining":
            links, done = (frame.f_locals.get(name) for name in ("state", "new_state"))
            later = [] if links is None or done is None else _links(links)[len(done) + 1 :]
            if not all(behind_mask and _is_masked(state) for state in later):
                return True
        frame = frame.f_back
    return False
