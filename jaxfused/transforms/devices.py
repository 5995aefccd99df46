"""Sums over the devices of a `shard_map` or `pmap`, for `axis_name=`."""

import collections
import dataclasses
import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import jax
from jax import lax

AxisName = Hashable | Sequence[Hashable]


def _size(name: Hashable) -> int:
    try:
        return lax.axis_size(name)
    except (NameError, TypeError) as error:
        raise ValueError(
            f"`axis_name` holds {name!r}, but no `shard_map`, `pmap` or `vmap` around this call "
            "has such an axis. Under plain `jit` norms are global already, so leave it out there."
        ) from error


def _varying(x: Any) -> frozenset[Hashable]:
    return jax.typeof(x).manual_axis_type.varying


@dataclasses.dataclass(frozen=True)
class Spread:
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


def names_of(axis_name: AxisName) -> tuple[Hashable, ...]:
    return tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)


def spread(leaves: Sequence[Any], axis_name: AxisName) -> Spread:
    """Where types do not say what varies, as in `pmap`, each device's leaves count as its own."""
    if axis_name is None:
        return Spread((), (1,) * len(leaves))
    names = names_of(axis_name)
    sizes = {name: _size(name) for name in names}
    manual = jax.sharding.get_abstract_mesh().manual_axes
    typed = {name for name in names if name in manual and name in _varying(lax.axis_index(name))}
    same_along = [typed - _varying(leaf) for leaf in leaves]
    axes = tuple(name for name in sizes if not all(name in same for same in same_along))
    return Spread(axes, tuple(math.prod(sizes[a] for a in axes if a in s) for s in same_along))
