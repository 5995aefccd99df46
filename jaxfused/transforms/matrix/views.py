"""Which leaves are matrices, and how: optax's dimension numbers, resolved and checked."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import KeyPath, keystr
from optax.contrib import MuonDimensionNumbers

from jaxfused import _trees
from jaxfused._types import PyTree
from jaxfused.transforms.matrix.frameworks import LAYOUTS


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
    def batch_axes(self) -> tuple[int, ...]:
        taken = self.reduction + self.output
        return tuple(i for i in range(len(self.shape)) if i not in taken and len(self.shape) > 2)

    @property
    def of_one(self) -> "View":
        """Without the batch's axes."""
        kept = sorted(self.reduction + self.output)
        if len(self.shape) == 2:  # As in optax, whatever its numbers.
            return View(self.shape, (0,), (1,))
        reduction, output = (tuple(map(kept.index, x)) for x in (self.reduction, self.output))
        return View(tuple(self.shape[i] for i in kept), reduction, output)

    def to_matrix(self, x: jax.Array) -> jax.Array:
        return jnp.transpose(x, self.reduction + self.output).reshape(self.fan_in, self.fan_out)

    def from_matrix(self, x: jax.Array) -> jax.Array:
        order = self.reduction + self.output
        return x.reshape([self.shape[i] for i in order]).transpose(np.argsort(order).tolist())


class Choice(NamedTuple):
    """An argument that says which leaves are matrices."""

    numbers: PyTree
    name: str

    def __str__(self) -> str:
        return f"`{self.name}`"


def checked(**argument: PyTree) -> Choice:
    ((name, numbers),) = argument.items()
    if isinstance(numbers, str) and numbers not in LAYOUTS:
        raise ValueError(f"`{name}` may name 'flax' or 'equinox', but is {numbers!r}.")
    return Choice(numbers, name)


def _is_entry(x: PyTree) -> bool:
    return x is None or isinstance(x, MuonDimensionNumbers)


def _is_hole(x: PyTree) -> bool:
    return x is None or isinstance(x, optax.MaskedNode)


def _from_layout(choice: Choice, leaves: dict[KeyPath, Any], tree: PyTree) -> dict[KeyPath, Any]:
    found = LAYOUTS[choice.numbers](
        tree, {path: x.shape for path, x in leaves.items()}, choice.name
    )
    if not found and (left := [path for path, x in leaves.items() if len(x.shape) >= 2]):
        raise ValueError(
            f"{choice} is {choice.numbers!r}, but no leaf is the weight of such a layer, not even "
            f"`params{keystr(left[0])}`. Adam would take them all."
        )
    return found


def _from_tree(choice: Choice, leaves: dict[KeyPath, Any], tree: PyTree) -> dict[KeyPath, Any]:
    """The entry at each leaf's path or above it."""
    numbers = choice.numbers(tree) if _trees.is_function(choice.numbers) else choice.numbers
    entries = dict(jax.tree.leaves_with_path(numbers, is_leaf=_is_entry))
    nodes = dict(jax.tree.leaves_with_path(tree, is_leaf=_is_hole))
    known = {path[:n] for path in nodes for n in range(len(path) + 1)}
    holes = {path for path, x in nodes.items() if _is_hole(x)}
    for path, entry in entries.items():
        if not _is_entry(entry):
            raise TypeError(
                f"{choice} must hold `MuonDimensionNumbers` or None, but has {entry!r} at "
                f"`params{keystr(path)}`."
            )
        in_hole = any(path[:n] in holes for n in range(len(path)))
        if entry is not None and leaves and path not in known and not in_hole:
            raise ValueError(f"{choice} has an entry for `params{keystr(path)}`, which is missing.")
    found = {}
    for path in leaves:
        above = [path[:n] for n in range(len(path) + 1) if path[:n] in entries]
        if not above:
            raise ValueError(
                f"{choice} has no entry for `params{keystr(path)}`. None sends a leaf to Adam."
            )
        found[path] = entries[above[0]]
    return found


def _view(
    choice: Choice, path: KeyPath, shape: tuple[int, ...], numbers: MuonDimensionNumbers
) -> View:
    rank = len(shape)
    reduction, output = (tuple(np.ravel(axes).tolist()) for axes in numbers)
    axes = reduction + output
    in_range = rank >= 2 and all(isinstance(i, int) and -rank <= i < rank for i in axes)
    if not in_range or len({i % rank for i in axes}) < len(axes):
        raise ValueError(
            f"{choice} gives `params{keystr(path)}`, of shape {shape}, the axes {reduction} "
            f"and {output}. They must be different axes of an array that has two or more."
        )
    return View(shape, tuple(i % rank for i in reduction), tuple(i % rank for i in output))


def find(choice: Choice, tree: PyTree) -> dict[KeyPath, View]:
    """A view of each leaf that is chosen. By default those are the leaves with two axes."""
    leaves = {path: x for path, x in _trees.by_path(tree).items() if hasattr(x, "shape")}
    if choice.numbers is None:
        found = {path: MuonDimensionNumbers() for path, x in leaves.items() if len(x.shape) == 2}
    else:
        found = (_from_layout if isinstance(choice.numbers, str) else _from_tree)(
            choice, leaves, tree
        )
    chosen = ((path, numbers) for path, numbers in found.items() if numbers is not None)
    return {path: _view(choice, path, leaves[path].shape, numbers) for path, numbers in chosen}


def of_all(choice: Choice, tree: PyTree) -> dict[KeyPath, View]:
    """A view of every leaf. One that is not chosen must have two axes."""
    found = find(choice._replace(numbers=None), tree) | find(choice, tree)
    for path, x in _trees.by_path(tree).items():
        if path not in found:
            raise ValueError(
                f"`grads{keystr(path)}` has shape {jnp.shape(x)}, and {choice} does not make "
                "matrices of it. Give it dimension numbers, or another optimizer."
            )
    return found
