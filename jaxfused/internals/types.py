"""Reads and changes the parts of an array's type that JAX has no public way to.

Inside `shard_map` a type names the axes along which the array varies. That was checked when the
function was traced, and Pallas refuses such types, so a plan runs on bare ones.
"""

import contextlib
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax._src import config
from jax._src.core import get_axis_env
from jax.extend import core
from jax.interpreters import batching, mlir
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jaxfused._types import Aval, Operand

_retype_p = core.Primitive("jaxfused_retype")
_retype_p.def_abstract_eval(lambda _, *, aval: aval)
mlir.register_lowering(_retype_p, lambda ctx, x, *, aval: [x], cacheable=False)


def _retype_stack(operands: Sequence[Operand], dims: Sequence[int], *, aval: Aval) -> Any:
    assert tuple(dims) == (0,), "a plan maps only the first axis of its stacks"
    sharding = aval.sharding.update(spec=PartitionSpec(None, *aval.sharding.spec))
    return _retype(operands[0], aval.update(shape=operands[0].shape, sharding=sharding)), 0


batching.primitive_batchers[_retype_p] = _retype_stack


def on_mesh(aval: Aval, mesh: AbstractMesh) -> Aval:
    """A type from inside or outside `auto_axes`, where the mesh's axes are of another kind."""
    if mesh.empty or aval.sharding.mesh.empty or aval.sharding.mesh == mesh:
        return aval
    return aval.update(sharding=NamedSharding(mesh, aval.sharding.spec))


def mesh_of(avals: Iterable[Aval]) -> AbstractMesh:
    """The first that a type names, or else the current one."""
    meshes = (aval.sharding.mesh for aval in avals)
    return next((mesh for mesh in meshes if not mesh.empty), jax.sharding.get_abstract_mesh())


def bare(aval: Aval) -> Aval:
    """The type of an array that is the same on every device of a `shard_map`."""
    mat = aval.manual_axis_type
    return aval if mat.empty else aval.update(manual_axis_type=type(mat)())


def _retype(x: Operand, aval: Aval) -> Operand:
    return x if jax.typeof(x) == aval else _retype_p.bind(x, aval=aval)


def as_bare(x: Operand) -> Operand:
    return _retype(x, bare(jax.typeof(x)))


def placed_as(x: Operand, aval: Aval) -> Operand:
    """`x` with the sharding and the varying axes of `aval`."""
    if aval.sharding.mesh.empty:
        return x
    own = jax.typeof(x)
    return _retype(x, own.update(sharding=aval.sharding, manual_axis_type=aval.manual_axis_type))


def unchecked() -> contextlib.AbstractContextManager[object]:
    """A context in which nothing is said to vary."""
    return config._check_vma(False)


def varying(x: Operand) -> frozenset[Hashable]:
    """The axes of a `shard_map` along which devices may hold different values."""
    return jax.typeof(x).manual_axis_type.varying


def layout(x: Operand) -> Hashable:
    """All of a type but its dtype and its mesh."""
    aval = jax.typeof(x)
    return aval.shape, aval.weak_type, aval.sharding.spec, aval.manual_axis_type


def weakly_typed(x: Operand, dtype: np.dtype) -> jax.Array:
    return lax.convert_element_type_p.bind(x, new_dtype=dtype, weak_type=True, sharding=None)


def mapped_axes() -> frozenset[Hashable]:
    """The Explicit axes that split the members of the `vmap`s around. No type inside has them."""
    return get_axis_env().explicit_mesh_axis_names
