"""Takes the arrays out of pytrees, pairs leaves by path, and words the errors of a mismatch."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
import optax
from jax.tree_util import KeyPath, keystr

from jaxfused._types import Leaf, Operand, PyTree, State, Updates

T = TypeVar("T")


def is_array(leaf: Leaf) -> bool:
    """Whether a leaf is an array that holds data, which a `float0` gradient does not."""
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind not in "OSUMm" and not is_float0(leaf)
    return isinstance(leaf, jax.Array) and not is_float0(leaf)


def masked_paths(tree: PyTree) -> list[KeyPath]:
    """Where `optax.masked` or `optax.partition` has left a hole."""
    nodes = jax.tree.leaves_with_path(tree, lambda node: isinstance(node, optax.MaskedNode))
    return [path for path, node in nodes if isinstance(node, optax.MaskedNode)]


def is_float0(leaf: Leaf) -> bool:
    """Whether a leaf is what `jax.grad` returns for an integer or boolean."""
    return getattr(leaf, "dtype", None) == jax.dtypes.float0


def is_numeric(leaf: Leaf) -> bool:
    """Whether a leaf is an array or a Python number."""
    return is_array(leaf) or isinstance(leaf, int | float | complex)


def is_function(tree: PyTree) -> bool:
    """Whether an argument is a function of a tree. An Equinox module of options is not."""
    return callable(tree) and all(map(callable, jax.tree.leaves(tree) or [None]))


_ARRAY = object()


@dataclasses.dataclass(frozen=True)
class Skeleton:
    """A pytree without its arrays."""

    structure: Any
    leaves: list[Any]

    def fill(self, arrays: Sequence[Operand]) -> PyTree:
        rest = iter(arrays)
        return self.structure.unflatten([next(rest) if x is _ARRAY else x for x in self.leaves])


def split(tree: PyTree, is_dynamic: Callable[[Any], bool] = is_array) -> tuple[list[Any], Skeleton]:
    """A tree's arrays, and the rest of it."""

    def static(leaf: Leaf) -> Leaf:
        if is_dynamic(leaf):
            return _ARRAY
        # A `float0` leaf holds no data, even as a tracer.
        return np.zeros(leaf.shape, jax.dtypes.float0) if is_float0(leaf) else leaf

    leaves, structure = jax.tree.flatten(tree)
    return list(filter(is_dynamic, leaves)), Skeleton(structure, list(map(static, leaves)))


def by_path(tree: PyTree) -> dict[KeyPath, Leaf]:
    return dict(jax.tree.leaves_with_path(tree))


def check_shapes(grads: Updates, other: PyTree, name: str, *, per_example: bool = False) -> None:
    """Raises unless each gradient has the shape of the leaf at its path in `other`, if any.

    With `per_example` a gradient may have leading axes too, as differential privacy needs.
    """
    others = by_path(other)
    for path, grad in by_path(grads).items():
        if not (is_numeric(grad) and is_numeric(others.get(path))):
            continue
        got, expected = np.shape(grad), np.shape(others[path])
        if (got[max(0, len(got) - len(expected)) :] if per_example else got) != expected:
            raise ValueError(
                f"`grads{keystr(path)}` has shape {got}, "
                f"but `{name}{keystr(path)}` has shape {expected}."
            )


def check_paths(grads: Updates, other: PyTree, name: str) -> None:
    """Raises unless `other` has a leaf for each gradient, and each of its arrays one or None."""
    others = by_path(other)
    given = dict(jax.tree.leaves_with_path(grads, is_leaf=lambda x: x is None))
    for path, grad in given.items():
        if grad is not None and path not in others:
            raise ValueError(
                f"`grads{keystr(path)}` has no counterpart in `{name}`. "
                "Gradients, parameters and state must come from the same tree, and in the order "
                "`grads, state, params`."
            )
    for path, leaf in others.items():
        if is_array(leaf) and not any(path[:n] in given for n in range(len(path), -1, -1)):
            raise ValueError(
                f"`{name}{keystr(path)}` has no gradient. Pass None for a leaf that has none."
            )


def even_parts(items: list[T], most: int) -> Iterator[list[T]]:
    """As few parts as hold the items, in order, with at most `most` in each."""
    count = -(-len(items) // most)
    for i in range(count):
        yield items[i * len(items) // count : (i + 1) * len(items) // count]


def check_state(state: State, fits: bool, owner: str, cure: str = "") -> None:
    """Raises unless a state `fits` the transformation that got it."""
    if not fits:
        held = "an array" if is_array(state) else f"a {type(state).__name__}"
        raise TypeError(
            f"`state` must come from the `init` of {owner}, but has {held} in its place. "
            f"The order is `update(grads, state, params)`. {cure}".rstrip()
        )
