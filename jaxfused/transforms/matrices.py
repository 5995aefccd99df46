"""Which leaves Muon takes as matrices, and how: optax's dimension numbers, resolved and checked."""

import dataclasses
import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import KeyPath, keystr
from optax.contrib import MuonDimensionNumbers

from jaxfused import _trees

_ARGUMENT = "`muon_weight_dimension_numbers`"


@dataclasses.dataclass(frozen=True)
class View:
    """An array as a batch of matrices."""

    shape: tuple[int, ...]
    reduction: tuple[int, ...]
    output: tuple[int, ...]

    @property
    def fan_in(self) -> int:
        return math.prod(self.shape[i] for i in self.reduction)

    @property
    def fan_out(self) -> int:
        return math.prod(self.shape[i] for i in self.output)

    @property
    def _groups(self) -> tuple[tuple[int, ...], ...]:
        if len(self.shape) == 2:  # As in optax, whatever its numbers.
            return (), (0,), (1,)
        taken = self.reduction + self.output
        batch = tuple(i for i in range(len(self.shape)) if i not in taken)
        return batch, self.reduction, self.output

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return tuple(math.prod(self.shape[i] for i in axes) for axes in self._groups)

    @property
    def is_stack(self) -> bool:
        return self.batch_shape[0] > 1

    def to_batch(self, x: jax.Array) -> jax.Array:
        return jnp.transpose(x, sum(self._groups, ())).reshape(self.batch_shape)

    def from_batch(self, x: jax.Array) -> jax.Array:
        order = sum(self._groups, ())
        return x.reshape([self.shape[i] for i in order]).transpose(np.argsort(order).tolist())


def _last_names(path: KeyPath) -> list[str]:
    """The names of a leaf's layer and of the leaf, without that of a Flax box around it."""
    names = ["", "", *(keystr((key,), simple=True) for key in path)]
    is_boxed = names[-1] in ("value", "raw_value")
    return names[-3:-1] if is_boxed else names[-2:]


def _flax(path: KeyPath, rank: int) -> MuonDimensionNumbers | None:
    layer, name = _last_names(path)
    if name != "kernel" or rank < 2:
        return None
    inputs = 1 if layer in ("query", "key", "value") else rank - 1  # Their heads are outputs.
    return MuonDimensionNumbers(range(inputs), range(inputs, rank))


def _equinox(path: KeyPath, rank: int) -> MuonDimensionNumbers | None:
    is_weight = _last_names(path)[1] in ("weight", "weight_ih", "weight_hh")
    return MuonDimensionNumbers(range(1, rank), 0) if is_weight and rank >= 2 else None


_LAYOUTS: dict[str | None, Callable[[KeyPath, int], MuonDimensionNumbers | None]] = {
    None: lambda _, rank: MuonDimensionNumbers() if rank == 2 else None,
    "flax": _flax,
    "equinox": _equinox,
}


def check(numbers: Any) -> None:
    if isinstance(numbers, str) and numbers not in _LAYOUTS:
        raise ValueError(f"{_ARGUMENT} may name 'flax' or 'equinox', but is {numbers!r}.")


def _is_entry(x: Any) -> bool:
    return x is None or isinstance(x, MuonDimensionNumbers)


def _from_tree(numbers: Any, leaves: dict[KeyPath, Any], tree: Any) -> dict[KeyPath, Any]:
    """The entry at each leaf's path or above it."""
    entries = dict(jax.tree.leaves_with_path(numbers, is_leaf=_is_entry))
    nodes = jax.tree.leaves_with_path(tree, is_leaf=lambda x: x is None)
    known = {path[:n] for path, _ in nodes for n in range(len(path) + 1)}
    for path, entry in entries.items():
        if not _is_entry(entry):
            raise TypeError(
                f"{_ARGUMENT} must hold `MuonDimensionNumbers` or None, but has {entry!r} at "
                f"`params{keystr(path)}`."
            )
        if entry is not None and leaves and path not in known:
            raise ValueError(
                f"{_ARGUMENT} has an entry for `params{keystr(path)}`, which is missing."
            )
    found = {}
    for path in leaves:
        above = [path[:n] for n in range(len(path) + 1) if path[:n] in entries]
        if not above:
            raise ValueError(
                f"{_ARGUMENT} has no entry for `params{keystr(path)}`. None sends a leaf to Adam."
            )
        found[path] = entries[above[0]]
    return found


def _view(path: KeyPath, shape: tuple[int, ...], numbers: MuonDimensionNumbers) -> View:
    rank = len(shape)
    reduction, output = (tuple(map(operator.index, np.ravel(axes))) for axes in numbers)
    axes = reduction + output
    in_range = rank >= 2 and all(-rank <= i < rank for i in axes)
    if not in_range or len({i % rank for i in axes}) < len(axes):
        raise ValueError(
            f"{_ARGUMENT} gives `params{keystr(path)}`, of shape {shape}, the axes {reduction} "
            f"and {output}. They must be different axes of an array that has two or more."
        )
    return View(shape, tuple(i % rank for i in reduction), tuple(i % rank for i in output))


def views(numbers: Any, tree: Any) -> dict[KeyPath, View]:
    """A view of each leaf that Muon takes."""
    leaves = {path: x for path, x in _trees.by_path(tree).items() if hasattr(x, "shape")}
    if numbers is None or isinstance(numbers, str):
        found = {path: _LAYOUTS[numbers](path, len(x.shape)) for path, x in leaves.items()}
    else:
        found = _from_tree(numbers(tree) if _trees.is_function(numbers) else numbers, leaves, tree)
    return {path: _view(path, leaves[path].shape, x) for path, x in found.items() if x is not None}
