"""Splits a tree between a matrix optimizer and AdamW, with the state of `optax.partition`."""

from collections.abc import Callable, Container, Mapping
from typing import Any

import jax
import optax
from jax.tree_util import KeyPath, keystr

from jaxfused import _trees
from jaxfused._types import Params, PyTree, State, Transformation, Updates
from jaxfused.transforms.matrix import views

_OTHERS = "adam"
_LABELS = {optax.contrib.MuonState: "muon"}  # By the state of the matrices' first link.


def _split(tree: PyTree, label: str, paths: Container[KeyPath]) -> dict[str, Any]:
    """The tree for each optimizer, with holes as `optax.partition` leaves them."""

    def part(wanted: bool) -> PyTree:
        return jax.tree.map_with_path(
            lambda path, x: x if (path in paths) == wanted else optax.MaskedNode(), tree
        )

    return {label: part(True), _OTHERS: part(False)}


def partition(
    choice: views.Choice,
    label: str,
    for_matrices: Callable[[Mapping[KeyPath, views.View]], Transformation],
    for_others: Transformation,
) -> Transformation:
    """Not `optax.partition` itself, which refuses a gradient of None."""
    for_matrices({})  # So that a bad argument raises now.

    def parts(matrices: Mapping[KeyPath, views.View]) -> dict[str, Transformation]:
        return {label: for_matrices(matrices), _OTHERS: for_others}

    def init(params: Params) -> optax.PartitionState:
        matrices = views.find(choice, params)
        trees = _split(params, label, matrices)
        return optax.PartitionState(
            {name: optax.MaskedState(tx.init(trees[name])) for name, tx in parts(matrices).items()}
        )

    def update(
        updates: Updates, state: State, params: Params = None, **extra_args: Any
    ) -> tuple[Updates, State]:
        fits = set(getattr(state, "inner_states", ())) == {label, _OTHERS}
        _trees.check_state(state, fits, f"`{label}`")
        if params is not None:
            _trees.check_paths(updates, params, "params")
        matrices = views.find(choice, updates if params is None else params)
        grads, leaves = _split(updates, label, matrices), _split(params, label, matrices)
        merged, states = {}, {}
        for name, tx in parts(matrices).items():
            inner = state.inner_states[name].inner_state
            part, inner = tx.update(grads[name], inner, leaves[name], **extra_args)
            merged.update(_trees.by_path(part))
            states[name] = optax.MaskedState(inner)
        updates = jax.tree.map_with_path(lambda path, _: merged.get(path), updates)
        return updates, optax.PartitionState(states)

    return Transformation(init, update)


def _first_links(node: PyTree) -> dict[Any, Any]:
    """Of the two chains in a state that `partition` made. Empty for anything else."""
    if not isinstance(node, optax.PartitionState):
        return {}
    states = {name: masked.inner_state for name, masked in node.inner_states.items()}
    links = {name: chain[0] for name, chain in states.items() if type(chain) is tuple and chain}
    labels = [_LABELS[type(x)] for x in links.values() if type(x) in _LABELS]
    return {name: links.get(name) for name in (labels[0], _OTHERS)} if labels else {}


def groups_in(tree: PyTree) -> dict[str, tuple[str, ...]]:
    """The leaves' paths for each of the two optimizers, if the tree holds such a state."""
    groups: dict[str, tuple[str, ...]] = {}
    for state in jax.tree.leaves(tree, is_leaf=lambda node: bool(_first_links(node))):
        for name, link in _first_links(state).items():
            paths = _trees.by_path(getattr(link, "mu", None))
            groups[name] = (*groups.get(name, ()), *map(keystr, paths))
    return groups
