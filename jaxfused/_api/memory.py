"""Parameters and state in fewer bits."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import optax
from jax.tree_util import KeyPath, keystr
from jax.typing import ArrayLike, DTypeLike

from jaxfused import _trees
from jaxfused.fusion.route import Implementation
from jaxfused.fusion.tracing import initial_state
from jaxfused.fusion.tracing.transformation import checked, fuse
from jaxfused.fusion.watch import watched
from jaxfused.internals import tracers
from jaxfused.transforms import formats
from jaxfused.transforms.common import misuse, precision
from jaxfused.transforms.formats import compact as compact_maths
from jaxfused.transforms.formats import conversion, weights

_Transformation: TypeAlias = optax.GradientTransformationExtraArgs


def _fused(maths: _Transformation, implementation: Implementation) -> _Transformation:
    init, update = fuse(maths, implementation=implementation)
    return _Transformation(initial_state.as_one_program(init), update)


def _rounding(name: str, maths: _Transformation, implementation: Implementation) -> _Transformation:
    """A wrapper whose updates must reach the parameters as they are."""

    def marked(grads: Any, state: Any, params: Any = None, **extra_args: Any) -> tuple[Any, Any]:
        updates, state = maths.update(grads, state, params, **extra_args)
        leaves = _trees.by_path(params)

        def mark(path: KeyPath, update: Any) -> Any:
            if not (formats.is_narrow(leaves.get(path)) and precision.is_inexact(update)):
                return update
            return watched(update, leaves[path], rule=misuse.AppliedAsItIs(name, keystr(path)))

        return jax.tree.map_with_path(mark, updates), state

    fused = _fused(_Transformation(maths.init, marked), implementation)

    def update(updates: Any, state: Any, params: Any = None, **extra_args: Any) -> tuple[Any, Any]:
        if tracers.is_in_optax_conditional() and any(
            map(formats.is_narrow, jax.tree.leaves(updates))
        ):
            raise TypeError(
                f"`{name}` returns float32 updates, but `optax.apply_if_finite` and optax's other "
                "conditional wrappers need them in the gradients' 16 bits. Use "
                f"`jaxfused.skip_nonfinite`, or put the wrapper inside `{name}`."
            )
        return fused.update(updates, state, params, **extra_args)

    return _Transformation(fused.init, update)


def master_weights(
    inner: optax.GradientTransformation, *, bits: int = 32, implementation: Implementation = None
) -> optax.GradientTransformationExtraArgs:
    """16-bit parameters that train like float32 ones. `inner` sees float32 throughout.

    For a bfloat16 parameter the state keeps the low bits that it lacks: all 16, or with `bits=24`
    8 of them, rounded without bias. A float16 parameter gets a float32 copy. Wider ones pass.

    The updates are float32, and no later link may change them. Apply them with
    `optax.apply_updates`, or use `step`, which Equinox and strict dtype promotion need.

    >>> tx, params = jaxfused.master_weights(jaxfused.sgd(2**-10)), jnp.ones(2, "bfloat16")
    >>> state = tx.init(params)
    >>> for _ in range(8):  # Each update is too small for bfloat16 alone.
    ...     params, state = jaxfused.step(tx, jnp.ones_like(params), state, params)
    >>> print(params)
    [0.992188 0.992188]
    """
    maths = weights.master_weights(checked(inner, "inner"), bits)
    return _rounding("master_weights", maths, implementation)


def stochastic_rounding(
    inner: optax.GradientTransformation,
    *,
    seed: ArrayLike = 0,
    implementation: Implementation = None,
) -> optax.GradientTransformationExtraArgs:
    """Rounds bfloat16 parameters up or down at random, so that the mean is the float32 result.

    It takes no memory. The noise is a hash of `seed`, the step, the leaf and the element's position
    in it, so a run repeats and resumes exactly, and replicas agree. `inner` sees float32, and the
    updates are float32, as in `master_weights`.

    >>> tx, params = jaxfused.stochastic_rounding(optax.sgd(1e-3)), jnp.ones(10_000, "bfloat16")
    >>> params, state = jaxfused.step(tx, jnp.ones_like(params), tx.init(params), params)
    >>> print(f"{params.mean(dtype='float32'):.4f}")
    0.9990
    """
    maths = weights.stochastic_rounding(checked(inner, "inner"), seed)
    return _rounding("stochastic_rounding", maths, implementation)


def compact(
    inner: optax.GradientTransformation,
    *,
    moments: DTypeLike = "int8",
    group_size: int = 32,
    implementation: Implementation = None,
) -> optax.GradientTransformationExtraArgs:
    """Stores the moments of `inner` in 8 bits, or in "bfloat16", rounded without bias.

    An 8-bit code is a small float, and up to `group_size` neighbours along the last axis share a
    scale: 32, 16, 8 or 4. If that axis is sharded, choose one that divides a shard's length. Leaves
    of fewer than 4,096 elements stay float32, and those whose last axis is no multiple of 4 take
    bfloat16. `inner` sees float32, and its updates are rounded to the parameters' dtypes, so
    `master_weights` or `stochastic_rounding` goes outside.

    It knows the states of Adam and its variants, Adan, AdaBelief, Lion, RMSProp, Adagrad, momentum
    and Muon, ours and optax's alike. `init` raises if it finds none.

    >>> state = jaxfused.compact(jaxfused.adamw(1e-3)).init(jnp.ones((64, 64)))
    >>> sum(x.nbytes for x in jax.tree.leaves(state)) // 1024  # float32 moments take 32
    8
    """
    maths = compact_maths.compact(checked(inner, "inner"), moments, group_size)
    return _fused(maths, implementation)


def to_compact(
    tx: optax.GradientTransformation, params: Any, state: Any, *, dtype: Any = None
) -> tuple[Any, Any]:
    """Converts float32 parameters and a full state for `tx`, and returns `(params, state)`.

    `state` belongs to the same optimizer without `master_weights`, `stochastic_rounding` and
    `compact`, from optax or from jaxfused. Values are rounded to nearest. The parameters under
    `master_weights` or `stochastic_rounding` become bfloat16, unless `dtype` gives one dtype for
    all parameters, or a tree of them.

    >>> full, params = optax.adamw(1e-3), jnp.array([0.1, 0.2])
    >>> tx = jaxfused.master_weights(jaxfused.compact(full))
    >>> params, state = jaxfused.to_compact(tx, params, full.init(params))
    >>> print(params, jaxfused.from_compact(params, state)[0])
    [0.100098 0.200195] [0.1 0.2]
    """
    return conversion.to_compact(checked(tx), params, state, dtype)


def from_compact(params: Any, state: Any) -> tuple[Any, Any]:
    """The float32 parameters and the full state, as `(params, state)`. It undoes `to_compact`.

    Nothing is rounded: these are the values that the inner transformation would see next. The
    parameters are new arrays, so they outlive a step that donates `params`. Arrays of `state` that
    need no conversion are shared.

    >>> tx, params = jaxfused.master_weights(jaxfused.sgd(2**-10)), jnp.ones(1, "bfloat16")
    >>> params, state = jaxfused.step(tx, jnp.ones_like(params), tx.init(params), params)
    >>> print(params, jaxfused.from_compact(params, state)[0])
    [1] [0.99902344]
    """
    return conversion.from_compact(params, state)


def upgrade(restore: Callable[[Any], Any], like: Any) -> Any:
    """Opens a checkpoint in format 1, and returns it with the structure and the dtypes of `like`.

    Args:
        restore: Takes a template, and returns the checkpoint in it.
        like: Any tree that holds a state from `init`, of the optimizer that saved the checkpoint.
            Format 1 does not record `bits` or `moments`, so they must be the same.

    >>> like = jaxfused.adagrad(0.1).init(jnp.ones(2, "bfloat16"))
    >>> saved = optax.adagrad(0.1).init(jnp.ones(2, "bfloat16"))
    >>> print(jaxfused.upgrade(lambda template: saved, like)[0].sum_of_squares.dtype)
    float32
    """
    return conversion.upgrade(restore, like)
