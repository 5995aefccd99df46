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

from jaxfused.transforms import precision

STANDARD = (3.4445, -4.7750, 2.0315)
PRECONDITIONINGS = ("frobenius", "spectral", "aol", "schatten")
_FLOOR = 1e-8  # optax's, for the divisors of "aol" and "schatten".
# Two steps on the Gram matrix trade two long products for three square ones.
_OBLONG = 2


class Method(NamedTuple):
    preconditioning: str
    # The second step of a pair does not see the first one's rounding, and so can overshoot. Past
    # 1.26 a singular value diverges. The standard coefficients reach 1.20 from a Frobenius norm,
    # which leaves room for 11 bits, but not for bfloat16's 8. Others may leave no room.
    may_pair: bool


@dataclasses.dataclass(frozen=True)
class _Algebra:
    """Products in `dtype`, and sums in at least float32.

    A tall matrix is worked on from the right, so that it is never transposed in memory.
    """

    dtype: np.dtype
    tall: bool

    @property
    def wide(self) -> np.dtype:
        return precision.arithmetic_dtype(self.dtype)

    def _einsum(self, formula: str, x: jax.Array, y: jax.Array) -> jax.Array:
        return jnp.einsum(formula, x.astype(self.dtype), y.astype(self.dtype)).astype(self.wide)

    def gram(self, x: jax.Array) -> jax.Array:
        return self._einsum("bki,bkj->bij" if self.tall else "bik,bjk->bij", x, jnp.conj(x))

    def product(self, square: jax.Array, y: jax.Array, tall: bool = False) -> jax.Array:
        if tall:
            return self._einsum("bkj,bij->bki", y, square)
        return self._einsum("bij,bjk->bik", square, y)

    def shifted(self, a: Any, square: jax.Array, y: jax.Array, tall: bool = False) -> jax.Array:
        """`(a I + square) y`."""
        if self.dtype == self.wide:
            # A GPU's float32 product rounds its operands to 11 bits. Were `a y` to go through it,
            # later steps would amplify that noise 140-fold in a gradient of low rank.
            return a * y + self.product(square, y, tall)
        return self.product(square + a * jnp.eye(square.shape[-1], dtype=self.wide)[None], y, tall)

    def polynomial(self, gram: jax.Array, coeffs: jax.Array) -> jax.Array:
        return coeffs[1] * gram + coeffs[2] * self.product(gram, gram)

    def advance(self, x: jax.Array, gram: jax.Array, steps: Sequence[jax.Array]) -> jax.Array:
        """One step or a pair, with a single product by `x`."""
        a, square = steps[0][0], self.polynomial(gram, steps[0])
        if len(steps) == 2:
            gram = self.shifted(a, square, self.shifted(a, square, gram))
            second = self.polynomial(gram, steps[1])
            a, square = a * steps[1][0], steps[1][0] * square + self.shifted(a, square, second)
        return self.shifted(a, square, x, self.tall)


def _rescaled(
    algebra: _Algebra, x: jax.Array, inverse: jax.Array, eps: Any, preconditioning: str
) -> tuple[jax.Array, jax.Array]:
    """The first iterate and its Gram matrix."""
    limits = jnp.finfo(inverse.dtype)
    inverse = jnp.minimum(inverse, limits.max)[:, None, None]  # It overflows for a subnormal norm.
    tiny = float(limits.tiny) ** 0.5
    if preconditioning == "spectral":
        divisor = jnp.linalg.norm(x, 2, (1, 2), keepdims=True) + eps * inverse
        x = x / jnp.maximum(divisor, tiny).astype(x.dtype)
    gram = algebra.gram(x)
    if preconditioning in ("frobenius", "spectral"):
        return x, gram
    if preconditioning == "aol":
        size = jnp.abs(gram).sum(2, keepdims=True)
    else:
        size = jnp.linalg.norm(gram, axis=(1, 2), keepdims=True)
    floor = jnp.clip(_FLOOR * inverse * inverse, tiny, 1 / tiny)
    rows = lax.rsqrt(jnp.maximum(size, floor)).astype(x.dtype)
    return x * (rows.mT if algebra.tall else rows), gram * rows * rows.mT


def iterate(
    x: jax.Array,
    inverse: jax.Array,
    coeffs: jax.Array,
    steps: Any,
    eps: Any,
    dtype: np.dtype,
    method: Method,
) -> jax.Array:
    """The result for each matrix `x[i] / inverse[i]`, where `x[i]` has a norm of at most 1.

    `coeffs` is one row `(a, b, c)` for all `steps`, or one for each. The products and the result
    have `dtype`, but pairs of steps take float16 for bfloat16.
    """
    is_oblong = max(x.shape[1:]) >= _OBLONG * min(x.shape[1:])
    at_once = 2 if method.may_pair and is_oblong and isinstance(steps, int) else 1
    if at_once == 2 and dtype == jnp.bfloat16:
        dtype = np.dtype(np.float16)
    algebra = _Algebra(dtype, tall=x.shape[1] > x.shape[2])
    x, coeffs = x.astype(algebra.wide), coeffs.astype(algebra.wide)
    x, gram = _rescaled(algebra, x, inverse, eps, method.preconditioning)
    if coeffs.ndim == 1 and not isinstance(steps, int):
        first = algebra.advance(x, gram, [coeffs])
        x = lax.fori_loop(
            1, steps, lambda _, x: algebra.advance(x, algebra.gram(x), [coeffs]), first
        )
        return x.astype(algebra.dtype)
    rows = [coeffs] * steps if coeffs.ndim == 1 else list(coeffs)
    for i in range(0, len(rows), at_once):
        x = algebra.advance(x, algebra.gram(x) if i else gram, rows[i : i + at_once])
    return x.astype(algebra.dtype)
