"""Ready-made dimension numbers: the weights of Flax's and Equinox's layers.

Axes before a layer's own, as `scan` and `vmap` add them, are a batch of matrices.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
from jax.tree_util import KeyPath, keystr
from optax.contrib import MuonDimensionNumbers

from jaxfused._types import PyTree

Shapes = Mapping[KeyPath, tuple[int, ...]]
Numbers = dict[KeyPath, MuonDimensionNumbers]


class _Axes(NamedTuple):
    """How many of a Flax kernel's axes come before its inputs, and how many after."""

    batch: int
    outputs: int


def _names(path: KeyPath) -> tuple[str, ...]:
    """Without that of a Flax box around the leaf."""
    names = ("", "", *(keystr((key,), simple=True) for key in path))
    return names[:-1] if names[-1] in ("value", "raw_value") else names


def _kernel_axes(names: tuple[str, ...], shapes: Mapping[Any, tuple[int, ...]]) -> list[_Axes]:
    """Every reading of a kernel that fits. Its shape alone does not say which layer made it."""
    shape, (*module, layer, _) = shapes[names], names
    rank = len(shape)
    if rank == 2:
        return [_Axes(0, 1)]
    query, out = (shapes.get((*module, name, "kernel"), ()) for name in ("query", "out"))
    if layer in ("query", "key", "value", "out") and len(out) == rank and query[-2:] == out[-3:-1]:
        return [_Axes(rank - 3, 1 if layer == "out" else 2)]
    if (bias := shapes.get((*module, layer, "bias"))) is not None:
        readings = [_Axes(len(bias) - n, n) for n in range(1, len(bias) + 1) if len(bias) < rank]
        return [x for x in readings if shape[: x.batch] + shape[-x.outputs :] == bias]
    # Stacked layers or experts have the same shapes, so only the name can tell a convolution. With
    # four axes it could still be a stack of 1-D ones, which seldom looks like a square window.
    is_square = rank == 4 and shape[0] == shape[1] and "1d" not in layer.lower()
    is_one = rank == 3 or is_square or (rank == 4 and shape[0] == 1)
    return [_Axes(0, 1)] if is_one and "conv" in layer.lower() else []


def _flax(tree: PyTree, shapes: Shapes, argument: str) -> Numbers:
    by_name = {_names(path): shape for path, shape in shapes.items()}
    found = {}
    for path, shape in shapes.items():
        if _names(path)[-1] != "kernel" or len(shape) < 2:
            continue
        readings = _kernel_axes(_names(path), by_name)
        if len(readings) != 1:
            raise ValueError(
                f"`{argument}='flax'` cannot tell which axes of "
                f"`params{keystr(path)}`, of shape {shape}, are stacked layers, inputs and "
                "outputs. Give a tree of `optax.contrib.MuonDimensionNumbers` instead."
            )
        batch, outputs = readings[0]
        found[path] = MuonDimensionNumbers(range(batch, len(shape) - outputs), range(-outputs, 0))
    return found


def _children(node: PyTree, path: KeyPath = ()) -> Iterator[tuple[Any, KeyPath]]:
    """The path of every node below this one, with its parent."""
    for key, child in jax.tree.leaves_with_path(node, is_leaf=lambda x: x is not node):
        if key:
            yield node, path + key
            yield from _children(child, path + key)


def _equinox(tree: PyTree, shapes: Shapes, argument: str) -> Numbers:
    found = {}
    for layer, path in _children(tree):
        # Convolutions, `Linear` and the recurrent cells. Embeddings and norms have none of these.
        is_layer = any(hasattr(layer, x) for x in ("num_spatial_dims", "in_features", "input_size"))
        if is_layer and _names(path)[-1] in ("weight", "weight_ih", "weight_hh") and path in shapes:
            inputs = 1 + getattr(layer, "num_spatial_dims", 0)
            found[path] = MuonDimensionNumbers(range(-inputs, 0), -inputs - 1)
    return found


LAYOUTS: dict[str, Callable[[Any, Shapes, str], Numbers]] = {"flax": _flax, "equinox": _equinox}
