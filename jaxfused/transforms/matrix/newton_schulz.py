"""The Newton-Schulz iteration `X = a X + (b A + c A A) X`, where `A = X X'`, on a batch.

It drives each singular value of `X` from (0, 1] towards 1, and keeps the singular vectors.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxfused.fusion import symmetric_product
from jaxfused.transforms.common import precision

STANDARD = (3.4445, -4.7750, 2.0315)
PRECONDITIONINGS = ("frobenius", "spectral", "aol", "schatten")
_FLOOR = 1e-8  # optax's, for the divisors of "aol" and "schatten".
# Two steps on the Gram matrix trade two long products for three square ones.
_OBLONG = 2
_GRAM = {False: "bik,bjk->bij", True: "bki,bkj->bij"}  # By whether a matrix is tall.
_SQUARES = "bik,bkj->bij"

_Factor = Any  # A step's `a I + S`, as each algebra keeps it.


class Method(NamedTuple):
    preconditioning: str
    # The second step of a pair does not see the first one's rounding, and so can overshoot. Past
    # 1.26 a singular value diverges. The standard coefficients reach 1.20 from a Frobenius norm,
    # which leaves room for 11 bits, but not for bfloat16's 8. Others may leave no room.
    # A TPU rounds every product's operands to bfloat16, and so never takes pairs.
    may_pair: bool


@dataclasses.dataclass(frozen=True)
class _Wide:
    """float32 or wider. A step's factor `a I + S` is kept as `(a, S)`.

    A GPU's float32 product rounds its operands to 11 bits. Were `a X` to go through it, later steps
    would amplify that noise 140-fold in a gradient of low rank.
    """

    tall: bool

    def gram(self, x: jax.Array) -> jax.Array:
        return jnp.einsum(_GRAM[self.tall], x, jnp.conj(x))

    def factor(self, gram: jax.Array, coeffs: jax.Array) -> _Factor:
        return coeffs[0], coeffs[1] * gram + coeffs[2] * jnp.einsum(_SQUARES, gram, gram)

    def times(self, factor: _Factor, square: jax.Array) -> jax.Array:
        return factor[0] * square + jnp.einsum(_SQUARES, factor[1], square)

    def both(self, first: _Factor, second: _Factor) -> _Factor:
        return first[0] * second[0], second[0] * first[1] + self.times(first, second[1])

    def apply(self, factor: _Factor, x: jax.Array) -> jax.Array:
        return factor[0] * x + _applied(factor[1], x, self.tall)


@dataclasses.dataclass(frozen=True)
class _Narrow:
    """16 bits. All squares are polynomials of one Gram matrix, so their products are symmetric."""

    tall: bool

    def _product(self, formula: str, x: jax.Array, y: jax.Array) -> jax.Array:
        return symmetric_product(formula, x, y, jnp.array([1, 0, 0], jnp.float32))

    def gram(self, x: jax.Array) -> jax.Array:
        return self._product(_GRAM[self.tall], x, x)

    def factor(self, gram: jax.Array, coeffs: jax.Array) -> jax.Array:
        return symmetric_product(_SQUARES, gram, gram, jnp.roll(coeffs, 1), gram)

    def times(self, factor: jax.Array, square: jax.Array) -> jax.Array:
        return self._product(_SQUARES, factor, square)

    both = times

    def apply(self, factor: jax.Array, x: jax.Array) -> jax.Array:
        return _applied(factor, x, self.tall)


_Algebra = _Wide | _Narrow


def _applied(square: jax.Array, x: jax.Array, tall: bool) -> jax.Array:
    """A tall matrix is worked on from the right, so that it is never transposed in memory."""
    return jnp.einsum("bkj,bij->bki", x, square) if tall else jnp.einsum(_SQUARES, square, x)


def _advance(
    algebra: _Algebra, x: jax.Array, gram: jax.Array, steps: Sequence[jax.Array]
) -> jax.Array:
    """One step or a pair, with a single product by `x`."""
    factor = algebra.factor(gram, steps[0])
    if len(steps) == 2:
        gram = algebra.times(factor, algebra.times(factor, gram))
        factor = algebra.both(factor, algebra.factor(gram, steps[1]))
    return algebra.apply(factor, x)


def _rescaled(
    algebra: _Algebra,
    x: jax.Array,
    inverse: jax.Array,
    eps: jax.Array,
    preconditioning: str,
    dtype: np.dtype,
) -> tuple[jax.Array, jax.Array]:
    """The first iterate and its Gram matrix, in `dtype`."""
    limits = jnp.finfo(inverse.dtype)
    inverse = jnp.minimum(inverse, limits.max)[:, None, None]  # It overflows for a subnormal norm.
    tiny = float(limits.tiny) ** 0.5
    if preconditioning == "spectral":
        divisor = jnp.linalg.norm(x, 2, (1, 2), keepdims=True) + eps * inverse
        x = x / jnp.maximum(divisor, tiny).astype(x.dtype)
    gram = algebra.gram(x.astype(dtype))
    if preconditioning in ("frobenius", "spectral"):
        return x.astype(dtype), gram
    gram = gram.astype(x.dtype)
    if preconditioning == "aol":
        size = jnp.abs(gram).sum(2, keepdims=True)
    else:
        size = jnp.linalg.norm(gram, axis=(1, 2), keepdims=True)
    floor = jnp.clip(_FLOOR * inverse * inverse, tiny, 1 / tiny)
    rows = lax.rsqrt(jnp.maximum(size, floor)).astype(x.dtype)
    x, gram = x * (rows.mT if algebra.tall else rows), gram * rows * rows.mT
    return x.astype(dtype), gram.astype(dtype)


def iterate(
    x: jax.Array,
    inverse: jax.Array,
    coeffs: jax.Array,
    steps: int | jax.Array,
    eps: jax.Array,
    dtype: np.dtype,
    method: Method,
) -> jax.Array:
    """The result for each matrix `x[i] / inverse[i]`, where `x[i]` has a norm of at most 1.

    `coeffs` is one row `(a, b, c)` for all `steps`, or one for each. The products and the result
    have `dtype`. But pairs of steps take float16 for bfloat16, and so does the result wherever
    some platform would take pairs.
    """
    wide, tall = precision.arithmetic_dtype(dtype), x.shape[1] > x.shape[2]
    x, coeffs = x.astype(wide), coeffs.astype(wide)

    def start(dtype: np.dtype) -> tuple[_Algebra, jax.Array, jax.Array]:
        algebra = _Wide(tall) if dtype == wide else _Narrow(tall)
        return algebra, *_rescaled(algebra, x, inverse, eps, method.preconditioning, dtype)

    def in_a_loop(unroll: bool) -> jax.Array:
        algebra, x, gram = start(dtype)

        def step(_: jax.Array, x: jax.Array) -> jax.Array:
            return _advance(algebra, x, algebra.gram(x), [coeffs])

        return lax.fori_loop(1, steps, step, _advance(algebra, x, gram, [coeffs]), unroll=unroll)

    def written_out(dtype: np.dtype, at_once: int) -> jax.Array:
        algebra, x, gram = start(dtype)
        rows = [coeffs] * steps if coeffs.ndim == 1 else list(coeffs)
        for i in range(0, len(rows), at_once):
            x = _advance(algebra, x, algebra.gram(x) if i else gram, rows[i : i + at_once])
        return x

    if coeffs.ndim == 1 and not isinstance(steps, int):
        return in_a_loop(unroll=False)
    is_oblong = max(x.shape[1:]) >= _OBLONG * min(x.shape[1:])
    if not (method.may_pair and is_oblong and coeffs.ndim == 1):
        return written_out(dtype, 1)
    paired = np.dtype(np.float16) if dtype == jnp.bfloat16 else dtype
    # Both are traced, and one is lowered. The loop is the quicker to trace.
    return lax.platform_dependent(
        tpu=lambda: in_a_loop(unroll=True).astype(paired), default=lambda: written_out(paired, 2)
    )
