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
_DROPPED = np.uint32(20)  # Of float32's 23 bits of mantissa.
_KEPT = np.uint32(3)
_SIGN, _NAN = np.uint32(0x80000000), np.uint32(0x7FC00000)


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
    bits, most = bits_of(x), np.uint32(127 if signed else 255)
    magnitude = lax.min(bits & ~_SIGN, _NAN)  # Leaves room for the noise.
    level = shifted(magnitude, noise, int(_DROPPED)) >> _DROPPED
    highest = _elements.group_max(level, group) >> _KEPT
    scales = lax.max(highest, most >> _KEPT) - (most >> _KEPT)
    least = _elements.repeat_like(scales << _KEPT, x)
    # XLA may compute `x` twice, with other rounding, so the upper bound is not certain.
    codes = lax.min(lax.max(level, least) - least, most)
    if signed:
        codes |= (bits >> np.uint32(24)) & np.uint32(0x80)
    return codes.astype(jnp.int8 if signed else jnp.uint8), scales.astype(jnp.uint8)


def decode(codes: jax.Array, scales: jax.Array) -> jax.Array:
    """The float32 values."""
    wide, least = codes.astype(jnp.uint32), scales.astype(jnp.uint32) << (_KEPT + _DROPPED)
    least = _elements.repeat_like(least, codes)
    if codes.dtype == jnp.uint8:
        return from_bits(least + (wide << _DROPPED))
    magnitude = wide & np.uint32(127)
    bits = jnp.where(magnitude == 0, magnitude, least + (magnitude << _DROPPED))
    return from_bits(bits | (wide & _SIGN))
