"""What the wrappers that store in fewer bits share: their states, their order and float32 views."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxfused import _trees
from jaxfused.transforms import precision


class MasterWeightsState(NamedTuple):
    noise_step: jax.Array
    remainders: Any  # Like the parameters: low bits, a float32 copy, or None.
    inner_state: Any


class StochasticRoundingState(NamedTuple):
    noise_step: jax.Array
    rounded: Any  # Like the parameters: an empty node for each that is rounded, else None.
    inner_state: Any


class CompactState(NamedTuple):
    noise_step: jax.Array
    scales: tuple[Any, ...]  # For each moment in `inner_state`, a tree like it.
    inner_state: Any


NAMES: dict[type, str] = {
    MasterWeightsState: "master_weights",
    StochasticRoundingState: "stochastic_rounding",
    CompactState: "compact",
}
OF_WEIGHTS = MasterWeightsState, StochasticRoundingState


def instance_of(*classes: type) -> Callable[[Any], bool]:
    return lambda node: isinstance(node, classes)


def find(state: Any, *classes: type) -> list[Any]:
    """The outermost states of these classes."""
    wanted = instance_of(*classes)
    return list(filter(wanted, jax.tree.leaves(state, is_leaf=wanted)))


def check_order(outer: type, inner_state: Any) -> None:
    """Only `compact` may stand inside another format, and only inside a format of the weights."""
    refused = OF_WEIGHTS if outer in OF_WEIGHTS else tuple(NAMES)
    for state in find(inner_state, *refused):
        raise ValueError(
            f"`inner` of `{NAMES[outer]}` holds `{NAMES[type(state)]}`. The order is "
            "`master_weights(compact(optimizer))` or `stochastic_rounding(compact(optimizer))`, "
            "with each at most once."
        )


def check_state(state: Any, expected: type) -> None:
    if not isinstance(state, expected):
        raise TypeError(
            f"`state` must come from the `init` of `{NAMES[expected]}`, but is a "
            f"{type(state).__name__}. To switch in mid-run, use `jaxfused.to_compact`."
        )


def first_step() -> jax.Array:
    return jnp.zeros([], jnp.uint32)


def is_narrow(leaf: Any) -> bool:
    """Whether a leaf is a float of fewer than 32 bits."""
    return _trees.is_array(leaf) and precision.is_inexact(leaf) and leaf.dtype.itemsize < 4


def in_float32(tree: Any) -> Any:
    return jax.tree.map(lambda x: jnp.asarray(x).astype(jnp.float32) if is_narrow(x) else x, tree)
