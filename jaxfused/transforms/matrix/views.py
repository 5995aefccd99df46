"""Which leaves Muon takes as matrices, and how: optax's dimension numbers, resolved and checked."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import KeyPath, keystr
from optax.contrib import MuonDimensionNumbers

from jaxfused import _trees
from jaxfused._types import PyTree
from jaxfused.transforms.matrix.frameworks import LAYOUTS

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
        return self.batch_shape[0] != 1  # It may be symbolic.

    def to_batch(self, x: jax.Array) -> jax.Array:
        return jnp.transpose(x, sum(self._groups, ())).reshape(self.batch_shape)

    def from_batch(self, x: jax.Array) -> jax.Array:
        order = sum(self._groups, ())
        return x.reshape([self.shape[i] for i in order]).transpose(np.argsort(order).tolist())


def check(numbers: PyTree) -> None:
    if isinstance(numbers, str) and numbers not in LAYOUTS:
        raise ValueError(f"{_ARGUMENT} may name 'flax' or 'equinox', but is {numbers!r}.")


def _is_entry(x: PyTree) -> bool:
    return x is None or isinstance(x, MuonDimensionNumbers)


def _is_hole(x: PyTree) -> bool:
    return x is None or isinstance(x, optax.MaskedNode)


def _from_layout(name: str, leaves: dict[KeyPath, Any], tree: PyTree) -> dict[KeyPath, Any]:
    found = LAYOUTS[name](tree, {path: x.shape for path, x in leaves.items()})
    if not found and (left := [path for path, x in leaves.items() if len(x.shape) >= 2]):
        raise ValueError(
            f"{_ARGUMENT} is {name!r}, but no leaf is the weight of such a layer, not even "
            f"`params{keystr(left[0])}`. Adam would take them all."
        )
    return found


def _from_tree(numbers: PyTree, leaves: dict[KeyPath, Any], tree: PyTree) -> dict[KeyPath, Any]:
    """The entry at each leaf's path or above it."""
    entries = dict(jax.tree.leaves_with_path(numbers, is_leaf=_is_entry))
    nodes = dict(jax.tree.leaves_with_path(tree, is_leaf=_is_hole))
    known = {path[:n] for path in nodes for n in range(len(path) + 1)}
    holes = {path for path, x in nodes.items() if _is_hole(x)}
    for path, entry in entries.items():
        if not _is_entry(entry):
            raise TypeError(
                f"{_ARGUMENT} must hold `MuonDimensionNumbers` or None, but has {entry!r} at "
                f"`params{keystr(path)}`."
            )
        in_hole = any(path[:n] in holes for n in range(len(path)))
        if entry is not None and leaves and path not in known and not in_hole:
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
    reduction, output = (tuple(np.ravel(axes).tolist()) for axes in numbers)
    axes = reduction + output
    in_range = rank >= 2 and all(isinstance(i, int) and -rank <= i < rank for i in axes)
    if not in_range or len({i % rank for i in axes}) < len(axes):
        raise ValueError(
            f"{_ARGUMENT} gives `params{keystr(path)}`, of shape {shape}, the axes {reduction} "
            f"and {output}. They must be different axes of an array that has two or more."
        )
    return View(shape, tuple(i % rank for i in reduction), tuple(i % rank for i in output))


def find(numbers: PyTree, tree: PyTree) -> dict[KeyPath, View]:
    """A view of each leaf that Muon takes."""
    leaves = {path: x for path, x in _trees.by_path(tree).items() if hasattr(x, "shape")}
    if numbers is None:
        found = {path: MuonDimensionNumbers() for path, x in leaves.items() if len(x.shape) == 2}
    elif isinstance(numbers, str):
        found = _from_layout(numbers, leaves, tree)
    else:
        found = _from_tree(numbers(tree) if _trees.is_function(numbers) else numbers, leaves, tree)
    return {path: _view(path, leaves[path].shape, x) for path, x in found.items() if x is not None}
