"""Changes what an array's type says about a mesh, and leaves its values alone.

Inside `shard_map` a type names the axes along which the array varies. That was checked when the
function was traced, and Pallas refuses such types, so a plan runs on bare ones.
"""

from typing import Any

import jax
from jax._src import config
from jax.extend import core
from jax.interpreters import mlir

_retype_p = core.Primitive("jaxfused_retype")
_retype_p.def_abstract_eval(lambda _, *, aval: aval)
mlir.register_lowering(_retype_p, lambda ctx, x, *, aval: [x], cacheable=False)


def bare(aval: Any) -> Any:
    """The type of an array that is the same on every device of a `shard_map`."""
    mat = aval.manual_axis_type
    return aval if mat.empty else aval.update(manual_axis_type=type(mat)())


def _retype(x: Any, aval: Any) -> Any:
    return x if jax.typeof(x) == aval else _retype_p.bind(x, aval=aval)


def as_bare(x: Any) -> Any:
    return _retype(x, bare(jax.typeof(x)))


def placed_as(x: Any, aval: Any) -> Any:
    """`x` with the sharding and the varying axes of `aval`."""
    if aval.sharding.mesh.empty:
        return x
    own = jax.typeof(x)
    return _retype(x, own.update(sharding=aval.sharding, manual_axis_type=aval.manual_axis_type))


def unchecked() -> Any:
    """A context in which nothing is said to vary."""
    return config._check_vma(False)
