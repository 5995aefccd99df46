"""The ways to run a step under a mesh. The mesh has one device, so they show their own cost."""

from collections.abc import Callable
from typing import Any, Literal

import jax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from jaxfused._types import Leaf, PyTree

Mode = Literal["auto", "explicit", "shard-map", "pmap"]

AXIS = "devices"


def _mesh(mode: Mode) -> jax.sharding.Mesh:
    kind = AxisType.Explicit if mode == "explicit" else AxisType.Auto
    return jax.make_mesh((1,), (AXIS,), (kind,), devices=jax.devices()[:1])


def _spec(x: Leaf) -> PartitionSpec:
    return PartitionSpec(AXIS) if x.ndim else PartitionSpec()


def place(tree: PyTree, mode: Mode | None) -> Any:
    """Arrays or their types, sharded along their first axis; for `pmap`, along a new one."""
    if mode is None:
        return tree
    mesh = _mesh(mode)

    def put(x: Leaf) -> Any:
        if isinstance(x, jax.Array):
            x = x[None] if mode == "pmap" else x
            return jax.device_put(x, NamedSharding(mesh, _spec(x)))
        x = x.update(shape=(1, *x.shape)) if mode == "pmap" else x
        return x.update(sharding=NamedSharding(mesh, _spec(x)))

    return jax.tree.map(put, tree)


def spread(fn: Callable[..., Any], args: PyTree, mode: Mode | None) -> Callable[..., Any]:
    """`fn`, whose result is like its first argument, for arguments from `place`."""
    if mode == "pmap":
        return jax.pmap(fn, AXIS, devices=jax.devices()[:1])
    if mode == "shard-map":
        specs = jax.tree.map(_spec, args)
        return jax.shard_map(fn, mesh=_mesh(mode), in_specs=specs, out_specs=specs[0])
    return fn
