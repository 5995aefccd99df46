"""SOAP's refresh for a batch: a step of the QR algorithm, from products and small factorizations.

A basis `B` has an eigenvector in each row, and a statistic `A` is kept in it, as `M = B A B'`. The
paper sorts the rows by `M`'s diagonal, and orthonormalizes those of `B A`. With `M = U' U` these
are the rows of `U' (U B)`. A lower triangular factor changes nothing for Gram-Schmidt, so `U B`
gives the same result, and with rows of unit length it is well conditioned where `B A` is not.

Each entry of `M` is exact relative to its own row's and column's size, and Cholesky's method does
not depend on those sizes. So products with 11 bits resolve eigenvalues of any range.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxfused.transforms.matrix.lapack import singly_on_cpu
from jaxfused.transforms.matrix.soap.products import product
from jaxfused.transforms.matrix.soap.state import Side

_BLOCK = 256  # The most rows that a library's factorization gets. Products do the rest.
_ROW_MULTIPLE = 8  # cuBLAS's fast products need 16 bytes.
_FLOAT16_SCALE = 2.0**12  # For entries up to 1. It keeps small ones clear of subnormals.
_MOST_PASSES = 4

_exact = functools.partial(product, precision=lax.Precision.HIGHEST)


def _adjoint(x: jax.Array) -> jax.Array:
    return jnp.conj(x).mT


def _diagonal(x: jax.Array) -> jax.Array:
    return jnp.diagonal(x, axis1=-2, axis2=-1).real


def _eye(like: jax.Array) -> jax.Array:
    return jnp.eye(like.shape[-1], dtype=bool)[None]


def _scaled(x: jax.Array, *factors: jax.Array) -> jax.Array:
    return functools.reduce(lambda x, factor: x * factor.astype(x.dtype), factors, x)


def _lengths(x: jax.Array) -> jax.Array:
    return jnp.linalg.norm(x, axis=-1, keepdims=True)


@dataclasses.dataclass(frozen=True)
class Method:
    """How exact the products and the statistics are."""

    dtype: np.dtype
    in_float16: bool  # Whether the operands of large products are.
    statistic_dtype: np.dtype  # To which a step rounded what it added.

    @property
    def eps(self) -> float:
        """Of the operands."""
        return float(jnp.finfo(jnp.float16 if self.in_float16 else self.dtype).eps)

    @property
    def tolerance(self) -> float:
        """For the distance from orthonormal, which the last correction squares."""
        return self.eps**0.5

    def operand(self, x: jax.Array) -> jax.Array:
        return (_FLOAT16_SCALE * x).astype(jnp.float16) if self.in_float16 else x

    def value(self, operand: jax.Array) -> jax.Array:
        return operand.astype(self.dtype) / _FLOAT16_SCALE if self.in_float16 else operand

    def product(self, x: jax.Array, y: jax.Array, *, adjoint_y: bool = False) -> jax.Array:
        """Of two operands."""
        if not self.in_float16:
            return _exact(x, y, adjoint_y=adjoint_y)
        result = product(x, y, lax.Precision.DEFAULT, self.dtype, adjoint_y=adjoint_y)
        return result * _FLOAT16_SCALE**-2

    def overlaps(self, x: jax.Array, y: jax.Array) -> jax.Array:
        """Of each row of one operand with each of another."""
        return self.product(x, y, adjoint_y=True)


def _block_length(side: int) -> int:
    blocks = -(-side // _BLOCK)
    return -(-side // (blocks * _ROW_MULTIPLE)) * _ROW_MULTIPLE


def _padded(x: jax.Array) -> jax.Array:
    """With an identity, to whole blocks."""
    side = x.shape[-1]
    more = -side % _block_length(side)
    x = jnp.pad(x, [(0, 0), (0, more), (0, more)])
    return jnp.where(_eye(x) & (jnp.arange(side + more) >= side)[None, None], 1, x)


def _zeros_after(x: jax.Array) -> jax.Array:
    """For a loop's carry. XLA may make constant zeros for all batches before the first starts."""
    return jnp.broadcast_to(jnp.nan_to_num(x[:, :1, :1]) * 0, x.shape)


def _by_blocks(
    rows_of: Callable[[Callable[..., jax.Array], jax.Array], jax.Array], like: jax.Array
) -> jax.Array:
    """Fills an operand from the top, with `rows_of(block, the operand so far)`.

    A loop multiplies by the zeros too, but is compiled once where a recursion has many shapes.
    """
    length = _block_length(like.shape[-1])

    def step(i: jax.Array, done: jax.Array) -> jax.Array:
        def block(x: jax.Array, axis: int = 1) -> jax.Array:
            return lax.dynamic_slice_in_dim(x, i * length, length, axis)

        return lax.dynamic_update_slice_in_dim(done, rows_of(block, done), i * length, 1)

    return lax.fori_loop(0, like.shape[-1] // length, step, _zeros_after(like))


def _solved(square: jax.Array, rows: jax.Array) -> jax.Array:
    """`inv(cholesky(square)) @ rows`."""

    def solve(square: jax.Array, rows: jax.Array) -> jax.Array:
        factor = lax.linalg.cholesky(square, symmetrize_input=False)
        return lax.linalg.triangular_solve(factor, rows, left_side=True, lower=True)

    return singly_on_cpu(solve, square, rows)


def _upper_factor(matrix: jax.Array, method: Method) -> jax.Array:
    """The operand `U` with `U' U = matrix`. It has rounding errors below its diagonal."""

    def rows_of(block: Callable[..., jax.Array], done: jax.Array) -> jax.Array:
        rest = block(matrix) - method.product(_adjoint(block(done, 2)), done)
        return method.operand(_solved(block(rest, 2), rest))

    return _by_blocks(rows_of, method.operand(matrix))


def _gram_schmidt(vectors: jax.Array, method: Method) -> jax.Array:
    """One pass over an operand's rows, a block at a time."""

    def rows_of(block: Callable[..., jax.Array], done: jax.Array) -> jax.Array:
        overlaps = method.operand(method.overlaps(block(vectors), done))
        rest = method.operand(method.value(block(vectors)) - method.product(overlaps, done))
        gram = method.overlaps(rest, rest)
        # Rows that are too alike for the factorization then come apart in the next pass.
        gram *= jnp.where(_eye(gram), 1 + 32 * jnp.finfo(gram.dtype).eps, 1).astype(gram.dtype)
        return method.operand(_solved(gram, method.value(rest)))

    return _by_blocks(rows_of, vectors)


def _orthonormal(vectors: jax.Array, method: Method) -> tuple[jax.Array, jax.Array]:
    """An operand's rows made orthonormal in their order, and for each matrix whether they are."""

    def is_unfinished(carry: tuple[jax.Array, ...]) -> jax.Array:
        passes, *_, distance = carry
        return (passes < _MOST_PASSES) & jnp.any(distance > method.tolerance)

    def one_pass(carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        vectors = _gram_schmidt(carry[1], method)
        gram = method.overlaps(vectors, vectors)
        error = jnp.where(_eye(gram), gram - 1, gram)
        correction = method.operand(jnp.where(_eye(gram), error / 2, jnp.tril(error)))
        return carry[0] + 1, vectors, correction, _lengths(error)

    far = jnp.full((*vectors.shape[:2], 1), jnp.inf, jnp.finfo(method.dtype).dtype)
    start: tuple[jax.Array, ...] = jnp.int32(0), vectors, _zeros_after(vectors), far
    _, vectors, correction, distance = lax.while_loop(is_unfinished, one_pass, start)
    is_done = (distance <= method.tolerance).all((1, 2))  # Not `max`, which may drop a NaN.
    # One more pass to first order, which gives back the bits that the operands lack.
    return method.value(vectors) - method.product(correction, vectors), is_done


def _definite(correlations: jax.Array, method: Method) -> jax.Array:
    """The correlations, shrunk by as much as rounding may have taken from an eigenvalue.

    The statistic's errors add up as the length of a row, and those of the factor as its square.
    The last share covers float32's own sums. At a fixed point there is no correlation to shrink.
    """
    lengths = _lengths(jnp.where(_eye(correlations), 1, correlations))
    shift = float(jnp.finfo(method.statistic_dtype).eps) * lengths + method.eps * lengths**2
    factors = lax.rsqrt(1 + shift + float(jnp.finfo(method.dtype).eps) ** 0.6)
    return jnp.where(_eye(correlations), 1, _scaled(correlations, factors, factors.mT))


def _qr_step(side: Side, method: Method) -> tuple[Side, jax.Array]:
    """For sides in order. It also says which succeeded."""
    length, limits = side.basis.shape[-1], jnp.finfo(method.dtype)
    values = _diagonal(side.statistic)
    # Beside a smaller value, entries have lost their digits to underflow.
    is_alive = values > limits.tiny / limits.eps
    roots = jnp.sqrt(jnp.where(is_alive, values, 0))
    inverses = jnp.where(is_alive, lax.rsqrt(values), 0)

    def in_units(x: jax.Array) -> jax.Array:
        """Column `j` of row `i`, from units of `roots[j]` to those of `roots[i]`."""
        ratios = jnp.pad(inverses[:, :, None] * roots[:, None], [(0, 0), *[(0, more)] * 2])
        return jnp.where(_eye(x), x, jnp.triu(_scaled(x, ratios)))

    basis = _padded(side.basis)
    more = basis.shape[-1] - length
    correlations = _scaled(side.statistic, inverses[:, :, None], inverses[:, None])
    correlations = _padded(_definite(correlations, method))
    upper = in_units(method.value(_upper_factor(correlations, method)))
    lengths = _lengths(upper)
    unit_rows = method.operand(_scaled(upper, 1 / lengths))
    vectors = method.operand(method.product(unit_rows, method.operand(basis)))
    basis, is_done = _orthonormal(vectors, method)
    # The statistic is `(U B)' (U B)`, so in the new basis it is `T T'`, where `T = B_new (U B)'`.
    triangle = method.overlaps(method.operand(basis), vectors)
    triangle = in_units(_scaled(triangle, lengths.mT))
    lengths = _lengths(triangle)
    unit_rows = method.operand(_scaled(triangle, 1 / lengths))
    statistic = method.overlaps(unit_rows, unit_rows)[:, :length, :length]
    sizes = roots[:, :, None] * lengths[:, :length]
    return Side(_scaled(statistic, sizes, sizes.mT), basis[:, :length, :length]), is_done


def _from_scratch(side: Side) -> Side:
    """By the library's eigendecomposition. If even that fails, the side stays as it is."""
    largest = jnp.maximum(_diagonal(side.statistic).max(), jnp.finfo(side.basis.dtype).tiny)
    statistic = jnp.nan_to_num(
        side.statistic / largest.astype(side.basis.dtype), posinf=0, neginf=0
    )
    # One form of product serves twice, since the statistic is its own adjoint.
    turned = functools.partial(_exact, _adjoint(side.basis)[None], adjoint_y=True)
    values, vectors = jnp.linalg.eigh(turned(turned(statistic[None]))[0])
    values = (largest * jnp.maximum(values[::-1], 0)).astype(vectors.dtype)
    new, is_finite = Side(jnp.diag(values), _adjoint(vectors)[::-1]), jnp.isfinite(vectors).all()
    return jax.tree.map(functools.partial(jnp.where, is_finite), new, side)


def permuted(matrix: jax.Array, rows: jax.Array, columns: jax.Array) -> jax.Array:
    """By single entries. For whole columns XLA would store the state transposed, and copy it."""
    return matrix.at[rows[:, None], columns[None]].get(
        mode="promise_in_bounds", wrap_negative_indices=False
    )


def refreshed(sides: Side, method: Method) -> tuple[Side, jax.Array]:
    """The sides in their new bases, and for each new eigenvector the old one that it follows.

    One that is still the identity, or whose step fails, gets a whole eigendecomposition.
    """
    # A statistic that has overflowed starts again, or its basis would never move.
    is_finite = jnp.isfinite(_diagonal(sides.statistic)).all(1)
    sides = sides._replace(statistic=jnp.where(is_finite[:, None, None], sides.statistic, 0))
    values = _diagonal(sides.statistic)
    order = jnp.argsort(values, axis=1, descending=True).astype(jnp.int32)
    is_new = (_diagonal(sides.basis) == 1).all(1) & (values > 0).any(1)

    def in_order(side: Side, order: jax.Array) -> Side:
        return Side(permuted(side.statistic, order, order), side.basis[order])

    def redo_one(carry: tuple[Side, jax.Array]) -> tuple[Side, jax.Array]:
        new, is_left = carry
        i = jnp.argmax(is_left)
        own = _from_scratch(in_order(*jax.tree.map(lambda x: x[i], (sides, order))))
        return jax.tree.map(lambda x, y: x.at[i].set(y), new, own), is_left.at[i].set(False)

    new, is_done = _qr_step(jax.vmap(in_order)(sides, order), method)
    return lax.while_loop(lambda x: x[1].any(), redo_one, (new, is_new | ~is_done))[0], order
