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
from jax.typing import ArrayLike

from jaxfused import _elements
from jaxfused.transforms.noise import bits_of, from_bits, shifted

GROUP_SIZES = (32, 16, 8, 4)
_DROPPED, _MANTISSA = 20, 23  # Bits of a float32.
_SIGN = np.uint32(0x80000000)


def group_of(shape: tuple[int, ...], largest: int) -> int | None:
    """The size of a leaf's groups, or None if its last axis divides into none."""
    group = math.gcd(shape[-1], largest)
    return group if group in GROUP_SIZES else None


def _least(scales: jax.Array, like: jax.Array) -> jax.Array:
    """The bits of the lowest power of two in each element's group."""
    return _elements.repeat_like(scales.astype(jnp.uint32) << _MANTISSA, like)


def encode(
    x: jax.Array, noise: ArrayLike, group: int, *, signed: bool
) -> tuple[jax.Array, jax.Array]:
    """The codes and the scales.

    The lowest signed codes run evenly down to zero, so that a small first moment is still right on
    average. An unsigned value is raised to its group's least, so that no update is divided by zero.
    """
    bits, most = bits_of(x), 127 if signed else 255
    magnitude, reach = bits & ~_SIGN, most >> (_MANTISSA - _DROPPED)
    highest = (_elements.group_max(magnitude, group) + (2**_DROPPED - 1)) >> _MANTISSA
    scales = jnp.clip(highest, reach, 255) - reach  # Rounding up takes a NaN past 255.
    least = _least(scales, x)
    raised = lax.max(magnitude, bits_of(jnp.abs(x) * 0.5 + from_bits(least)) if signed else least)
    codes = jnp.minimum(shifted(raised - least, noise, _DROPPED) >> _DROPPED, most)
    if signed:
        codes |= (bits >> 24) & 0x80
    return codes.astype(jnp.int8 if signed else jnp.uint8), scales.astype(jnp.uint8)


def decode(codes: jax.Array, scales: jax.Array) -> jax.Array:
    """The float32 values."""
    least, bits = _least(scales, codes), codes.astype(jnp.uint32) << _DROPPED
    if codes.dtype == jnp.uint8:
        return from_bits(least + bits)
    raised = from_bits(least + (bits & (127 << _DROPPED)))
    magnitude = lax.min(raised, 2 * raised - 2 * from_bits(least))
    return from_bits(bits_of(magnitude) | (bits & _SIGN))  # Widening has copied the sign up there.
