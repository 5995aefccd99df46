"""Reads from a state which leaves Muon takes, and which it leaves to Adam."""

from typing import Any

import jax
import optax
from jax.tree_util import keystr

from jaxfused import _trees


def _is_muon(node: Any) -> bool:
    return isinstance(node, optax.PartitionState) and any(
        isinstance(x, optax.contrib.MuonState) for x in _first_links(node).values()
    )


def _first_links(state: optax.PartitionState) -> dict[Any, Any]:
    chains = {name: masked.inner_state for name, masked in state.inner_states.items()}
    return {name: chain[0] for name, chain in chains.items() if type(chain) is tuple and chain}


def find(tree: Any) -> dict[str, tuple[str, ...]]:
    """The leaves' paths for "muon" and "adam", or nothing if the tree holds no such state."""
    groups: dict[str, tuple[str, ...]] = {}
    for state in filter(_is_muon, jax.tree.leaves(tree, is_leaf=_is_muon)):
        for name in "muon", "adam":
            paths = _trees.by_path(getattr(_first_links(state).get(name), "mu", None))
            groups[name] = (*groups.get(name, ()), *map(keystr, paths))
    return groups
