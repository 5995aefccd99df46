"""optax's optimizers on in-place GPU kernels. Only the names below are public."""

from jaxfused._optimizers import adam, adamw, clip_by_global_norm, global_norm, scale_by_adam
from jaxfused._warnings import NotFusedWarning
from jaxfused.fusion.explanation import explain
from jaxfused.fusion.function import fuse_fn
from jaxfused.fusion.transformation import fuse, step

__version__ = "0.1.0"

__all__ = [
    "NotFusedWarning",
    "adam",
    "adamw",
    "clip_by_global_norm",
    "explain",
    "fuse",
    "fuse_fn",
    "global_norm",
    "scale_by_adam",
    "step",
]
