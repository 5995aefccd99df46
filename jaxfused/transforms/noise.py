"""Noise for rounding without bias, as a hash of the seed, the step, the leaf and the position."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxfused import _elements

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


def key(seed: Any, step: jax.Array) -> jax.Array:
    """What all elements share in one step."""
    return _mix(_mix(jnp.asarray(seed, jnp.uint32) + _GOLDEN) ^ step)


def salt(number: int) -> np.uint32:
    """An odd number that sets one leaf, or one array of a leaf, apart from the others."""
    return _mix(np.array([number], np.uint32) + _GOLDEN)[0] | np.uint32(1)


def draw(like: jax.Array, key: jax.Array, leaf: Any, array: Any = _MIXERS[0]) -> jax.Array:
    """32 bits for each element, of which the high ones are best. `leaf` and `array` are salts.

    The key is uniform and the rest is one to one, so over steps each element's noise is uniform
    and independent. That lets the hash be short, and a leaf's arrays share all but its last step.
    """
    x = _elements.position(like) * _GOLDEN + (key + leaf)
    return (x ^ (x >> np.uint32(15))) * array


def shifted(bits: jax.Array, noise: Any, dropped: int) -> jax.Array:
    """A float's bits, such that cutting off the lowest rounds it without bias."""
    return bits + (noise >> np.uint32(32 - dropped))


@jax.custom_jvp
def to_bfloat16(x: jax.Array, bits: jax.Array) -> jax.Array:
    """The high half of `shifted` bits of `x`, as a float32."""
    return lax.select(x == x, from_bits(bits & np.uint32(0xFFFF0000)), x)  # A carry can undo NaN.


to_bfloat16.defjvps(lambda tangent, *_: tangent, None)
