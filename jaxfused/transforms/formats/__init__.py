"""Storage formats: wrappers that keep parameters or moments in fewer bits.

Here is what they share. Pickled states name this module, so the state classes must stay in it.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import GetAttrKey

from jaxfused import _trees, fusion
from jaxfused._types import Leaf, Params, PyTree, State, Transformation
from jaxfused.transforms.common import labels, precision


class MasterWeightsState(NamedTuple):
    noise_step: jax.Array
    remainders: Any  # Like the parameters: low bits, a float32 copy, or None.
    inner_state: State


class StochasticRoundingState(NamedTuple):
    noise_step: jax.Array
    rounded: Any  # Like the parameters: an empty node for each that is rounded, else None.
    inner_state: State


class CompactState(NamedTuple):
    noise_step: jax.Array
    scales: tuple[Any, ...]  # For each moment in `inner_state`, a tree like it.
    inner_state: State


NAMES: dict[type, str] = {
    MasterWeightsState: "master_weights",
    StochasticRoundingState: "stochastic_rounding",
    CompactState: "compact",
}
OF_WEIGHTS = MasterWeightsState, StochasticRoundingState


@functools.cache
def _named_class(base: Any, name: str) -> Any:
    key = f"noise_step_{name}"
    members = {
        "__slots__": (),
        "__module__": __name__,
        "__qualname__": f"{base.__name__}_{name}",
        "format": name,
        key: base.noise_step,
    }
    subclass = type(base.__name__, (base,), members)
    keys = [GetAttrKey(field) for field in (key, *base._fields[1:])]
    jax.tree_util.register_pytree_with_keys(
        subclass,
        lambda state: (list(zip(keys, state, strict=True)), None),
        lambda _, children: subclass(*children),
        lambda state: (tuple(state), None),
    )
    return subclass


def __getattr__(qualified: str) -> type:
    """Pickle finds a class with the name of a format here."""
    base_name, _, name = qualified.partition("_")
    for base in NAMES:
        if name and base.__name__ == base_name:
            return _named_class(base, name)
    raise AttributeError(f"module {__name__!r} has no attribute {qualified!r}")


def named(state: State, name: str) -> State:
    """The state, with the name of its format in the path of its `noise_step`.

    Orbax casts what it restores to the template's dtypes, and compares only paths and shapes.
    The fields and the leaves stay as they are, and those are what Flax, Equinox and pickle go by.
    """
    return _named_class(base_of(state), name)(*state)


def base_of(state: State) -> type:
    """The state's class without the name of a format, as in format 1 of saved states."""
    return next(base for base in NAMES if isinstance(state, base))


def check_format(state: State, found: str, *also: str) -> None:
    """Raises if a state's arrays are in another format than it names. They may fit several."""
    if (name := getattr(state, "format", found)) not in (found, *also):
        raise ValueError(
            f"`state` of `{NAMES[base_of(state)]}` holds arrays in the format {found}, but was "
            f"restored into a template for {name}. Restore it with the settings that saved it, "
            "and then switch with `jaxfused.from_compact` and `jaxfused.to_compact`."
        )


def instance_of(*classes: type) -> Callable[[Any], bool]:
    return lambda node: isinstance(node, classes)


def find(state: State, *classes: type) -> list[Any]:
    """The outermost states of these classes."""
    wanted = instance_of(*classes)
    return list(filter(wanted, jax.tree.leaves(state, is_leaf=wanted)))


def inner_state(outer: type, inner: optax.GradientTransformation, params: Params) -> State:
    """The first state of a format's inner transformation, which sees float32."""
    state = inner.init(in_float32(params))
    _check_order(outer, state)
    labels.check_blind_to(in_float32, inner, params, NAMES[outer])
    return state


def _check_order(outer: type, inner_state: State) -> None:
    """Only `compact` may stand inside another format, and only inside a format of the weights."""
    refused = OF_WEIGHTS if outer in OF_WEIGHTS else tuple(NAMES)
    for state in find(inner_state, *refused):
        raise ValueError(
            f"`inner` of `{NAMES[outer]}` holds `{NAMES[base_of(state)]}`. The order is "
            "`master_weights(compact(optimizer))` or `stochastic_rounding(compact(optimizer))`, "
            "with each at most once."
        )


def check_state(state: State, expected: type) -> None:
    cure = "To switch in mid-run, use `jaxfused.to_compact`."
    _trees.check_state(state, isinstance(state, expected), f"`{NAMES[expected]}`", cure)


def fused(tx: Transformation, implementation: fusion.Implementation) -> Transformation:
    """`fuse`, with an `init` under `jit`, so that the float32 state never reaches memory."""
    init, update = fusion.fuse(tx, implementation=implementation)
    return Transformation(fusion.as_one_program(init), update)


def first_step() -> jax.Array:
    return jnp.zeros([], jnp.uint32)


def is_narrow(leaf: Leaf) -> bool:
    """Whether a leaf is a float of fewer than 32 bits."""
    return _trees.is_array(leaf) and precision.is_inexact(leaf) and leaf.dtype.itemsize < 4


def in_float32(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jnp.asarray(x).astype(jnp.float32) if is_narrow(x) else x, tree)
