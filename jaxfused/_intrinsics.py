"""Functions in plain `jnp` that the planner recognizes, and treats as single operations.

Each runs anywhere as it is written. It shows in a jaxpr as a `jit` call named `jaxfused_<name>`.
A group is a run of neighbours along the last axis, such as the 32 elements that share a scale.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from jaxfused._types import Equation, Leaf

_NAMES = {
    f"jaxfused_{x}": x for x in ("group_max", "repeat", "position", "once", "layer", "with_layer")
}


def named(name: str, fn: Callable[..., Any], static: tuple[int, ...] = ()) -> Callable[..., Any]:
    """`fn` as the intrinsic with this name."""

    def call(*args: Any) -> Any:
        return fn(*args)

    call.__name__ = f"jaxfused_{name}"
    return jax.jit(call, static_argnums=static)


def name_of(eqn: Equation) -> str:
    """The name of the intrinsic that an equation calls, or else of its primitive."""
    name = eqn.primitive.name
    return _NAMES.get(eqn.params["name"], name) if name == "jit" else name


def _resharded(x: jax.Array, sharding: NamedSharding) -> jax.Array:
    own = jax.typeof(x).sharding
    if own.spec.partitions == sharding.spec.partitions:
        return x
    return jax.reshard(x, own.update(spec=sharding.spec) if sharding.mesh.empty else sharding)


def sharded_like(x: Leaf, like: Leaf) -> jax.Array:
    """`x` with the sharding in the type of `like`, as on an Explicit mesh."""
    return _resharded(x, jax.typeof(like).sharding)


def group_max(x: jax.Array, group: int) -> jax.Array:
    """The largest element of each group."""
    sharding = jax.typeof(x).sharding
    ways = math.prod(sharding.mesh.shape[name] for name in jax.tree.leaves(sharding.spec[-1]))
    if x.shape[-1] // group % ways:  # A shard would split a group.
        x = _resharded(x, sharding.update(spec=PartitionSpec(*sharding.spec[:-1], None)))
    return lax.reduce_max(x.reshape(*x.shape[:-1], -1, group), (x.ndim,))


def repeat(x: jax.Array, group: int) -> jax.Array:
    """`jnp.repeat` along the last axis, which also takes sharded types."""
    return lax.broadcast_in_dim(x, (*x.shape, group), range(x.ndim)).reshape(*x.shape[:-1], -1)


def repeat_like(x: jax.Array, like: jax.Array) -> jax.Array:
    """From one value a group to one for each element of `like`."""
    return sharded_like(repeat(x, like.shape[-1] // x.shape[-1]), like)


def _position(shape: tuple[int, ...], sharding: NamedSharding | None) -> jax.Array:
    # Not one long range, which XLA could not shard.
    terms = (
        lax.broadcasted_iota(np.uint32, shape, axis, out_sharding=sharding)
        * np.uint32(math.prod(shape[axis + 1 :]) % 2**32)
        for axis in range(len(shape))
    )
    return sum(terms, jnp.uint32(0))


def _once(x: jax.Array) -> jax.Array:
    if x.dtype != np.uint32:  # On a GPU, XLA skips the rounding of a float that is widened again.
        return lax.reduce_precision(x.astype(np.float32), 8, jnp.finfo(x.dtype).nmant).astype(
            x.dtype
        )
    # JAX 0.10 ignores the barrier on a CPU, but repeats no division there.
    return lax.optimization_barrier(x // lax.optimization_barrier(np.uint32(1)))


_named_position = named("position", _position, static=(0, 1))
# The identity on uint32 and 16-bit floats, after which XLA has to keep the value. Otherwise it may
# compute it again for each use, with other roundings, and a weight's high and low bits differ.
once = named("once", _once)


@jax.custom_batching.custom_vmap
def _position_in(like: jax.Array) -> jax.Array:
    sharding = jax.typeof(like).sharding
    return _named_position(like.shape, sharding if any(sharding.spec) else None)


_position_in.def_vmap(lambda size, batched, like: (_position_in(like), batched[0]))


def position(like: jax.Array) -> jax.Array:
    """Each element's index in the whole flattened array, modulo 2^32.

    Under `vmap` that is the array of all members, so each has other positions.
    """
    return _position_in(lax.stop_gradient(like))


def _layer(stack: jax.Array, number: jax.Array, axis: int, layers: int) -> jax.Array:
    length = stack.shape[axis] // layers
    return lax.dynamic_slice_in_dim(
        stack, number * length, length, axis, allow_negative_indices=False
    )


def _with_layer(stack: jax.Array, number: jax.Array, new: jax.Array, axis: int) -> jax.Array:
    return lax.dynamic_update_slice_in_dim(
        stack, new, number * new.shape[axis], axis, allow_negative_indices=False
    )


# One of the equal blocks along an axis, and the stack with that block replaced. A fused function
# calls them on its arguments, all with one number, and does nothing with a new stack but return it.
layer = named("layer", _layer, static=(2, 3))
with_layer = named("with_layer", _with_layer, static=(3,))


def position_in_block(block: jax.Array, axis: int, blocks: int, number: jax.Array) -> jax.Array:
    """`position` in an array that has this many blocks along an axis, for the one with a number."""

    @jax.custom_batching.custom_vmap
    def find(block: jax.Array, number: jax.Array) -> jax.Array:
        own, run = _position_in(block), math.prod(block.shape[axis:])
        if math.prod(block.shape[:axis]) > 1:
            gaps = _position(block.shape[:axis], None) * np.uint32(run * (blocks - 1) % 2**32)
            own += lax.broadcast_in_dim(gaps, block.shape, range(axis))
        return own + number.astype(np.uint32) * np.uint32(run)

    find.def_vmap(lambda _, batched, x, n: (position_in_block(x, axis + 1, blocks, n), batched[0]))
    return find(block, number)
