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

from jaxfused import _intrinsics
from jaxfused.transforms.common.noise import bits_of, from_bits, shifted

GROUP_SIZES = (32, 16, 8, 4)
_DROPPED, _MANTISSA = 20, 23  # Bits of a float32.
_SIGN, _BIAS = np.uint32(0x80000000), 127
# In powers of two. Adam's gradient may be 500 times its group's usual largest before it is cut.
_GROWTH = 8
_FIRST_GROWTH = 22  # A first gradient may be 2,000 times the next largest.
_ROOM_BELOW = 16  # What is left under a group's smallest second moment, where that sets the limit.


def group_of(shape: tuple[int, ...], largest: int) -> int | None:
    """The size of a leaf's groups, or None if its last axis divides into none."""
    group = math.gcd(shape[-1], largest)
    return group if group in GROUP_SIZES else None


def _least(scales: jax.Array, like: jax.Array) -> jax.Array:
    """The bits of the lowest power of two in each element's group."""
    return _intrinsics.repeat_like(scales.astype(jnp.uint32) << _MANTISSA, like)


def _reach(signed: bool) -> int:
    """How many powers of two lie above a group's lowest."""
    return 15 if signed else 31


def scales_for(x: jax.Array, group: int, *, signed: bool) -> jax.Array:
    """The least scales, as uint32, under which every element has a code."""
    highest = (_intrinsics.group_max(bits_of(x) & ~_SIGN, group) + (2**_DROPPED - 1)) >> _MANTISSA
    return jnp.clip(highest, _reach(signed), 255) - _reach(signed)  # Rounding takes a NaN past 255.


def scale_limits(squares: jax.Array, old_scales: jax.Array) -> jax.Array:
    """How far the scales of a second moment may rise in this step.

    One spike would otherwise lift its group's least value above all the others, and stall them
    until it has decayed. A group may always rise as far as its smallest value follows. With no past
    to go by, its second largest value stands for one.
    """
    group, old = squares.shape[-1] // old_scales.shape[-1], old_scales.astype(jnp.uint32)
    bits, is_new = bits_of(squares) & ~_SIGN, old == 0
    # In wrapping arithmetic, one maximum finds either: the largest under the top, or the smallest
    # above zero.
    top = jnp.where(is_new, _intrinsics.group_max(bits, group), 0)
    # Outside `jax.set_mesh`, a choice between two numbers would lose the sharding.
    new = is_new.astype(jnp.uint32)
    sign = 2 * new - 1
    turned = bits * _intrinsics.repeat_like(sign, bits) - _intrinsics.repeat_like(top, bits)
    found = (_intrinsics.group_max(turned, group) * sign + top) >> _MANTISSA
    room = _ROOM_BELOW - new * (_ROOM_BELOW - (_reach(False) - _FIRST_GROWTH))
    return jnp.where(found == 0, 255, jnp.maximum(old + _GROWTH + room, found) - room)


def scales_beside(scales: jax.Array, wanted: jax.Array, limits: jax.Array) -> jax.Array:
    """A first moment's scales, cut by the root of what the limits cut from the second moment's.

    A square that overflowed hides how much that was, so they also stay near the limits' root.
    """
    cut = (jnp.maximum(wanted, limits) - limits) >> 1
    root = (limits + (_reach(False) + _BIAS + 4 - 2 * _reach(True))) >> 1
    return jnp.where(wanted > limits, jnp.minimum(jnp.maximum(scales, cut) - cut, root), scales)


def encode(
    x: jax.Array, noise: ArrayLike, scales: jax.Array, *, signed: bool
) -> tuple[jax.Array, jax.Array]:
    """The codes and the scales. A value beyond its scale takes the largest code.

    The lowest signed codes run evenly down to zero, so that a small first moment is still right on
    average. An unsigned value is raised to its group's least, so that no update is divided by zero.
    """
    bits, most = bits_of(x), 127 if signed else 255
    magnitude = bits & ~_SIGN
    least = _least(scales, x)
    raised = lax.max(magnitude, bits_of(jnp.abs(x) * 0.5 + from_bits(least)) if signed else least)
    codes = jnp.minimum(shifted(raised - least, noise, _DROPPED) >> _DROPPED, most)
    codes = codes.astype(jnp.int8 if signed else jnp.uint8)
    if signed:  # In 8 bits, one instruction gives four codes their signs.
        codes |= (bits >> 24).astype(jnp.int8) & np.int8(-128)
    return codes, scales.astype(jnp.uint8)


def without_plus_zero(codes: jax.Array, x: jax.Array) -> jax.Array:
    """Signed codes, with -0.0 for what was only rounded to zero. See `sgd`'s dampening."""
    wide = codes.astype(jnp.int32)
    return jnp.where((wide == 0) & (x != 0), -128, wide).astype(jnp.int8)


def decode(codes: jax.Array, scales: jax.Array) -> jax.Array:
    """The float32 values."""
    least, bits = _least(scales, codes), codes.astype(jnp.uint32) << _DROPPED
    if codes.dtype == jnp.uint8:
        return from_bits(least + bits)
    raised = from_bits(least + (bits & (127 << _DROPPED)))
    magnitude = lax.min(raised, 2 * raised - 2 * from_bits(least))
    return from_bits(bits_of(magnitude) | (bits & _SIGN))  # Widening has copied the sign up there.
