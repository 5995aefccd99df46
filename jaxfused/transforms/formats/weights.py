"""16-bit parameters that lose no small update: master weights, and stochastic rounding.

Both return the float32 update that takes a parameter to its next 16-bit value.
"""

import functools
import numbers
from collections.abc import Container, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.tree_util import KeyPath, keystr
from jax.typing import ArrayLike, DTypeLike

from jaxfused import _intrinsics, _trees, fusion
from jaxfused._types import Hyperparameter, Leaf, Params, State, Transformation, Updates
from jaxfused.internals import tracers
from jaxfused.transforms import formats
from jaxfused.transforms.common import misuse, noise, precision
from jaxfused.transforms.formats import MasterWeightsState, StochasticRoundingState

_LOW_BITS = {32: jnp.int16, 24: jnp.int8}
_SEED = 0xA5A5_0001  # Of the rounding to 24 bits.


def _unkept_bits(low_dtype: DTypeLike) -> int:
    return 16 - 8 * np.dtype(low_dtype).itemsize


@jax.custom_jvp
def _with_low_bits(param: jax.Array, low: jax.Array) -> jax.Array:
    bits = noise.bits_of(param) + (low.astype(jnp.uint32) << np.uint32(_unkept_bits(low.dtype)))
    # The user may have zeroed the parameter, and negative low bits would make that NaN.
    return lax.select(param == 0, param, noise.from_bits(bits))


_with_low_bits.defjvps(lambda tangent, *_: tangent, None)


@jax.jit
def join(param: jax.Array, remainder: jax.Array) -> jax.Array:
    """The float32 weight."""
    param = _intrinsics.sharded_like(param, remainder).astype(jnp.float32)
    if remainder.dtype != jnp.float32:
        return _with_low_bits(param, remainder)
    # A parameter that is further from its copy than float16's last place was set by the user.
    was_set = jnp.abs(remainder - param) > jnp.abs(param) * 2.0**-10 + 2.0**-24
    return lax.select(was_set, param, remainder)


def split(
    weight: jax.Array, low_dtype: DTypeLike, dither: ArrayLike
) -> tuple[jax.Array, jax.Array]:
    """The nearest bfloat16, as a float32, and the signed low bits.

    Ties go away from zero: under ties to even, an even value would need 65,537 remainders.
    """
    bits, unkept = noise.bits_of(weight), _unkept_bits(low_dtype)
    if unkept:
        bits = noise.shifted(bits, dither, unkept)
    bits = _intrinsics.once(bits)
    high = noise.to_bfloat16(weight, noise.shifted(bits, noise.NEAREST, 16))
    return high, (bits >> np.uint32(unkept)).astype(low_dtype)


def _update_to(new: jax.Array, param: jax.Array) -> jax.Array:
    return lax.select(new == param, precision.no_change(param), new - param)


@jax.jit
def _update_master(
    param: jax.Array, remainder: jax.Array, update: jax.Array, key: noise.Key, salt: ArrayLike
) -> tuple[jax.Array, jax.Array]:
    param, update = (_intrinsics.sharded_like(x, remainder) for x in (param, update))
    weight, param = join(param, remainder) + update.astype(jnp.float32), param.astype(jnp.float32)
    if remainder.dtype == jnp.float32:
        return _update_to(weight, param), weight
    high, low = split(weight, remainder.dtype, noise.by_position(weight, key, salt))
    update = _update_to(high, param)
    # Where a weight shrinks 65,536-fold in one step, the sum can miss. The low bits are then void.
    miss = noise.bits_of(param + update) - noise.bits_of(high)
    landed = miss + np.uint32(0x4000) < np.uint32(0x8000)
    return update, lax.select(landed, low, jnp.zeros_like(low))


@jax.jit
def _update_rounded(
    param: jax.Array, update: jax.Array, key: noise.Key, salt: ArrayLike
) -> jax.Array:
    weight = param.astype(jnp.float32) + update.astype(jnp.float32)
    param = _intrinsics.sharded_like(param, weight).astype(jnp.float32)
    return _update_to(noise.rounded(weight, noise.by_position(weight, key, salt)), param)


def _narrow_leaves(name: str, params: Params, dtypes: Container[Any]) -> dict[KeyPath, Leaf]:
    leaves = {path: x for path, x in _trees.by_path(params).items() if formats.is_narrow(x)}
    for path, leaf in leaves.items():
        if leaf.dtype not in dtypes:
            raise TypeError(
                f"`params{keystr(path)}` is {leaf.dtype}, which `{name}` does not take. "
                "`master_weights` takes bfloat16 and float16, and `stochastic_rounding` bfloat16."
            )
    return leaves


def _check_not_widened(name: str, params: Params, were_narrow: Container[KeyPath]) -> None:
    if params is None:
        raise ValueError(f"`{name}` needs the parameters, but `update` got `params=None`.")
    for path, leaf in _trees.by_path(params).items():
        if path in were_narrow and not formats.is_narrow(leaf):
            raise TypeError(
                f"`params{keystr(path)}` had 16 bits, but came back widened to "
                f"{precision.dtype_of(leaf)}. `{name}` returns float32 updates, so a plain "
                "`p + u`, as in Equinox, widens it. Use `jaxfused.step`."
            )


def _check_remainders(leaves: Mapping[KeyPath, Any], remainders: Mapping[KeyPath, Any]) -> None:
    for path, leaf in leaves.items():
        found = remainders.get(path)
        is_copy = found is not None and found.dtype == jnp.float32
        if found is None or found.shape != leaf.shape or is_copy != (leaf.dtype == jnp.float16):
            raise ValueError(
                f"`state` holds no master weight for `params{keystr(path)}`, of {leaf.dtype} and "
                f"shape {leaf.shape}. Call `init` on the parameters as they will be stored."
            )


def remainders_of(state: MasterWeightsState) -> dict[KeyPath, Leaf]:
    remainders = _trees.by_path(state.remainders)
    for bits, dtype in _LOW_BITS.items():
        if any(x.dtype == dtype for x in remainders.values()):
            formats.check_format(state, f"{bits}_bits")
    return remainders


def weights_of(params: Params, remainders: Mapping[KeyPath, Any]) -> Params:
    """The parameters in float32, with all that these remainders know of them."""
    _check_not_widened("master_weights", params, remainders)
    leaves = {p: x for p, x in _trees.by_path(params).items() if p in remainders}
    _check_remainders(leaves, remainders)
    joined = {path: join(leaf, remainders[path]) for path, leaf in leaves.items()}
    return formats.in_float32(jax.tree.map_with_path(lambda p, x: joined.get(p, x), params))


def _wrapper(
    name: str, maths: Transformation, implementation: fusion.Implementation
) -> Transformation:
    """`maths`, fused. It refuses a step in which its updates would not reach the parameters."""

    def marked(
        grads: Updates, state: State, params: Params = None, **extra_args: Any
    ) -> tuple[Updates, State]:
        updates, state = maths.update(grads, state, params, **extra_args)
        leaves = _trees.by_path(params)

        def mark(path: KeyPath, update: Leaf) -> Leaf:
            if not (formats.is_narrow(leaves.get(path)) and precision.is_inexact(update)):
                return update
            rule = misuse.AppliedUnchanged(name, keystr(path))
            return fusion.watch.watched(update, leaves[path], rule=rule)

        return jax.tree.map_with_path(mark, updates), state

    fused = formats.fused(Transformation(maths.init, marked), implementation)

    def update(
        updates: Updates, state: State, params: Params = None, **extra_args: Any
    ) -> tuple[Updates, State]:
        is_narrow = map(formats.is_narrow, jax.tree.leaves(updates))
        if tracers.is_in_optax_conditional() and any(is_narrow):
            raise TypeError(
                f"`{name}` returns float32 updates, but `optax.apply_if_finite` and optax's other "
                "conditional wrappers need them in the gradients' 16 bits. Use "
                f"`jaxfused.skip_nonfinite`, or put the wrapper inside `{name}`."
            )
        return fused.update(updates, state, params, **extra_args)

    return Transformation(fused.init, update)


def master_weights(
    inner: optax.GradientTransformation,
    *,
    bits: int = 32,
    implementation: fusion.Implementation = None,
) -> Transformation:
    """16-bit parameters that train like float32 ones. `inner` sees float32 throughout.

    For a bfloat16 parameter the state keeps the low bits that it lacks. A float16 parameter gets a
    float32 copy. Wider ones pass.

    The updates are float32. Apply them with `optax.apply_updates`, or use `step`, which Equinox and
    strict dtype promotion need.

    Args:
        inner: The whole chain, since no later link may change the updates.
        bits: How many bits a bfloat16 parameter and its state hold together: 32, which is exactly
            float32, or 24, which is rounded without bias.
        implementation: None, "pallas" or "xla". See `fuse_fn`.

    References:
        Micikevicius et al., 2018, "Mixed Precision Training". https://arxiv.org/abs/1710.03740

    Examples:
        >>> tx, params = jaxfused.master_weights(jaxfused.sgd(2**-10)), jnp.ones(2, "bfloat16")
        >>> state = tx.init(params)
        >>> for _ in range(8):  # Each update is too small for bfloat16 alone.
        ...     params, state = jaxfused.step(tx, jnp.ones_like(params), state, params)
        >>> print(params)
        [0.992188 0.992188]
    """
    inner = fusion.checked(inner, "inner")
    if not isinstance(bits, numbers.Integral) or bits not in _LOW_BITS:
        raise ValueError(f"`bits` must be 32 or 24, but is {bits!r}.")
    narrow_leaves = functools.partial(
        _narrow_leaves, "master_weights", dtypes=(jnp.bfloat16, jnp.float16)
    )

    def init(params: Params) -> MasterWeightsState:
        leaves = narrow_leaves(params)
        inner_state = formats.inner_state(MasterWeightsState, inner, params)

        def remainder(path: KeyPath, param: Leaf) -> jax.Array | None:
            if path not in leaves:
                return None
            is_half = param.dtype == jnp.float16
            return formats.in_float32(param) if is_half else jnp.zeros_like(param, _LOW_BITS[bits])

        remainders = jax.tree.map_with_path(remainder, params)
        state = MasterWeightsState(formats.first_step(), remainders, inner_state)
        return formats.named(state, f"{bits}_bits")

    def update(
        updates: Updates, state: State, params: Params = None, **extra_args: Any
    ) -> tuple[Updates, State]:
        formats.check_state(state, MasterWeightsState)
        leaves, remainders = narrow_leaves(params), remainders_of(state)
        _check_remainders(leaves, remainders)
        weights, grads = weights_of(params, remainders), formats.in_float32(updates)
        updates, inner_state = inner.update(grads, state.inner_state, weights, **extra_args)
        key, salts = noise.key(np.uint32(_SEED), state.noise_step), noise.salts(params)

        def finish(path: KeyPath, update: Leaf) -> Leaf:
            if path in leaves and not _trees.is_float0(update):
                operands = leaves[path], remainders[path], update, key, salts[path]
                update, remainders[path] = _update_master(*operands)
            return update

        updates = jax.tree.map_with_path(finish, updates)
        new = jax.tree.unflatten(jax.tree.structure(state.remainders), remainders.values())
        return updates, type(state)(state.noise_step + 1, new, inner_state)

    return _wrapper("master_weights", Transformation(init, update), implementation)


def _checked_seed(seed: Hyperparameter) -> ArrayLike:
    if isinstance(seed, numbers.Integral):
        if not 0 <= int(seed) < 2**32:
            raise ValueError(f"`seed` must be from 0 to 2**32 - 1, but is {seed}.")
        return np.uint32(int(seed))
    if not (_trees.is_array(seed) and seed.shape == () and jnp.issubdtype(seed.dtype, jnp.integer)):
        raise TypeError(f"`seed` must be an integer, but is {seed!r}.")
    return seed.astype(jnp.uint32)


def marked(state: StochasticRoundingState) -> set[KeyPath]:
    """The paths of the parameters that are rounded."""
    is_mark = formats.instance_of(optax.EmptyState)
    return {path for path, _ in jax.tree.leaves_with_path(state.rounded, is_leaf=is_mark)}


def stochastic_rounding(
    inner: optax.GradientTransformation,
    *,
    seed: ArrayLike = 0,
    implementation: fusion.Implementation = None,
) -> Transformation:
    """Rounds bfloat16 parameters up or down at random, so that the mean is the float32 result.

    It takes no memory. The noise is a hash of `seed`, the step, the leaf and the element's position
    in it, so a run repeats and resumes exactly, and replicas agree. `inner` sees float32, and the
    updates are float32, as in `master_weights`.

    Args:
        inner: The whole chain, since no later link may change the updates.
        seed: An integer from 0 to `2**32 - 1`.
        implementation: None, "pallas" or "xla". See `fuse_fn`.

    References:
        Zamirai et al., 2020, "Revisiting BFloat16 Training". https://arxiv.org/abs/2010.06192

    Examples:
        >>> tx, params = jaxfused.stochastic_rounding(optax.sgd(1e-3)), jnp.ones(10_000, "bfloat16")
        >>> params, state = jaxfused.step(tx, jnp.ones_like(params), tx.init(params), params)
        >>> print(f"{params.mean(dtype='float32'):.4f}")
        0.9990
    """
    inner, seed = fusion.checked(inner, "inner"), _checked_seed(seed)
    narrow_leaves = functools.partial(_narrow_leaves, "stochastic_rounding", dtypes=(jnp.bfloat16,))

    def init(params: Params) -> StochasticRoundingState:
        leaves = narrow_leaves(params)
        inner_state = formats.inner_state(StochasticRoundingState, inner, params)
        marks = jax.tree.map_with_path(
            lambda path, _: optax.EmptyState() if path in leaves else None, params
        )
        return StochasticRoundingState(formats.first_step(), marks, inner_state)

    def update(
        updates: Updates, state: State, params: Params = None, **extra_args: Any
    ) -> tuple[Updates, State]:
        formats.check_state(state, StochasticRoundingState)
        _check_not_widened("stochastic_rounding", params, marked(state))
        leaves, (grads, weights) = narrow_leaves(params), formats.in_float32((updates, params))
        updates, inner_state = inner.update(grads, state.inner_state, weights, **extra_args)
        key, salts = noise.key(seed, state.noise_step), noise.salts(params)

        def finish(path: KeyPath, update: Leaf) -> Leaf:
            if path in leaves and not _trees.is_float0(update):
                return _update_rounded(leaves[path], update, key, salts[path])
            return update

        state = state._replace(noise_step=state.noise_step + 1, inner_state=inner_state)
        return jax.tree.map_with_path(finish, updates), state

    return _wrapper("stochastic_rounding", Transformation(init, update), implementation)
