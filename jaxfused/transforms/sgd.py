"""Gradient descent, with momentum in optax's form and in torch's."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxfused import _trees, fusion
from jaxfused._types import Leaf, Transformation
from jaxfused.transforms.common import chains, hyperparameters, leafwise, precision
from jaxfused.transforms.common.leafwise import Coefficients, Moment


def _is_fresh(trace: jax.Array) -> jax.Array:
    """Whether an element is +0.0, as `init` leaves it."""
    return (trace.real == 0) & (1 / trace.real > 0)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _as_used(trace: jax.Array, smallest: float) -> jax.Array:
    """The trace, with -0.0 wherever it would be stored as zero."""
    real = jnp.where(jnp.abs(trace.real) < smallest, -0.0, trace.real)
    return lax.complex(real, trace.imag) if jnp.iscomplexobj(trace) else real


_as_used.defjvp(lambda smallest, x, tangents: (_as_used(*x, smallest), tangents[0]))


def _momentum(
    g: jax.Array, old: jax.Array, c: Coefficients, nesterov: bool, smallest: float
) -> tuple[jax.Array, ...]:
    if "weight" in c:
        # The first step is not dampened. optax's state has no count to tell it by, so the sign of
        # zero does: a step never leaves +0.0 in the trace.
        trace = jnp.where(_is_fresh(old), g, c["weight"] * g) + c["decay"] * old
        stored = _as_used(trace, max(smallest, float(jnp.finfo(g.dtype).tiny)))
    else:
        stored = trace = g + c["decay"] * old
    return g + c["decay"] * trace if nesterov else trace, stored


def _gradient(g: jax.Array, c: Coefficients) -> tuple[jax.Array, ...]:
    return (g,)


def trace(
    decay: ArrayLike | None,
    nesterov: bool,
    dtype: np.dtype | None = None,
    dampening: ArrayLike | None = None,
) -> leafwise.Link:
    """`t = decay * t + (1 - dampening) * g`; without a `decay`, the gradient and no state."""
    if decay is None:
        return leafwise.link(optax.EmptyState, {}, _gradient, lambda _: {})
    hyperparameters.check_decay(momentum=decay, may_be_one=True)

    def coefficients(_: None) -> Coefficients:
        c = {"decay": hyperparameters.decay_rate(decay)}
        if dampening is not None:  # As in torch, nothing is dampened without momentum.
            c["weight"] = jnp.where(c["decay"] == 0, 1.0, 1 - hyperparameters.widen(dampening))
        return c

    moments = {"trace": Moment(decay, dtype)}
    options = bool(nesterov), 0.0 if dtype is None else float(jnp.finfo(dtype).smallest_subnormal)
    return leafwise.link(optax.TraceState, moments, _momentum, coefficients, options=options)


@fusion.optimizer
def sgd(
    learning_rate: optax.ScalarOrSchedule,
    momentum: ArrayLike | None = None,
    nesterov: bool = False,
    accumulator_dtype: DTypeLike | None = None,
    *,
    dampening: ArrayLike | None = None,
    l2: ArrayLike | None = None,
    implementation: fusion.Implementation = None,
) -> Transformation:
    """Gradient descent: `t = momentum * t + (1 - dampening) * g`, then `u = -learning_rate * t`.

    Differs from optax as `scale_by_adam` does.

    Args:
        learning_rate: The step size, or a schedule: a function of the step count.
        momentum: The decay rate of `t`. By default there is no momentum, and no state.
        nesterov: If True, `u = -learning_rate * (g + momentum * t)`.
        accumulator_dtype: The dtype in which `t` is stored. By default the parameter's, but float32
            for bfloat16 if `momentum` is above 0.9.
        dampening: As in torch: the first `t` is `g` itself, and nothing is dampened without
            momentum.
        l2: Adds `l2 * p` to the gradient first, as torch's `weight_decay` does.
        implementation: None, "pallas" or "xla". See `fuse_fn`.

    References:
        Sutskever et al., 2013, "On the Importance of Initialization and Momentum in Deep Learning".
            https://proceedings.mlr.press/v28/sutskever13.html

    Examples:
        >>> tx, params = jaxfused.sgd(1.0, momentum=0.5, dampening=0.75), jnp.zeros(2)
        >>> state = tx.init(params)
        >>> for _ in range(2):
        ...     params, state = jaxfused.step(tx, jnp.ones(2), state, params)
        ...     print(params)
        [-1. -1.]
        [-1.75 -1.75]
    """
    dtype = hyperparameters.storage_dtype("accumulator_dtype", accumulator_dtype)
    if dampening is not None:
        hyperparameters.check_share(dampening=dampening)
    first = trace(momentum, nesterov, dtype, dampening)
    return chains.chain(first, chains.learning_rate(learning_rate), l2=l2)


def set_to_zero(*, implementation: fusion.Implementation = None) -> Transformation:
    """Freezes leaves, as one part of `optax.partition`: `u = 0`.

    A frozen leaf is neither read nor written, so no `implementation` launches anything.
    Differs from optax: the zeros have their parameter's dtype.

    Args:
        implementation: None, "pallas" or "xla". See `fuse_fn`.

    Examples:
        >>> tx, params = jaxfused.set_to_zero(), jnp.ones(2)
        >>> print(jaxfused.step(tx, jnp.array([3.0, jnp.nan]), tx.init(params), params)[0])
        [1. 1.]
    """
    fusion.check_implementation(implementation)

    def zero(grad: Leaf) -> jax.Array:
        return jnp.zeros(grad.shape) if _trees.is_float0(grad) else jnp.zeros_like(grad, float)

    zeros = optax.stateless(lambda grads, _: jax.tree.map(zero, grads))
    return fusion.fit_for_cond(precision.widened(zeros, leafwise.ParamDtypeSource().like_params))
