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
from jax.typing import ArrayLike

from jaxfused.fusion import split, split_product, symmetric_product
from jaxfused.transforms.common import precision
from jaxfused.transforms.matrix.lapack import singly_on_cpu

PRECONDITIONINGS = ("frobenius", "spectral", "aol", "schatten")
_FLOOR = 1e-8  # optax's, for the divisors of "aol" and "schatten".
# Two steps on the Gram matrix trade two long products for three square ones.
_OBLONG = 2
_SHORTEST_IN_PAIRS = 256  # With a shorter side, pairs in float16 can be 1% off, and save little.
# These keep small rows and columns clear of float16's subnormals. The first is for the iterate and
# the result, and leaves room for entries of 8. The second is for squares, whose entries reach 12.
SCALE = 2.0**13
_SQUARE_SCALE = 2.0**11
_GRAM = {False: "bik,bjk->bij", True: "bki,bkj->bij"}  # By whether a matrix is tall.
_SQUARES = "bik,bkj->bij"

# As each algebra keeps them:
_Iterate = Any
_Factor = Any  # A step's `a I + S`.


class Method(NamedTuple):
    dtype: np.dtype  # Of the products. With float16 the iterate keeps 22 bits.
    preconditioning: str
    # The second step of a pair does not see the first one's rounding, and so can overshoot. Past
    # 1.26 a singular value diverges. The standard coefficients reach 1.20 from a Frobenius norm,
    # which leaves room for 11 bits, but not for bfloat16's 8. Others may leave no room.
    may_pair: bool


@dataclasses.dataclass(frozen=True)
class _Wide:
    """float32 or wider. A step's factor `a I + S` is kept as `(a, S)`.

    A GPU's float32 product rounds its operands to 11 bits. Were `a X` to go through it, later steps
    would amplify that noise 140-fold in a gradient of low rank.
    """

    tall: bool

    def start(self, x: jax.Array) -> jax.Array:
        return x

    def result(self, x: jax.Array) -> jax.Array:
        return SCALE * x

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
    dtype: np.dtype

    def start(self, x: jax.Array) -> jax.Array:
        return (SCALE * x).astype(self.dtype)

    def result(self, x: jax.Array) -> jax.Array:
        return x

    def gram(self, x: jax.Array) -> jax.Array:
        return _product(_GRAM[self.tall], x, x, scale=SCALE**-2)

    def factor(self, gram: jax.Array, coeffs: jax.Array) -> jax.Array:
        return symmetric_product(_SQUARES, gram, gram, jnp.roll(coeffs, 1), gram)

    def times(self, factor: jax.Array, square: jax.Array) -> jax.Array:
        return _product(_SQUARES, factor, square)

    both = times

    def apply(self, factor: jax.Array, x: jax.Array) -> jax.Array:
        return _applied(factor, x, self.tall)


@dataclasses.dataclass(frozen=True)
class _Split:
    """`_Wide` on float16 products, whose operands have the 11 bits that a GPU keeps of float32.

    The iterate is the sum of a high and a low part, and products take the high one.
    """

    tall: bool

    def start(self, x: jax.Array) -> _Iterate:
        return split(SCALE * x, np.dtype(np.float16))

    def result(self, x: _Iterate) -> jax.Array:
        return x[0]

    def gram(self, x: _Iterate) -> jax.Array:
        return _product(_GRAM[self.tall], x[0], x[0], scale=_SQUARE_SCALE / SCALE**2)

    def factor(self, gram: jax.Array, coeffs: jax.Array) -> _Factor:
        a, b, c = coeffs
        return a, _product(_SQUARES, gram, gram, gram, scale=c / _SQUARE_SCALE, weight=b)

    def times(self, factor: _Factor, square: jax.Array) -> jax.Array:
        a, rest = factor
        return _product(_SQUARES, rest, square, square, scale=1 / _SQUARE_SCALE, weight=a)

    def both(self, first: _Factor, second: _Factor) -> _Factor:
        """The steps of a pair have the same `a`."""
        a, rests = first[0], (first[1], second[1])
        return a * a, _product(_SQUARES, *rests, *rests, scale=1 / _SQUARE_SCALE, weight=a)

    def apply(self, factor: _Factor, x: _Iterate) -> _Iterate:
        a, rest = factor
        operands = (x[0], rest) if self.tall else (rest, x[0])
        return split_product(*operands, 1 / _SQUARE_SCALE, a, x)


_Algebra = _Wide | _Narrow | _Split


def _product(
    formula: str,
    x: jax.Array,
    y: jax.Array,
    *addends: jax.Array,
    scale: ArrayLike = 1,
    weight: ArrayLike = 0,
) -> jax.Array:
    return symmetric_product(formula, x, y, jnp.array([scale, 0, weight], jnp.float32), *addends)


def _applied(square: jax.Array, x: jax.Array, tall: bool) -> jax.Array:
    """A tall matrix is worked on from the right, so that it is never transposed in memory."""
    return jnp.einsum("bkj,bij->bki", x, square) if tall else jnp.einsum(_SQUARES, square, x)


def _advance(
    algebra: _Algebra, x: _Iterate, gram: jax.Array, steps: Sequence[jax.Array]
) -> _Iterate:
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
) -> tuple[_Iterate, jax.Array]:
    """The first iterate and its Gram matrix."""
    limits = jnp.finfo(inverse.dtype)
    inverse = jnp.minimum(inverse, limits.max)[:, None, None]  # It overflows for a subnormal norm.
    tiny = float(limits.tiny) ** 0.5
    if preconditioning == "spectral":
        norms = singly_on_cpu(lambda x: jnp.linalg.norm(x, 2, (-2, -1), keepdims=True), x)
        divisor = norms + eps * inverse
        x = x / jnp.maximum(divisor, tiny).astype(x.dtype)
    if preconditioning in ("frobenius", "spectral"):
        return (first := algebra.start(x)), algebra.gram(first)
    # Small rows are about to be scaled up, and their products would underflow in float16.
    measure = _Wide(algebra.tall) if isinstance(algebra, _Split) else algebra
    gram = measure.gram(measure.start(x)).astype(x.dtype)
    if preconditioning == "aol":
        size = jnp.abs(gram).sum(2, keepdims=True)
    else:
        size = jnp.linalg.norm(gram, axis=(1, 2), keepdims=True)
    floor = jnp.clip(_FLOOR * inverse * inverse, tiny, 1 / tiny)
    rows = lax.rsqrt(jnp.maximum(size, floor)).astype(x.dtype)
    x, gram = x * (rows.mT if algebra.tall else rows), gram * rows * rows.mT
    first = algebra.start(x)
    return first, gram.astype(first.dtype) if measure is algebra else algebra.gram(first)


def _algebra(dtype: np.dtype, tall: bool, *, in_pairs: bool) -> _Algebra:
    if dtype == jnp.float16:
        return _Split(tall)
    if dtype == jnp.bfloat16:
        return _Narrow(tall, np.dtype(np.float16) if in_pairs else dtype)
    return _Wide(tall)


def iterate(
    x: jax.Array,
    inverse: jax.Array,
    coeffs: jax.Array,
    steps: int | jax.Array,
    eps: jax.Array,
    method: Method,
) -> jax.Array:
    """`SCALE` times the result for each matrix `x[i] / inverse[i]`. `x[i]` has a norm of at most 1.

    `coeffs` is one row `(a, b, c)` for all `steps`, or rows for one step each, of which the last
    is repeated. The result has the dtype of the products.
    """
    wide, (short, long) = precision.arithmetic_dtype(method.dtype), sorted(x.shape[1:])
    x, table = x.astype(wide), jnp.atleast_2d(coeffs).astype(wide)
    in_pairs = method.may_pair and isinstance(steps, int) and long >= _OBLONG * short
    in_pairs &= len(table) == 1 and (method.dtype != jnp.float16 or short >= _SHORTEST_IN_PAIRS)
    algebra = _algebra(method.dtype, x.shape[1] > x.shape[2], in_pairs=in_pairs)
    iterate, gram = _rescaled(algebra, x, inverse, eps, method.preconditioning)

    def step(i: jax.Array, x: _Iterate) -> _Iterate:
        return _advance(algebra, x, algebra.gram(x), [table[jnp.minimum(i, len(table) - 1)]])

    if not isinstance(steps, int):
        first = _advance(algebra, iterate, gram, [table[0]])
        return algebra.result(lax.fori_loop(1, steps, step, first))
    rows, at_once = [table[min(i, len(table) - 1)] for i in range(steps)], 1 + in_pairs
    for i in range(0, steps, at_once):
        gram = algebra.gram(iterate) if i else gram
        iterate = _advance(algebra, iterate, gram, rows[i : i + at_once])
    return algebra.result(iterate)
