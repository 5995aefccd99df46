"""Skips the steps whose gradients are not finite, and undoes and adapts a loss scale."""

import dataclasses
import functools
import numbers
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.typing import ArrayLike

from jaxfused import _trees, fusion
from jaxfused._types import Hyperparameter, Leaf, Params, PyTree, State, Transformation, Updates
from jaxfused.transforms import formats
from jaxfused.transforms.common import hyperparameters, labels, misuse, norms, precision
from jaxfused.transforms.common.norms import AxisName

# Between these, a scale and its inverse are both normal float32 numbers.
_SMALLEST, _LARGEST = 2.0**-126, 2.0**126
# float16's smallest normal number. Below it gradients only vanish, and the way back is long.
_LOWEST_BACKOFF = 2.0**-14


_check_scale = functools.partial(
    hyperparameters.check, "from 2**-126 to 2**126", lambda x: _SMALLEST <= x <= _LARGEST
)


@dataclasses.dataclass(frozen=True)
class DynamicScale:
    """A loss scale for `skip_nonfinite` that stays as large as the gradients allow.

    It grows no further than `2**126`, and backs off no further than `2**-14`.

    Args:
        initial: The first scale.
        growth_interval: After this many finite steps in a row, the scale grows.
        growth_factor: What it is then multiplied by.
        backoff_factor: What a skipped step multiplies it by.

    References:
        Micikevicius et al., 2018, "Mixed Precision Training". https://arxiv.org/abs/1710.03740

    Examples:
        >>> tx = jaxfused.skip_nonfinite(jaxfused.sgd(0.1), loss_scale=jaxfused.DynamicScale(8.0))
        >>> params = jnp.ones(2)
        >>> params, state = jaxfused.step(tx, jnp.array([jnp.inf, 1]), tx.init(params), params)
        >>> print(optax.tree.get(state, "loss_scale"))
        4.0
    """

    initial: float = 2.0**16
    growth_interval: int = 2000
    growth_factor: float = 2.0
    backoff_factor: float = 0.5

    def __post_init__(self) -> None:
        _check_scale(initial=self.initial)
        interval = self.growth_interval
        if not isinstance(interval, numbers.Integral) or not 1 <= interval < 2**31:
            raise ValueError(
                f"`growth_interval` must be a positive 32-bit integer, but is {interval!r}."
            )
        hyperparameters.check(
            "finite and 1 or more", lambda x: 1 <= x <= _LARGEST, growth_factor=self.growth_factor
        )
        hyperparameters.check_positive(backoff_factor=self.backoff_factor)
        hyperparameters.check_share(backoff_factor=self.backoff_factor)


class SkipNonfiniteState(NamedTuple):
    grad_norm: jax.Array
    finite: jax.Array
    skipped: jax.Array
    loss_scale: jax.Array  # For the next step's loss.
    finite_streak: jax.Array  # Finite steps since a skip, or since a dynamic scale grew.
    inner_state: State


def _float32(value: Hyperparameter) -> jax.Array:
    return lax.convert_element_type(jnp.reshape(value, ()), jnp.float32)


def _adapt(
    rule: DynamicScale, scale: jax.Array, finite: jax.Array, streak: jax.Array
) -> tuple[jax.Array, jax.Array]:
    grows = streak >= int(rule.growth_interval)
    grown = jnp.minimum(scale * _float32(rule.growth_factor), _LARGEST)
    shrunk = jnp.maximum(scale * _float32(rule.backoff_factor), jnp.minimum(scale, _LOWEST_BACKOFF))
    return jnp.where(finite, jnp.where(grows, grown, scale), shrunk), jnp.where(grows, 0, streak)


def _unscaled(grads: Updates, scale: jax.Array) -> Updates:
    """In their own dtypes, by which `inner` may choose its labels or type a `cond`."""
    inverse = functools.cache(lambda dtype: 1 / scale.astype(dtype))

    def unscale(grad: Leaf) -> Leaf:
        if not precision.is_inexact(grad):
            return grad
        return precision.typed_like(norms.scaled(grad, [inverse(norms.dtype_of([grad]))]), grad)

    return jax.tree.map(unscale, grads)


def _new_or_old(finite: jax.Array, new: Leaf, old: Leaf) -> Leaf:
    if new is old or not (_trees.is_numeric(new) and _trees.is_numeric(old)):
        return new
    if not precision.is_key(old):
        new = precision.typed_like(new, old)
    return lax.select(finite, new, jnp.asarray(old))


def _update_or_zero(finite: jax.Array, update: Leaf) -> Leaf:
    if not _trees.is_numeric(update):
        return update
    return lax.select(finite, jnp.asarray(update), precision.no_change(update))


def _is_float16(leaf: Leaf) -> bool:
    return _trees.is_array(leaf) and leaf.dtype == jnp.float16


def _has_float16(tree: PyTree) -> bool:
    return any(map(_is_float16, jax.tree.leaves(tree)))


def _without_float16(tree: PyTree) -> PyTree:
    """A clipped or squared gradient underflows in float16."""
    return jax.tree.map(lambda x: x.astype(jnp.float32) if _is_float16(x) else x, tree)


def _with_mark(grads: Updates) -> Updates:
    """One gradient is enough for the rule to see whether all come from an accumulator."""
    leaves, structure = jax.tree.flatten(grads)
    for i in [i for i, grad in enumerate(leaves) if precision.is_inexact(grad)][:1]:
        leaves[i] = fusion.watch.watched(jnp.asarray(leaves[i]), rule=misuse.not_accumulated)
    return jax.tree.unflatten(structure, leaves)


def skip_nonfinite(
    inner: optax.GradientTransformation,
    *,
    loss_scale: ArrayLike | DynamicScale | None = None,
    axis_name: AxisName = None,
    implementation: fusion.Implementation = None,
) -> Transformation:
    """Runs `inner` on the gradients over `loss_scale`, and skips the step unless all are finite.

    A skipped step leaves the parameters and `inner`'s state as they are, however often it comes.
    One pass gives the norm and the verdict, and a `clip_by_global_norm` inside shares it. The guard
    goes outside `optax.MultiSteps`.

    `optax.tree.get(state, name)` finds `grad_norm` (unscaled, before any clip), `finite`, `skipped`
    (a total) and `loss_scale`, by which to multiply the next step's loss.

    Args:
        inner: The transformation to guard. It gets float16 gradients as float32, and others in
            their own dtype. Its updates are rounded to the parameters' dtypes.
        loss_scale: What the loss was multiplied by: a number, or a `DynamicScale`.
        axis_name: As in `global_norm`. All devices then skip a step together. Give a clip inside
            the same one.
        implementation: None, "pallas" or "xla". See `fuse_fn`.

    References:
        Micikevicius et al., 2018, "Mixed Precision Training". https://arxiv.org/abs/1710.03740

    Examples:
        >>> tx, params = jaxfused.skip_nonfinite(jaxfused.sgd(0.5), loss_scale=4.0), jnp.ones(2)
        >>> state = tx.init(params)
        >>> for grads in [jnp.nan, 4.0], [4.0, 4.0]:
        ...     params, state = jaxfused.step(tx, jnp.array(grads), state, params)
        ...     print(params, optax.tree.get(state, "skipped"))
        [1. 1.] 1
        [0.5 0.5] 1
    """
    inner = fusion.checked(inner, "inner")
    dynamic = loss_scale if isinstance(loss_scale, DynamicScale) else None
    initial = dynamic.initial if dynamic else 1.0 if loss_scale is None else loss_scale
    if not _trees.is_numeric(initial):
        raise TypeError(
            f"`loss_scale` must be a number or a `DynamicScale(...)`, but is {loss_scale!r}."
        )
    _check_scale(loss_scale=initial)

    def init(params: Params) -> SkipNonfiniteState:
        leaves = filter(precision.is_inexact, jax.tree.leaves(params))
        inner_state = inner.init(params)
        labels.check_blind_to(_without_float16, inner, params, "skip_nonfinite")
        return SkipNonfiniteState(
            grad_norm=jnp.zeros([], norms.dtype_of(list(leaves))),
            finite=jnp.ones([], bool),
            skipped=jnp.zeros([], jnp.int32),
            loss_scale=jnp.copy(_float32(initial)),  # The state may be donated.
            finite_streak=jnp.zeros([], jnp.int32),
            inner_state=_without_float16(inner_state) if _has_float16(params) else inner_state,
        )

    def update(
        updates: Updates, state: State, params: Params = None, **extra_args: Any
    ) -> tuple[Updates, State]:
        cure = "To add a guard in mid-run: `tx.init(params)._replace(inner_state=...)`."
        _trees.check_state(state, isinstance(state, SkipNonfiniteState), "`skip_nonfinite`", cure)
        updates = _with_mark(updates)
        # The loss was multiplied by the state's, also after a restore. An array may be a new one.
        scale = _float32(loss_scale if isinstance(loss_scale, jax.Array) else state.loss_scale)
        widens = loss_scale is not None or _has_float16(updates)
        grads = _unscaled(_without_float16(precision.as_floats(updates, params)), scale)
        # The scaled norm is finite exactly if every gradient is. A clip inside takes the same one.
        shift, norm = norms.scaled_norm(norms.gradient_leaves(grads), axis_name)
        finite = jnp.isfinite(norm)
        updates, inner_state = inner.update(grads, state.inner_state, params, **extra_args)
        if widens and not formats.find(inner_state, *formats.OF_WEIGHTS):  # Those need float32.
            updates = precision.rounded_to(updates, params)
        updates = jax.tree.map(functools.partial(_update_or_zero, finite), updates)
        streak = jnp.where(finite, optax.safe_increment(state.finite_streak), 0)
        if dynamic:
            scale, streak = _adapt(dynamic, scale, finite, streak)
        return updates, SkipNonfiniteState(
            grad_norm=precision.typed_like(norm / shift, state.grad_norm),
            finite=finite,
            skipped=jnp.where(finite, state.skipped, optax.safe_increment(state.skipped)),
            loss_scale=scale if dynamic else _float32(initial),
            finite_streak=streak,
            inner_state=jax.tree.map(
                functools.partial(_new_or_old, finite), inner_state, state.inner_state
            ),
        )

    return fusion.fuse(Transformation(init, update), implementation=implementation)
