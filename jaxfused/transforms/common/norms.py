"""Norms that are right over a dtype's whole range, in one pass.

Squares of float32 overflow from 2e19 on, and vanish below 1e-23. So a pass takes three sums: of the
plain squares, of squares scaled down, and of squares scaled up. Whichever is in range is used.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Hashable, Sequence, Set
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import keystr

from jaxfused import _trees, fusion
from jaxfused._types import Leaf, Operand, PyTree, Updates
from jaxfused.internals import types
from jaxfused.transforms.common import misuse, precision

AxisName = Hashable | Sequence[Hashable]


def named_axes(axis_name: AxisName) -> tuple[Hashable, ...] | None:
    if axis_name is None:
        return None
    if isinstance(axis_name, Set):  # Every process must find the same order.
        return tuple(sorted(axis_name, key=str))
    return tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)


def _size(name: Hashable) -> int:
    try:
        return lax.axis_size(name)
    except (NameError, TypeError) as error:
        raise ValueError(
            f"`axis_name` holds {name!r}, but no `shard_map`, `pmap` or `vmap` around this call "
            "has such an axis. Under plain `jit` norms are global already, so leave it out there."
        ) from error


@dataclasses.dataclass(frozen=True)
class _Replication:
    """The axes to sum over, and for each leaf the number of devices that hold the same values."""

    axes: tuple[Hashable, ...]
    replicas: tuple[int, ...]

    def total(self, terms: Sequence[jax.Array], zero: jax.Array) -> jax.Array:
        """The sum of a scalar for each leaf, in which a replicated leaf counts once."""
        sums: dict[int, jax.Array] = collections.defaultdict(lambda: zero)
        for term, replicas in zip(terms, self.replicas, strict=True):
            sums[replicas] = lax.add(sums[replicas], term)
        shares = [x if replicas == 1 else x / replicas for replicas, x in sums.items()]
        local = functools.reduce(lax.add, shares or [zero])
        return lax.psum(local, self.axes) if self.axes else local


def _replication(leaves: Sequence[Leaf], names: Sequence[Hashable] = ()) -> _Replication:
    """Where types do not say what varies, as in `pmap`, each device's leaves count as its own."""
    if not names:
        return _Replication((), (1,) * len(leaves))
    sizes = {name: _size(name) for name in names}
    manual = jax.sharding.get_abstract_mesh().manual_axes
    typed = {
        name for name in names if name in manual and name in types.varying(lax.axis_index(name))
    }
    same_along = [typed - types.varying(leaf) for leaf in leaves]
    axes = tuple(name for name in sizes if not all(name in same for same in same_along))
    return _Replication(
        axes, tuple(math.prod(sizes[a] for a in axes if a in s) for s in same_along)
    )


class _Range(NamedTuple):
    shrink: float  # Keeps the sum of 2^35 of the largest squares finite.
    grow: float  # Keeps the square of the smallest number above zero.
    tiny: float  # Below this sum, squares that underflowed could matter.


_RANGES = {
    np.dtype(np.float32): _Range(2.0**-82, 2.0**80, 2.0**-60),
    np.dtype(np.float64): _Range(2.0**-560, 2.0**600, 2.0**-800),
}


# Under `jit`, so that leaves of one shape are traced once.
@functools.partial(jax.jit, static_argnums=1)
def _three_sums(leaf: jax.Array, dtype: np.dtype) -> list[jax.Array]:
    if jnp.iscomplexobj(leaf):
        return jax.tree.map(lax.add, _three_sums(leaf.real, dtype), _three_sums(leaf.imag, dtype))
    x, limits = jnp.asarray(leaf).astype(dtype), _RANGES[dtype]
    # Not `(x * s) ** 2`: on a single element XLA turns that into `x**2 * s**2`, which overflows.
    factors, size = np.array([limits.shrink, limits.grow], dtype), lax.abs(x)
    scaled = (lax.mul(lax.abs(lax.mul(x, s)), lax.mul(size, s)) for s in factors)
    return [lax.reduce_sum(squares, range(x.ndim)) for squares in (lax.mul(x, x), *scaled)]


def dtype_of(leaves: Sequence[Leaf]) -> np.dtype:
    """The dtype of the leaves' norm."""
    return np.finfo(precision.arithmetic_dtype(*map(precision.dtype_of, leaves))).dtype


def scaled_norm(leaves: Sequence[Leaf], axis_name: AxisName = None) -> tuple[jax.Array, jax.Array]:
    """A power of two, and the norm of the leaves times it, which is in range."""
    if (names := named_axes(axis_name)) is None:
        return _scaled_norm(_replication(leaves), leaves)
    shift, norm = _scaled_norm(_replication(leaves, names), leaves)
    return shift, fusion.watch.watched(norm, rule=misuse.ReplicationIsKnown(names))


_fused_local_norm = fusion.memoized(scaled_norm)


def fused_norm(
    leaves: Sequence[Leaf], axis_name: AxisName, implementation: fusion.Implementation
) -> tuple[jax.Array, jax.Array]:
    """`scaled_norm` as a fused function."""
    if axis_name is None:
        return _fused_local_norm(leaves, implementation=implementation)
    norm = functools.partial(scaled_norm, axis_name=axis_name)
    return fusion.fuse_fn(norm, implementation=implementation)(leaves)


def _totals(where: _Replication, leaves: Sequence[Leaf]) -> list[jax.Array]:
    dtype = dtype_of(leaves)
    # Without the barrier XLA merges all small leaves' sums into one loop, which for a thousand
    # leaves takes minutes to compile. On JAX 0.10's CPU back end it does so all the same.
    sums = lax.optimization_barrier([_three_sums(leaf, dtype) for leaf in leaves])
    return [where.total([three[i] for three in sums], jnp.zeros((), dtype)) for i in range(3)]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _scaled_norm(where: _Replication, leaves: Sequence[Leaf]) -> tuple[jax.Array, jax.Array]:
    plain, shrunk, grown = _totals(where, leaves)
    limits = _RANGES[dtype_of(leaves)]

    def pick(if_huge: Operand, if_tiny: Operand, otherwise: Operand) -> jax.Array:
        finite = jnp.where(plain < limits.tiny, if_tiny, otherwise)
        return jnp.where(jnp.isinf(plain), if_huge, finite)

    shift = pick(limits.shrink, limits.grow, jnp.ones_like(plain))
    return shift, jnp.sqrt(pick(shrunk, grown, plain))


@_scaled_norm.defjvp
def _scaled_norm_jvp(where: _Replication, primals: PyTree, tangents: PyTree) -> Any:
    """Through the unit vector, since the derivatives of the three sums leave the range."""
    shift, norm = _scaled_norm(where, *primals)
    inverse, zero = 1 / jnp.where(norm == 0, 1, norm), jnp.zeros_like(norm)

    def along(leaf: Leaf, tangent: Leaf) -> jax.Array:
        if not precision.is_inexact(leaf):
            return zero
        unit = scaled(leaf, (shift, inverse))
        return jnp.sum(jnp.conj(unit) * lax.convert_element_type(tangent, unit.dtype)).real

    total = where.total(list(map(along, *primals, *tangents)), zero)
    return (shift, norm), (jnp.zeros_like(shift), total * shift)


def scaled(leaf: Leaf, factors: Sequence[jax.Array]) -> jax.Array:
    """Applies the factors in turn, since their product can be out of range."""
    wide = precision.arithmetic_dtype(precision.dtype_of(leaf), *(f.dtype for f in factors))
    return functools.reduce(lax.mul, [lax.convert_element_type(x, wide) for x in (leaf, *factors)])


def numeric_leaves(tree: PyTree, name: str) -> list[Leaf]:
    leaves = {path: x for path, x in _trees.by_path(tree).items() if not _trees.is_float0(x)}
    for path, leaf in leaves.items():
        if not _trees.is_numeric(leaf):
            raise TypeError(f"`{name}{keystr(path)}` must be an array or None, but is {leaf!r}.")
    return list(leaves.values())


def gradient_leaves(grads: Updates) -> list[Leaf]:
    """The leaves that count in the norm of a clip or a guard."""
    return [x for x in numeric_leaves(grads, "grads") if precision.is_inexact(x)]
