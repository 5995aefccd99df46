"""optax's optimizers on in-place GPU kernels. Only the names below are public."""

# ruff: noqa: F403, F405
import sys as _sys
import typing as _typing

__version__ = "0.1.0"

__all__ = [
    "DynamicScale",
    "NotFusedWarning",
    "adagrad",
    "adam",
    "adamw",
    "adan",
    "amsgrad",
    "clip_by_global_norm",
    "compact",
    "explain",
    "from_compact",
    "fuse",
    "fuse_fn",
    "global_norm",
    "lamb",
    "lion",
    "master_weights",
    "muon",
    "rmsprop",
    "scale_by_adam",
    "set_to_zero",
    "sgd",
    "skip_nonfinite",
    "step",
    "stochastic_rounding",
    "to_compact",
    "upgrade",
]


if _typing.TYPE_CHECKING:
    from jaxfused._public import *
else:

    def __getattr__(name: str) -> object:
        """The code loads at the first use, since `jax.extend` brings parts of Pallas with it."""
        if name not in __all__:
            theirs = not name.startswith("_") and hasattr(_sys.modules.get("optax"), name)
            hint = f". Use `optax.{name}`, which works with jaxfused." if theirs else ""
            raise AttributeError(f"module 'jaxfused' has no attribute {name!r}{hint}")
        from jaxfused import _public

        return globals().setdefault(name, getattr(_public, name))

    def __dir__() -> list[str]:
        return [*__all__, *(name for name in globals() if name.startswith("__"))]
