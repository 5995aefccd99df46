"""Orthogonalizes many leaves: what `each_matrix` does to a batch, on each kind of device."""

import dataclasses
from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxfused import fusion
from jaxfused.fusion import Products
from jaxfused.transforms.common import norms
from jaxfused.transforms.matrix import newton_schulz
from jaxfused.transforms.matrix.views import View

# Momentum can be twice the largest gradient. It comes here times this, and so stays finite.
HEADROOM = 0.25
# The tiles of the kernel, and the 16 bytes that cuBLAS's fast products need in a row.
_MULTIPLES = 128, 8
_MOST_PADDING = 0.25


@jax.jit  # So that leaves of one shape are traced once.
def _normalizers(x: jax.Array, eps: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Two factors whose product, which may be out of range, is `1 / (norm(x) + HEADROOM * eps)`."""
    shift, norm = norms.scaled_norm([x])
    divisor = norm + jnp.asarray(eps).astype(norm.dtype) * HEADROOM * shift
    return shift, 1 / jnp.where(divisor == 0, 1, divisor)


# JAX cannot transpose its own barrier where only some operands have a derivative.
_barrier = jax.custom_jvp(lax.optimization_barrier)
_barrier.defjvp(lambda primals, tangents: (_barrier(*primals), *tangents))


def _padding(side: int) -> int:
    """Rows or columns of zeros, which stay zero and change no other."""
    return next((n for m in _MULTIPLES if (n := -side % m) <= _MOST_PADDING * side), 0)


@dataclasses.dataclass(frozen=True)
class Iteration:
    """The static arguments of the iteration."""

    method: newton_schulz.Method
    steps: int | None  # None if the number is traced.
    matmul_precision: str | None  # As it was when the step was traced.
    may_narrow: bool  # Whether float16 may stand in for what a GPU makes of float32 operands.

    def on(self, products: Products) -> newton_schulz.Method:
        if products is Products.UNKNOWN:
            return self.method._replace(may_pair=False)
        narrows = self.may_narrow and products is Products.TF32
        return self.method._replace(dtype=np.dtype(np.float16)) if narrows else self.method


@dataclasses.dataclass(frozen=True)
class _Batch:
    """A `BatchFunction`. Its arrays are the matrices and, if those are known, their normalizers."""

    iteration: Iteration
    view: View  # Of one matrix.

    def __call__(
        self, arrays: Sequence[jax.Array], shared: Sequence[jax.Array], products: Products
    ) -> list[jax.Array]:
        (leaves, *factors), (coeffs, eps, *traced_steps) = arrays, shared
        method, batch = self.iteration.on(products), jax.vmap(self.view.to_matrix)(leaves)
        # Without the barrier XLA works the factors out again for every element.
        shift, inverse = _barrier(factors or [*jax.vmap(_normalizers, (0, None))(batch, eps)])
        x, (_, rows, columns) = jax.vmap(norms.scaled)(batch, (shift, inverse)), batch.shape
        if products is Products.TF32 and method.dtype.itemsize == 2:
            x = jnp.pad(x, [(0, 0), (0, _padding(rows)), (0, _padding(columns))])
        steps = self.iteration.steps or traced_steps[0]
        with jax.default_matmul_precision(self.iteration.matmul_precision):
            x = newton_schulz.iterate(x, HEADROOM * shift * inverse, coeffs, steps, eps, method)
        return [jax.vmap(self.view.from_matrix)(x[:, :rows, :columns])]


def narrowed(direction: jax.Array, iteration: Iteration) -> jax.Array:
    """As a batch gets it. float64 has a wider range, so it is narrowed only over its norm."""
    return direction if direction.dtype == jnp.float64 else direction.astype(iteration.method.dtype)


def orthogonalize(
    directions: Sequence[jax.Array],
    views: Sequence[View],
    iterations: Sequence[Iteration],
    shared: Sequence[jax.Array],
    axis_names: tuple[Hashable, ...] | None,
) -> list[jax.Array]:
    """Each direction's result. `shared` is the coefficients, `eps`, and any traced step count."""
    works, leaves = [], []
    for x, view, iteration in zip(directions, views, iterations, strict=True):
        # The launch that makes a direction also takes its norm. A stack's are left to its batch,
        # since the kernels do not tile every stack well.
        factors = () if view.batch_axes else _normalizers(x, shared[1])
        short, long = sorted((view.fan_in, view.fan_out))
        fn, axes = _Batch(iteration, view.of_one), (view.batch_axes, *[()] * len(factors))
        works.append(fusion.Work(fn, axes, (x.dtype,), cost=short * short * (long + short)))
        leaves.append([narrowed(x, iteration), *factors])
    results = fusion.each_matrix(works, leaves, shared, axis_names)
    return [x * (1 / newton_schulz.SCALE) for (x,) in results]
