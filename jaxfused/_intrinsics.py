"""The operations, in plain `jnp`, that the storage formats need beyond elementwise arithmetic.

A group is a run of neighbours along the last axis.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec


def _whole_groups(x: jax.Array, group: int) -> Any:
    """The sharding in `x`'s type, but with its last axis whole if a shard would split a group."""
    sharding = jax.typeof(x).sharding
    ways = math.prod(sharding.mesh.shape[name] for name in jax.tree.leaves(sharding.spec[-1]))
    if x.shape[-1] // group % ways == 0:
        return sharding
    return sharding.update(spec=PartitionSpec(*sharding.spec[:-1], None))


def _resharded(x: jax.Array, sharding: Any) -> jax.Array:
    return x if jax.typeof(x).sharding.spec == sharding.spec else jax.reshard(x, sharding)


def sharded_like(x: Any, like: Any) -> Any:
    """`x` with the sharding in the type of `like`, as on an Explicit mesh."""
    own, sharding = jax.typeof(x).sharding, jax.typeof(like).sharding
    if own.spec.partitions == sharding.spec.partitions:
        return x
    return jax.reshard(x, own.update(spec=sharding.spec) if sharding.mesh.empty else sharding)


def group_max(x: jax.Array, group: int) -> jax.Array:
    """The largest element of each group."""
    grouped = _resharded(x, _whole_groups(x, group)).reshape(*x.shape[:-1], -1, group)
    return lax.reduce_max(grouped, (x.ndim,))


def repeat(x: jax.Array, group: int) -> jax.Array:
    """`jnp.repeat` along the last axis, which also takes sharded types."""
    return lax.broadcast_in_dim(x, (*x.shape, group), range(x.ndim)).reshape(*x.shape[:-1], -1)


def repeat_like(x: jax.Array, like: jax.Array) -> jax.Array:
    """A value of each group, for each element of `like`."""
    return sharded_like(repeat(x, like.shape[-1] // x.shape[-1]), like)


@functools.partial(jax.jit, static_argnums=(0, 1))
def jaxfused_position(shape: tuple[int, ...], sharding: Any) -> jax.Array:
    """The planner knows this call by its name. It has no operands that `vmap` could change."""
    # Not one long range, which XLA could not shard.
    terms = (
        lax.broadcasted_iota(np.uint32, shape, axis, out_sharding=sharding)
        * np.uint32(math.prod(shape[axis + 1 :]) % 2**32)
        for axis in range(len(shape))
    )
    return sum(terms, jnp.uint32(0))


def position(like: jax.Array) -> jax.Array:
    """Each element's index in the whole flattened array, modulo 2^32."""
    sharding = jax.typeof(like).sharding
    return jaxfused_position(like.shape, sharding if any(sharding.spec) else None)


@jax.jit
def jaxfused_once(bits: jax.Array) -> jax.Array:
    """These uint32, computed once for all their uses. The planner knows this call by its name.

    XLA may compute a value again for each use, with other fused multiply-adds. Two halves of a
    number would then disagree on a carry. JAX 0.10 ignores the barrier on a CPU, but repeats no
    division there.
    """
    return lax.optimization_barrier(bits // lax.optimization_barrier(np.uint32(1)))
