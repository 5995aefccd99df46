"""Tells a transformation where it stands in an `optax.chain`, which only the stack records."""

import inspect


def has_later_link() -> bool:
    """Whether a chain will hand the updates of the running transformation to another link.

    False where that is unknown: on an optax that is built otherwise, and behind a mask, since
    later links may then be for other leaves.
    """
    frame = inspect.currentframe()
    while frame is not None:
        module = frame.f_globals.get("__name__")
        if module == "optax.transforms._masking":
            break
        if module == "optax.transforms._combining":
            links, done = (frame.f_locals.get(name) for name in ("state", "new_state"))
            if links is not None and done is not None and len(done) + 1 < len(links):
                return True
        frame = frame.f_back
    return False
