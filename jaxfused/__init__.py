"""optax's optimizers on in-place GPU kernels. Only the names imported here are public."""

import typing as _typing

import optax as _optax

from jaxfused._explain import explain as explain
from jaxfused._warnings import NotFusedWarning as NotFusedWarning
from jaxfused.fusion import fuse as fuse
from jaxfused.fusion import fuse_fn as fuse_fn
from jaxfused.fusion import step as step
from jaxfused.transforms.adagrad import adagrad as adagrad
from jaxfused.transforms.adam import adam as adam
from jaxfused.transforms.adam import adamw as adamw
from jaxfused.transforms.adam import amsgrad as amsgrad
from jaxfused.transforms.adam import scale_by_adam as scale_by_adam
from jaxfused.transforms.adan import adan as adan
from jaxfused.transforms.average import average_weights as average_weights
from jaxfused.transforms.clipping import clip_by_global_norm as clip_by_global_norm
from jaxfused.transforms.clipping import global_norm as global_norm
from jaxfused.transforms.formats.compact import compact as compact
from jaxfused.transforms.formats.conversion import from_compact as from_compact
from jaxfused.transforms.formats.conversion import to_compact as to_compact
from jaxfused.transforms.formats.conversion import upgrade as upgrade
from jaxfused.transforms.formats.weights import master_weights as master_weights
from jaxfused.transforms.formats.weights import stochastic_rounding as stochastic_rounding
from jaxfused.transforms.guard import DynamicScale as DynamicScale
from jaxfused.transforms.guard import skip_nonfinite as skip_nonfinite
from jaxfused.transforms.lamb import lamb as lamb
from jaxfused.transforms.lion import lion as lion
from jaxfused.transforms.matrix.muon import muon as muon
from jaxfused.transforms.matrix.muon import scale_by_muon as scale_by_muon
from jaxfused.transforms.matrix.normuon import normuon as normuon
from jaxfused.transforms.matrix.soap import scale_by_soap as scale_by_soap
from jaxfused.transforms.matrix.soap import soap as soap
from jaxfused.transforms.rmsprop import rmsprop as rmsprop
from jaxfused.transforms.sgd import set_to_zero as set_to_zero
from jaxfused.transforms.sgd import sgd as sgd

__version__ = "0.1.0"

if not _typing.TYPE_CHECKING:  # A type checker would take any name for one of ours.
    __all__ = sorted(name for name, x in globals().items() if callable(x))

    def __getattr__(name: str) -> object:
        is_theirs = not name.startswith("_") and hasattr(_optax, name)
        hint = f". Use `optax.{name}`, which works with jaxfused." if is_theirs else ""
        raise AttributeError(f"module 'jaxfused' has no attribute {name!r}{hint}")
