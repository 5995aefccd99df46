"""Stochastic rounding. Its noise is a hash, so it needs no state, and replicas and reruns agree."""

import zlib

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import KeyPath, keystr
from jax.typing import ArrayLike

from jaxfused import _intrinsics, _trees
from jaxfused._types import Operand, PyTree

Key = tuple[jax.Array, jax.Array]

NEAREST = np.uint32(2**31)  # In place of noise, this rounds to nearest.
_GOLDEN = np.uint32(0x9E3779B9)
_MIXERS = np.uint32(0x85EBCA6B), np.uint32(0xC2B2AE35)


def bits_of(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, jnp.uint32)


def from_bits(bits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


def _mix(x: Operand) -> Operand:
    for multiplier in _MIXERS:
        x = (x ^ (x >> np.uint32(16))) * multiplier
    return x ^ (x >> np.uint32(16))


def key(seed: ArrayLike, step: jax.Array) -> Key:
    """What all elements share in one step."""
    offset = _mix(_mix(jnp.asarray(seed, jnp.uint32) + _GOLDEN) ^ step.astype(jnp.uint32))
    return _mix(offset + _GOLDEN) | np.uint32(1), offset


def salts(tree: PyTree) -> dict[KeyPath, np.uint32]:
    """A number for each leaf, that sets its noise apart from the others'.

    The parts of an `optax.partition` have different holes, so those set where the count starts.
    """
    holes = " ".join(keystr(path, simple=True, separator="/") for path in _trees.masked_paths(tree))
    paths, start = _trees.by_path(tree), np.uint32(zlib.crc32(holes.encode()))
    numbers = np.arange(1, len(paths) + 1, dtype=np.uint32) + start
    return dict(zip(paths, _mix(numbers), strict=True))


def _draw(counters: jax.Array, key: Key) -> jax.Array:
    """32 bits for each counter, of which the high ones are best.

    A random odd factor and a random offset make each counter's noise uniform, and any two counters'
    independent. The scrambling before that needs no key, so the arrays of a leaf share it.
    Cheaper noise, such as one draw for four elements, makes a step no faster.
    """
    factor, offset = key
    return (counters ^ (counters >> np.uint32(15))) * factor + offset


def by_position(like: jax.Array, key: Key, salt: ArrayLike) -> jax.Array:
    """Noise that is independent between all elements of all leaves."""
    return _draw(_intrinsics.position(like) * _GOLDEN + salt, key)


def by_value(x: jax.Array, key: Key) -> jax.Array:
    """Noise that is the same for equal values. It needs no salt, and also varies under one key."""
    return _draw(bits_of(x) * _GOLDEN, key)


def shifted(bits: jax.Array, noise: Operand, dropped: int) -> jax.Array:
    """A float's bits, such that cutting off the lowest rounds it without bias."""
    return bits + (noise >> np.uint32(32 - dropped))


@jax.custom_jvp
def to_bfloat16(x: jax.Array, bits: jax.Array) -> jax.Array:
    """The high half of `shifted` bits of `x`, as a float32."""
    return lax.select(x == x, from_bits(bits & np.uint32(0xFFFF0000)), x)  # A carry can undo NaN.


to_bfloat16.defjvps(lambda tangent, *_: tangent, None)


def rounded(x: jax.Array, noise: Operand) -> jax.Array:
    """One of the two bfloat16 around each element, as a float32, such that the mean is `x`."""
    return to_bfloat16(x, shifted(bits_of(x), noise, 16))
