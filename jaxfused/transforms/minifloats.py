"""Moments as floats of 8 bits, whose exponents count from a scale that a small group shares.

A code is a piece of the value's float32 bits: three bits of the mantissa, and five of the exponent,
or four and the sign. So every element has the same relative precision, and the values that a code
can stand for do not move when its scale does. Linear codes would be rounded again at each change of
scale, and would give small second moments too few digits.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxfused import _elements
from jaxfused.transforms.noise import bits_of, from_bits, shifted

_GROUP, _SMALLEST_GROUP = 32, 4
_KEPT, _DROPPED = 3, 20  # Of float32's 23 bits of mantissa.
_SIGN = np.uint32(0x80000000)


def group_of(shape: tuple[int, ...]) -> int | None:
    """The size of a leaf's groups, or None if its last axis divides into none."""
    group = math.gcd(shape[-1], _GROUP)
    return group if group >= _SMALLEST_GROUP else None


def encode(
    x: jax.Array, noise: jax.Array, group: int, *, signed: bool
) -> tuple[jax.Array, jax.Array]:
    """The codes and the scales.

    Far below its group's largest, a signed value becomes zero. An unsigned one becomes the least
    that the group can hold, so that no update is divided by zero.
    """
    bits, most = bits_of(x), np.int32(127 if signed else 255)
    level = (shifted(bits & ~_SIGN, noise, _DROPPED) >> _DROPPED).astype(jnp.int32)
    highest = lax.shift_right_logical(_elements.group_max(level, group), np.int32(_KEPT))
    reach = np.int32(most >> _KEPT)
    # The noise can carry a NaN past the highest exponent.
    scales = jnp.clip(highest, reach, 255) - reach
    least = _elements.repeat_like(scales << _KEPT, x)
    codes = lax.max(lax.min(level - least, most), np.int32(0)).astype(jnp.uint32)
    if signed:
        codes |= (bits >> 24) & 0x80
    return codes.astype(jnp.int8 if signed else jnp.uint8), scales.astype(jnp.uint8)


def decode(codes: jax.Array, scales: jax.Array) -> jax.Array:
    """The float32 values."""
    least = _elements.repeat_like(scales.astype(jnp.uint32) << (_KEPT + _DROPPED), codes)
    bits = codes.astype(jnp.uint32) << _DROPPED
    if codes.dtype == jnp.uint8:
        return from_bits(least + bits)
    magnitude = np.uint32(127 << _DROPPED)
    bits &= _SIGN | magnitude  # The widening has copied the sign to the top.
    return from_bits(jnp.where(bits & magnitude == 0, bits, least + bits))
