"""Noise for rounding without bias, as a hash of the seed, the step, the leaf and the position."""

import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.tree_util import KeyPath, keystr

from jaxfused import _intrinsics, _trees

Key = tuple[jax.Array, jax.Array]

NEAREST = np.uint32(2**31)  # In place of noise, this rounds to nearest.
_GOLDEN = np.uint32(0x9E3779B9)
_MIXERS = np.uint32(0x85EBCA6B), np.uint32(0xC2B2AE35)


def bits_of(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, jnp.uint32)


def from_bits(bits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


def _mix(x: Any) -> Any:
    for multiplier in _MIXERS:
        x = (x ^ (x >> np.uint32(16))) * multiplier
    return x ^ (x >> np.uint32(16))


def key(seed: Any, step: jax.Array) -> Key:
    """What all elements share in one step."""
    offset = _mix(_mix(jnp.asarray(seed, jnp.uint32) + _GOLDEN) ^ step)
    return _mix(offset + _GOLDEN) | np.uint32(1), offset


def _is_hole(node: Any) -> bool:
    return isinstance(node, optax.MaskedNode)


def salts(tree: Any) -> dict[KeyPath, np.uint32]:
    """A number for each leaf, that sets its noise apart from the others'.

    The parts of an `optax.partition` have different holes, so those set where the count starts.
    """
    nodes = jax.tree.leaves_with_path(tree, is_leaf=_is_hole)
    holes = " ".join(keystr(path, simple=True, separator="/") for path, x in nodes if _is_hole(x))
    paths, start = _trees.by_path(tree), np.uint32(zlib.crc32(holes.encode()))
    numbers = np.arange(1, len(paths) + 1, dtype=np.uint32) + start
    return dict(zip(paths, _mix(numbers), strict=True))


def draw(like: jax.Array, key: Key, salt: Any) -> jax.Array:
    """32 bits for each element, of which the high ones are best.

    A random odd factor and a random offset make each element's noise uniform, and any two elements'
    independent. The scrambling before that is the same for all arrays of a leaf, so is done once.
    """
    x, (factor, offset) = _intrinsics.position(like) * _GOLDEN + salt, key
    return (x ^ (x >> np.uint32(15))) * factor + offset


def shifted(bits: jax.Array, noise: Any, dropped: int) -> jax.Array:
    """A float's bits, such that cutting off the lowest rounds it without bias."""
    return bits + (noise >> np.uint32(32 - dropped))


@jax.custom_jvp
def to_bfloat16(x: jax.Array, bits: jax.Array) -> jax.Array:
    """The high half of `shifted` bits of `x`, as a float32."""
    return lax.select(x == x, from_bits(bits & np.uint32(0xFFFF0000)), x)  # A carry can undo NaN.


to_bfloat16.defjvps(lambda tangent, *_: tangent, None)
