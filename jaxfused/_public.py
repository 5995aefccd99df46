"""Where each public name comes from."""

# ruff: noqa: F401
from jaxfused._api.adam_family import adam, adamw, adan, amsgrad, lamb, scale_by_adam
from jaxfused._api.gradients import clip_by_global_norm, global_norm, skip_nonfinite
from jaxfused._api.memory import (
    compact,
    from_compact,
    master_weights,
    stochastic_rounding,
    to_compact,
    upgrade,
)
from jaxfused._api.muon import muon
from jaxfused._api.other_optimizers import adagrad, lion, rmsprop, set_to_zero, sgd
from jaxfused._explain import explain
from jaxfused._warnings import NotFusedWarning
from jaxfused.fusion.tracing.function import fuse_fn
from jaxfused.fusion.tracing.transformation import fuse, step
from jaxfused.transforms.guard import DynamicScale
