"""Stores the moments of an optimizer's state in 8 or 16 bits."""

import collections
import functools
import numbers
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.tree_util import KeyPath
from jax.typing import DTypeLike

from jaxfused import _trees, fusion
from jaxfused._types import Leaf, Params, PyTree, State, Transformation, Updates
from jaxfused.transforms import formats
from jaxfused.transforms.common import noise, precision
from jaxfused.transforms.formats import CompactState, minifloats
from jaxfused.transforms.formats.minifloats import GROUP_SIZES
from jaxfused.transforms.matrix.soap.state import SoapState


class _Kind(NamedTuple):
    """What a moment needs of its storage."""

    signed: bool = True
    outgrows_spikes: bool = False  # Its usual values may exceed what is left of a spike once cut.
    needs_16_bits: bool = False


_MEAN, _SQUARES, _SUM = _Kind(), _Kind(signed=False), _Kind(outgrows_spikes=True)
# At a decay rate of 0.9999, the noise of 8 bits adds up to the size of the moment itself.
_SLOW_MEAN = _Kind(outgrows_spikes=True, needs_16_bits=True)

_Table = Mapping[str, Mapping[str, _Kind]]

# Each class's moments. Saved states depend on these tables. A state takes only the first table that
# knows any of its classes, so new classes go in a new table, where they change no saved layout.
# AMSGrad would take the maximum of the noise, and centered RMSProp subtracts two moments.
# SOAP's refresh reads all its moments at once, so their float32 copies cost more than is saved.
_TABLES: tuple[_Table, ...] = (
    {
        "ScaleByAdamState": {"mu": _MEAN, "nu": _SQUARES},
        "ScaleByAdanState": {"m": _MEAN, "v": _MEAN, "n": _SQUARES},
        "ScaleByBeliefState": {"mu": _MEAN, "nu": _SQUARES},
        "ScaleByLionState": {"mu": _MEAN},
        "ScaleByRmsState": {"nu": _SQUARES},
        "ScaleByRssState": {"sum_of_squares": _SQUARES},
        "TraceState": {"trace": _MEAN},
        "MuonState": {"mu": _MEAN},
        "ScaleByRmsWithCountState": {"nu": _SQUARES},
    },
    {
        "ScaleByAdemamixState": {"m1": _MEAN, "m2": _SLOW_MEAN, "nu": _SQUARES},
        "ScaleBySimplifiedAdEMAMixState": {"m": _SUM, "n": _SQUARES},
    },
)
_FEWEST_ELEMENTS = 4096  # Smaller leaves, such as biases, save little and stay float32.
_SEED = 0xA5A5_0002

_Layout = tuple[np.dtype, int | None]  # A stored moment's dtype, and the size of its groups.
_Dither = tuple[noise.Key, np.uint32]  # With the leaf's salt.


def _is_in(table: _Table, node: PyTree) -> bool:
    """By name, since optax does not export all of these classes."""
    return type(node).__name__ in table and type(node).__module__.startswith("optax.")


def _links(table: _Table, state: State) -> list[State]:
    is_known = functools.partial(_is_in, table)
    return list(filter(is_known, jax.tree.leaves(state, is_leaf=is_known)))


def _table_for(state: State) -> _Table:
    return next((table for table in _TABLES if _links(table, state)), {})


class _Moment(NamedTuple):
    tree: PyTree
    kind: _Kind
    field: str
    owner: int  # The same for the moments of one link.


def _moments(state: State) -> list[_Moment]:
    table = _table_for(state)
    return [
        _Moment(getattr(node, field), kind, field, owner)
        for owner, node in enumerate(_links(table, state))
        for field, kind in table[type(node).__name__].items()
    ]


def _with_moments(state: State, moments: Iterable[Any]) -> State:
    rest, table = iter(moments), _table_for(state)

    def replace(node: PyTree) -> PyTree:
        if not _is_in(table, node):
            return node
        return node._replace(**{field: next(rest) for field in table[type(node).__name__]})

    return jax.tree.map(replace, state, is_leaf=functools.partial(_is_in, table))


class _Limit(NamedTuple):
    """A leaf's second moment, the scales that it asks for, and those that it may have."""

    squares: jax.Array
    wanted: jax.Array
    allowed: jax.Array


# Under `jit`, so that leaves of one shape are traced once.
@jax.jit
def _limit(squares: jax.Array, old_scales: jax.Array) -> _Limit:
    squares, group = squares.astype(jnp.float32), squares.shape[-1] // old_scales.shape[-1]
    wanted = minifloats.scales_for(squares, group, signed=False)
    return _Limit(squares, wanted, minifloats.scale_limits(squares, old_scales))


@jax.jit
def _without_spikes(x: jax.Array, limit: _Limit) -> jax.Array:
    """A first moment, with each element cut by the root of what its second moment loses.

    That takes more arithmetic than to cut a group's scale, but spares the spike's neighbours.
    """
    squares, scales = lax.stop_gradient(limit.squares), jnp.minimum(limit.wanted, limit.allowed)
    squares = jnp.where(squares == squares, squares, jnp.inf)  # A lerp makes NaN of an overflow.
    most = minifloats.decode(jnp.full_like(squares, 255, jnp.uint8), scales)
    return x.astype(jnp.float32) * jnp.where(squares > most, jnp.sqrt(most / squares), 1)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _encode(
    x: jax.Array,
    dtype: np.dtype,
    group: int | None,
    is_trace: bool,
    dither: _Dither | None,
    limit: _Limit | None,
) -> tuple[Any, Any]:
    """A moment as it is stored, and its scales. Without `dither` it is rounded to nearest."""
    if group is None and dtype != jnp.bfloat16:
        return x.astype(dtype), None
    x, signed = x.astype(jnp.float32), dtype == jnp.int8
    if dither is None:
        # The barrier keeps XLA from encoding a first state as it compiles, which takes minutes.
        x = noise.from_bits(noise.bits_of(x) | lax.optimization_barrier(np.uint32(0)))
    drawn = noise.NEAREST if dither is None else noise.by_position(x, *dither)
    if group is None:
        return noise.rounded(x, drawn).astype(dtype), None
    scales = minifloats.scales_for(x, group, signed=signed)
    if limit is not None:
        bounds = limit.wanted, limit.allowed
        scales = minifloats.scales_beside(scales, *bounds) if signed else jnp.minimum(*bounds)
    codes, scales = minifloats.encode(x, drawn, scales, signed=signed)
    return minifloats.without_plus_zero(codes, x) if is_trace else codes, scales


_decode = jax.jit(minifloats.decode)


def _encoded(
    moment: _Moment,
    layouts: Mapping[KeyPath, _Layout],
    key: noise.Key | None,
    limits: Mapping[KeyPath, _Limit],
) -> tuple[Any, Any]:
    """A moment's stored tree and its scales. Leaves without a layout stay as they are."""
    scales, salts = dict[KeyPath, Any](), noise.salts(moment.tree)

    def encode(path: KeyPath, x: Leaf) -> Leaf:
        if path in layouts:
            limit = limits.get(path)
            if limit is not None and moment.kind.outgrows_spikes:
                x, limit = _without_spikes(x, limit), None
            how = *layouts[path], moment.field == "trace", key and (key, salts[path])
            x, scales[path] = _encode(x, *how, limit)
        return x

    stored = jax.tree.map_with_path(encode, moment.tree)
    return stored, jax.tree.map_with_path(lambda path, _: scales.get(path), moment.tree)


def _first_layout(x: jax.Array, kind: _Kind, largest: int | None) -> _Layout:
    """`largest` is the size of a full group, or None for bfloat16."""
    if largest and x.size < _FEWEST_ELEMENTS:
        return np.dtype(np.float32), None
    if largest and not kind.needs_16_bits and (group := minifloats.group_of(x.shape, largest)):
        return np.dtype(np.int8 if kind.signed else np.uint8), group
    return np.dtype(jnp.bfloat16), None


def _first_layouts(moment: _Moment, largest: int | None) -> dict[KeyPath, _Layout]:
    return {
        path: _first_layout(x, moment.kind, largest)
        for path, x in _trees.by_path(formats.in_float32(moment.tree)).items()
        if _trees.is_array(x) and x.dtype == jnp.float32
    }


def _layouts(stored: PyTree, scales: PyTree) -> dict[KeyPath, _Layout]:
    """Read from a state or its types: inside `shard_map` a leaf is smaller than `init` saw it."""
    leaves = _trees.by_path(stored)
    groups = {p: leaves[p].shape[-1] // x.shape[-1] for p, x in _trees.by_path(scales).items()}
    return {
        path: (np.dtype(x.dtype), groups.get(path))
        for path, x in leaves.items()
        if path in groups or getattr(x, "dtype", None) in (jnp.bfloat16, jnp.float32)
    }


def _packed(full: State, encoded: list[tuple[Any, Any]], noise_step: jax.Array) -> CompactState:
    stored, scales = zip(*encoded, strict=True)
    return CompactState(noise_step, scales, _with_moments(full, stored))


def _name(largest: int | None) -> str:
    """Of a format. Saved states depend on it."""
    return f"int8_in_groups_of_{largest}" if largest else "bfloat16"


def _stored(state: CompactState) -> list[tuple[Any, Any]]:
    """Each tree of moments with its scales."""
    pairs = []
    for (stored, kind, *_), scales in zip(_moments(state.inner_state), state.scales, strict=True):
        pairs.append((stored, scales))
        scaled = _trees.by_path(scales)
        for path, x in _trees.by_path(stored).items():
            if path in scaled:
                group = x.shape[-1] // scaled[path].shape[-1]
                sizes = (n for n in GROUP_SIZES if minifloats.group_of(x.shape, n) == group)
                formats.check_format(state, _name(group), *map(_name, sizes))
            elif getattr(x, "dtype", None) == jnp.bfloat16 and _first_layout(x, kind, 4)[1]:
                formats.check_format(state, _name(None))
    return pairs


def unpack(state: CompactState) -> State:
    """The inner state, with float32 moments."""

    def decoded(stored: PyTree, scales: PyTree) -> PyTree:
        by_path = _trees.by_path(scales)
        return jax.tree.map_with_path(
            lambda path, x: _decode(x, by_path[path]) if path in by_path else x,
            formats.in_float32(stored),
        )

    return _with_moments(state.inner_state, (decoded(*pair) for pair in _stored(state)))


def pack(full: State, like: CompactState, noise_step: jax.Array, *, is_step: bool) -> CompactState:
    """An inner state in the layout of `like`.

    If it is one step on from `like`, it is rounded without bias and spikes are cut.
    """
    pairs, encoded = list(zip(_moments(full), _stored(like), strict=True)), []
    limits: dict[int, dict[KeyPath, _Limit]] = collections.defaultdict(dict)
    for moment, (_, scales) in pairs:
        if is_step and not moment.kind.signed:
            leaves, scaled = _trees.by_path(moment.tree), _trees.by_path(scales)
            limits[moment.owner] = {path: _limit(leaves[path], x) for path, x in scaled.items()}
    for number, (moment, old) in enumerate(pairs):
        key = noise.key(np.uint32(_SEED + number), noise_step) if is_step else None
        encoded.append(_encoded(moment, _layouts(*old), key, limits[moment.owner]))
    return type(like)(*_packed(full, encoded, noise_step))


def _largest_group(moments: DTypeLike, group_size: int) -> int | None:
    name = moments if isinstance(moments, str) else getattr(moments, "__name__", str(moments))
    if name not in ("int8", "bfloat16"):
        raise ValueError(f"`moments` must be 'int8' or 'bfloat16', but is {moments!r}.")
    if not isinstance(group_size, numbers.Integral) or group_size not in GROUP_SIZES:
        raise ValueError(f"`group_size` must be 32, 16, 8 or 4, but is {group_size!r}.")
    return int(group_size) if name == "int8" else None


def _why_no_moments(state: State) -> str:
    if formats.find(state, SoapState):
        return (
            "`inner` of `compact` is SOAP, whose steps would take more memory with compact "
            "moments. Leave out `compact`. SOAP's `one_sided` and `max_precond_dim` save memory."
        )
    known = ", ".join(name for table in _TABLES for name in table)
    return f"`compact` finds no moments in the state of `inner`. It knows those of {known}."


def compact(
    inner: optax.GradientTransformation,
    *,
    moments: DTypeLike = "int8",
    group_size: int = 32,
    implementation: fusion.Implementation = None,
) -> Transformation:
    """Stores the moments of `inner` in 8 bits, or in "bfloat16", rounded without bias.

    An 8-bit code is a small float, and neighbours along the last axis share a scale. Leaves of
    fewer than 4,096 elements stay float32, and those whose last axis is no multiple of 4 take
    bfloat16, as does AdEMAMix's slow moment. `inner` sees float32, and its updates are rounded to
    the parameters' dtypes, so `master_weights` or `stochastic_rounding` goes outside.

    Args:
        inner: An optimizer, ours or optax's, with the state of Adam or a variant, Adan, AdaBelief,
            Lion, RMSProp, Adagrad, momentum, Muon, NorMuon or AdEMAMix. `init` raises if it finds
            none. Beside any of the others AdEMAMix stays float32, so give it its own `compact`.
        moments: "int8" or "bfloat16".
        group_size: The most elements that share a scale: 32, 16, 8 or 4. If the last axis is
            sharded, choose one that divides a shard's length.
        implementation: None, "pallas" or "xla". See `fuse_fn`.

    References:
        For a scale shared by a block: Dettmers et al., 2022, "8-bit Optimizers via Block-wise
            Quantization". https://arxiv.org/abs/2110.02861

    Examples:
        >>> state = jaxfused.compact(jaxfused.adamw(1e-3)).init(jnp.ones((64, 64)))
        >>> sum(x.nbytes for x in jax.tree.leaves(state)) // 1024  # float32 moments take 32
        8
    """
    inner, largest = fusion.checked(inner, "inner"), _largest_group(moments, group_size)

    def init(params: Params) -> CompactState:
        full = formats.inner_state(CompactState, inner, params)
        if not (found := _moments(full)):
            raise ValueError(_why_no_moments(full))
        encoded = [_encoded(x, _first_layouts(x, largest), None, {}) for x in found]
        return formats.named(_packed(full, encoded, formats.first_step()), _name(largest))

    def update(
        updates: Updates, state: State, params: Params = None, **extra_args: Any
    ) -> tuple[Updates, State]:
        formats.check_state(state, CompactState)
        grads, weights = formats.in_float32((updates, params))
        wide, full = inner.update(grads, unpack(state), weights, **extra_args)
        rounded = precision.rounded_to(wide, updates if params is None else params)
        return rounded, pack(full, state, state.noise_step + 1, is_step=True)

    return formats.fused(Transformation(init, update), implementation)
