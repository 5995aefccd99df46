"""Spreads the state of each matrix over a mesh, as far as its shape allows."""

from collections.abc import Sequence

import jax
from jax import lax
from jax.sharding import Mesh, NamedSharding

from jaxfused._types import Leaf
from jaxfused.fusion.planning import shards
from jaxfused.internals import types


def _sharding(leaf: Leaf) -> NamedSharding:
    """An array's own, which has the devices, or else as much as the type says."""
    own = None if isinstance(leaf, jax.core.Tracer) else getattr(leaf, "sharding", None)
    if isinstance(own, NamedSharding):
        return own
    aval = jax.typeof(leaf)
    return NamedSharding(types.mesh_of([aval]), aval.sharding.spec)


def for_each_matrix(leaf: Leaf, batch_axes: Sequence[int], value: jax.Array) -> jax.Array:
    """A stack that has `value` for each of a leaf's matrices.

    It is split as the leaf's stack is, and by every other axis of the mesh that divides it. The
    stack goes first, since state that is whole on one device never has to move.
    """
    shape, like = (*(leaf.shape[i] for i in batch_axes), *value.shape), _sharding(leaf)
    of_leaf, mesh = shards.dimensions(like, leaf.ndim), like.mesh.abstract_mesh
    splits = [*(of_leaf[i] for i in batch_axes), *[()] * value.ndim]
    free = tuple(x for x in shards.open_axes(mesh) if x not in types.mapped_axes())
    splits = shards.refined(splits, shape, free, mesh.shape)
    sizes = shape[: len(batch_axes)]
    if any(splits) and isinstance(like.mesh, Mesh):  # It may not fit on one device.
        sharding = NamedSharding(like.mesh, shards.spec_of(splits))
        return jax.jit(lax.broadcast, static_argnums=1, out_shardings=sharding)(value, sizes)
    stack = lax.broadcast(value, sizes)
    if varying := tuple(types.varying(leaf)):
        stack = lax.pcast(stack, varying, to="varying")
    moves = (
        (mesh.explicit_axes, jax.sharding.reshard),
        (mesh.auto_axes, lax.with_sharding_constraint),
    )
    for kind, move in moves:
        if any(own := [tuple(x for x in names if x in kind) for names in splits]):
            stack = move(stack, NamedSharding(mesh, shards.spec_of(own)))
    if any(splits) and jax.sharding.get_abstract_mesh().empty:
        # Only the leaf then says which devices the mesh has, and `jit` drops unused arguments.
        stack, _ = lax.optimization_barrier((stack, leaf))
    return stack
