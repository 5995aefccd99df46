"""The global norm, right over a dtype's whole range in one pass, and clipping by it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.tree_util import keystr
from jax.typing import ArrayLike

from jaxfused import _trees
from jaxfused.transforms import hyperparameters, precision


class _Range(NamedTuple):
    shrink: float  # Keeps the sum of 2^35 of the largest squares finite.
    grow: float  # Keeps the square of the smallest number above zero.
    tiny: float  # Below this sum, squares that underflowed could matter.


_RANGES = {
    np.dtype(np.float32): _Range(2.0**-82, 2.0**80, 2.0**-60),
    np.dtype(np.float64): _Range(2.0**-560, 2.0**600, 2.0**-800),
}

Measure = Callable[[Sequence[Any]], tuple[jax.Array, jax.Array]]


# Under `jit`, so that leaves of one shape are traced once.
@functools.partial(jax.jit, static_argnums=1)
def _three_sums(leaf: jax.Array, dtype: np.dtype) -> list[jax.Array]:
    if jnp.iscomplexobj(leaf):
        return jax.tree.map(lax.add, _three_sums(leaf.real, dtype), _three_sums(leaf.imag, dtype))
    x, limits = leaf.astype(dtype), _RANGES[dtype]
    # Not `(x * s) ** 2`: on a single element XLA turns that into `x**2 * s**2`, which overflows.
    scaled = (jnp.abs(x * s) * (jnp.abs(x) * s) for s in (limits.shrink, limits.grow))
    return [jnp.sum(squares) for squares in (x * x, *scaled)]


@jax.custom_jvp
def scaled_norm(leaves: Sequence[Any]) -> tuple[jax.Array, jax.Array]:
    """A power of two, and the norm of the leaves times it, which is in range."""
    dtype = np.finfo(precision.arithmetic_dtype(*map(precision.dtype_of, leaves))).dtype
    totals, limits = [jnp.zeros((), dtype)] * 3, _RANGES[dtype]
    # Without the barrier XLA merges all small leaves' sums into one loop, which for a thousand
    # leaves takes minutes to compile. On JAX 0.10's CPU back end it does so all the same.
    for sums in lax.optimization_barrier([_three_sums(leaf, dtype) for leaf in leaves]):
        totals = list(map(lax.add, totals, sums))
    plain, shrunk, grown = totals

    def pick(if_huge: Any, if_tiny: Any, otherwise: Any) -> jax.Array:
        finite = jnp.where(plain < limits.tiny, if_tiny, otherwise)
        return jnp.where(jnp.isinf(plain), if_huge, finite)

    shift = pick(limits.shrink, limits.grow, jnp.ones_like(plain))
    return shift, jnp.sqrt(pick(shrunk, grown, plain))


@scaled_norm.defjvp
def _scaled_norm_jvp(primals: Any, tangents: Any) -> Any:
    """Through the unit vector, since the derivatives of the three sums leave the range."""
    shift, norm = scaled_norm(*primals)
    inverse, along = 1 / jnp.where(norm == 0, 1, norm), jnp.zeros_like(norm)
    for leaf, tangent in zip(*primals, *tangents, strict=True):
        if precision.is_inexact(leaf):
            unit = _scaled(leaf, (shift, inverse))
            along += jnp.sum(jnp.conj(unit) * lax.convert_element_type(tangent, unit.dtype)).real
    return (shift, norm), (jnp.zeros_like(shift), along * shift)


def _scaled(leaf: Any, factors: Sequence[jax.Array]) -> jax.Array:
    """Applies the factors in turn, since their product can be out of range."""
    wide = precision.arithmetic_dtype(precision.dtype_of(leaf), factors[0].dtype)
    return functools.reduce(lax.mul, [lax.convert_element_type(x, wide) for x in (leaf, *factors)])


def _numeric_leaves(tree: Any, name: str) -> list[Any]:
    leaves = {path: x for path, x in _trees.by_path(tree).items() if not _trees.is_float0(x)}
    for path, leaf in leaves.items():
        if not _trees.is_numeric(leaf):
            raise TypeError(f"`{name}{keystr(path)}` must be an array or None, but is {leaf!r}.")
    return list(leaves.values())


def global_norm(tree: Any, measure: Measure) -> jax.Array:
    """`measure` is `scaled_norm`, or a faster function with its results."""
    shift, norm = measure(_numeric_leaves(tree, "updates"))
    return norm / lax.stop_gradient(shift)


def _factors(shift: jax.Array, norm: jax.Array, max_norm: Any) -> list[jax.Array]:
    """Factors that clip when applied in turn."""
    limit = jnp.asarray(max_norm).astype(norm.dtype)
    within = norm <= limit * shift  # False for NaN, which then reaches every element.
    inverse = 1 / jnp.where(within, 1, norm)  # Guarded, for a finite derivative at zero.
    return [jnp.where(within, 1, factor) for factor in (shift, inverse, limit)]


def clip_by_global_norm(
    max_norm: ArrayLike, measure: Measure
) -> optax.GradientTransformationExtraArgs:
    """`measure` is `scaled_norm`, or a faster function with its results."""
    hyperparameters.check_not_negative("max_norm", max_norm)

    def update(updates: Any, state: Any, params: Any = None, **_: Any) -> tuple[Any, Any]:
        _trees.check_shapes(updates, params, "params", per_example=True)
        leaves = [x for x in _numeric_leaves(updates, "grads") if precision.is_inexact(x)]
        factors = _factors(*measure(leaves), hyperparameters.widen(max_norm))

        def clip(grad: Any) -> Any:
            if not precision.is_inexact(grad):
                return grad
            return lax.convert_element_type(_scaled(grad, factors), precision.dtype_of(grad))

        return jax.tree.map(clip, updates), state

    return optax.GradientTransformationExtraArgs(lambda params: optax.EmptyState(), update)
