"""Stores the moments of an optimizer's state in 8 or 16 bits."""

import functools
import numbers
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.tree_util import KeyPath
from jax.typing import DTypeLike

from jaxfused import _trees
from jaxfused.transforms import formats, minifloats, noise, precision
from jaxfused.transforms.formats import CompactState

# Each class's moments, and whether they can be negative. Saved states depend on this table.
# AMSGrad would take the maximum of the noise, and centered RMSProp subtracts two moments.
_MOMENTS: dict[str, dict[str, bool]] = {
    "ScaleByAdamState": {"mu": True, "nu": False},
    "ScaleByAdanState": {"m": True, "v": True, "n": False},
    "ScaleByBeliefState": {"mu": True, "nu": False},
    "ScaleByLionState": {"mu": True},
    "ScaleByRmsState": {"nu": False},
    "ScaleByRssState": {"sum_of_squares": False},
    "TraceState": {"trace": True},
    "MuonState": {"mu": True},
    "ScaleByRmsWithCountState": {"nu": False},
}
_FEWEST_ELEMENTS = 4096  # Smaller leaves, such as biases, save little and stay float32.
_SEED = 0xA5A5_0002


def _is_known(node: Any) -> bool:
    """By name, since optax does not export all of these classes."""
    return type(node).__name__ in _MOMENTS and type(node).__module__.startswith("optax.")


def _moments(state: Any) -> list[tuple[Any, bool]]:
    """Each tree of moments in a state, and whether it is signed."""
    return [
        (getattr(node, field), signed)
        for node in filter(_is_known, jax.tree.leaves(state, is_leaf=_is_known))
        for field, signed in _MOMENTS[type(node).__name__].items()
    ]


def _with_moments(state: Any, moments: Iterable[Any]) -> Any:
    rest = iter(moments)

    def replace(node: Any) -> Any:
        if not _is_known(node):
            return node
        return node._replace(**{field: next(rest) for field in _MOMENTS[type(node).__name__]})

    return jax.tree.map(replace, state, is_leaf=_is_known)


# Under `jit`, so that leaves of one shape are traced once.
@functools.partial(jax.jit, static_argnums=(1, 2))
def _encode(x: jax.Array, dtype: np.dtype, group: int | None, dither: Any) -> tuple[Any, Any]:
    """A moment as it is stored, and its scales. Without `dither` it is rounded to nearest."""
    if group is None and dtype != jnp.bfloat16:
        return x.astype(dtype), None
    x = x.astype(jnp.float32)
    if dither is None:
        # The barrier keeps XLA from encoding a first state as it compiles, which takes minutes.
        x = noise.from_bits(noise.bits_of(x) | lax.optimization_barrier(np.uint32(0)))
    drawn = noise.NEAREST if dither is None else noise.draw(x, *dither)
    if group is not None:
        return minifloats.encode(x, drawn, group, signed=dtype == jnp.int8)
    return noise.to_bfloat16(x, noise.shifted(noise.bits_of(x), drawn, 16)).astype(dtype), None


_decode = jax.jit(minifloats.decode)


def _encoded(tree: Any, layouts: Any, key: noise.Key | None = None) -> tuple[Any, Any]:
    """`layouts` gives a dtype and a group by path. Other leaves stay as they are."""
    scales, salts = dict[KeyPath, Any](), noise.salts(tree)

    def encode(path: KeyPath, x: Any) -> Any:
        if path in layouts:
            x, scales[path] = _encode(x, *layouts[path], key and (key, salts[path]))
        return x

    stored = jax.tree.map_with_path(encode, tree)
    return stored, jax.tree.map_with_path(lambda path, _: scales.get(path), tree)


def _first_layouts(tree: Any, signed: bool, largest: int | None) -> dict[KeyPath, tuple[Any, Any]]:
    """`largest` is the size of a full group, or None for bfloat16."""

    def layout(x: Any) -> tuple[np.dtype, int | None]:
        if largest and x.size < _FEWEST_ELEMENTS:
            return np.dtype(np.float32), None
        if largest and (group := minifloats.group_of(x.shape, largest)):
            return np.dtype(np.int8 if signed else np.uint8), group
        return np.dtype(jnp.bfloat16), None

    leaves = _trees.by_path(formats.in_float32(tree)).items()
    return {path: layout(x) for path, x in leaves if _trees.is_array(x) and x.dtype == jnp.float32}


def _layouts(stored: Any, scales: Any) -> dict[KeyPath, tuple[Any, Any]]:
    """Read from the state, since inside `shard_map` a leaf is smaller than `init` saw it."""
    leaves = _trees.by_path(stored)
    groups = {p: leaves[p].shape[-1] // x.shape[-1] for p, x in _trees.by_path(scales).items()}
    return {
        path: (np.dtype(x.dtype), groups.get(path))
        for path, x in leaves.items()
        if path in groups or (_trees.is_array(x) and x.dtype in (jnp.bfloat16, jnp.float32))
    }


def _packed(full: Any, encoded: list[tuple[Any, Any]], noise_step: jax.Array) -> CompactState:
    stored, scales = zip(*encoded, strict=True)
    return CompactState(noise_step, scales, _with_moments(full, stored))


def _stored(state: CompactState) -> Iterable[tuple[Any, Any]]:
    return zip((tree for tree, _ in _moments(state.inner_state)), state.scales, strict=True)


def unpack(state: CompactState) -> Any:
    """The inner state, with float32 moments."""

    def decoded(stored: Any, scales: Any) -> Any:
        by_path = _trees.by_path(scales)
        return jax.tree.map_with_path(
            lambda path, x: _decode(x, by_path[path]) if path in by_path else x,
            formats.in_float32(stored),
        )

    return _with_moments(state.inner_state, (decoded(*pair) for pair in _stored(state)))


def pack(full: Any, like: CompactState, noise_step: jax.Array, *, nearest: bool) -> CompactState:
    """An inner state in the layout of `like`, rounded to nearest or without bias."""
    encoded = []
    for number, ((tree, _), old) in enumerate(zip(_moments(full), _stored(like), strict=True)):
        key = None if nearest else noise.key(np.uint32(_SEED + number), noise_step)
        encoded.append(_encoded(tree, _layouts(*old), key))
    return _packed(full, encoded, noise_step)


def _largest_group(moments: Any, group_size: Any) -> int | None:
    name = moments if isinstance(moments, str) else getattr(moments, "__name__", str(moments))
    if name not in ("int8", "bfloat16"):
        raise ValueError(f"`moments` must be 'int8' or 'bfloat16', but is {moments!r}.")
    if not isinstance(group_size, numbers.Integral) or group_size not in minifloats.GROUP_SIZES:
        raise ValueError(f"`group_size` must be 32, 16, 8 or 4, but is {group_size!r}.")
    return int(group_size) if name == "int8" else None


def compact(
    inner: optax.GradientTransformationExtraArgs, moments: DTypeLike, group_size: int
) -> optax.GradientTransformationExtraArgs:
    largest = _largest_group(moments, group_size)

    def init(params: Any) -> CompactState:
        full = inner.init(formats.in_float32(params))
        formats.check_order(CompactState, full)
        if not (found := _moments(full)):
            raise ValueError(
                "`compact` finds no moments in the state of `inner`. It knows those of "
                f"{', '.join(_MOMENTS)}."
            )
        encoded = [_encoded(x, _first_layouts(x, signed, largest)) for x, signed in found]
        return _packed(full, encoded, formats.first_step())

    def update(updates: Any, state: Any, params: Any = None, **extra_args: Any) -> tuple[Any, Any]:
        formats.check_state(state, CompactState)
        grads, weights = formats.in_float32((updates, params))
        wide, full = inner.update(grads, unpack(state), weights, **extra_args)
        rounded = precision.rounded_to(wide, updates if params is None else params)
        return rounded, pack(full, state, state.noise_step + 1, nearest=False)

    return optax.GradientTransformationExtraArgs(init, update)
