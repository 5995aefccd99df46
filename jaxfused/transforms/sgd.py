"""Gradient descent, with momentum in optax's form and in torch's."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from jaxfused import _trees
from jaxfused.transforms.common import chains, hyperparameters, leafwise, precision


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
    g: jax.Array, old: jax.Array, c: Any, nesterov: bool, smallest: float
) -> tuple[jax.Array, ...]:
    if "weight" in c:
        # The first step is not dampened. optax's state has no count to tell it by, so the sign of
        # zero does: a step never leaves +0.0 in the trace.
        trace = jnp.where(_is_fresh(old), g, c["weight"] * g) + c["decay"] * old
        stored = _as_used(trace, max(smallest, float(jnp.finfo(g.dtype).tiny)))
    else:
        stored = trace = g + c["decay"] * old
    return g + c["decay"] * trace if nesterov else trace, stored


def _gradient(g: jax.Array, c: Any) -> tuple[jax.Array, ...]:
    return (g,)


def momentum(
    decay: Any, nesterov: bool, dtype: np.dtype | None = None, dampening: Any = None
) -> optax.GradientTransformation:
    """`t = decay * t + (1 - dampening) * g`; without a `decay`, the gradient and no state."""
    if decay is None:
        return leafwise.transformation(optax.init_empty_state, _gradient, lambda _: None, {})
    hyperparameters.check_decay("momentum", decay, may_be_one=True)

    def coefficients(_: None) -> dict[str, Any]:
        c = {"decay": hyperparameters.decay_rate(decay)}
        if dampening is not None:  # As in torch, nothing is dampened without momentum.
            c["weight"] = jnp.where(c["decay"] == 0, 1.0, 1 - hyperparameters.widen(dampening))
        return c

    smallest = 0.0 if dtype is None else float(jnp.finfo(dtype).smallest_subnormal)
    slow = hyperparameters.is_slow(decay)
    return leafwise.transformation(
        lambda params: optax.TraceState(precision.init_moment(params, dtype, wide=slow)),
        _momentum,
        coefficients,
        {"trace": slow},
        options=(bool(nesterov), smallest),
    )


def sgd(
    learning_rate: Any, decay: Any, nesterov: bool, accumulator_dtype: Any, dampening: Any, l2: Any
) -> optax.GradientTransformationExtraArgs:
    dtype = hyperparameters.storage_dtype("accumulator_dtype", accumulator_dtype)
    if dampening is not None:
        hyperparameters.check_share("dampening", dampening)
    first = chains.with_l2(momentum(decay, nesterov, dtype, dampening), l2)
    witness = chains.Witness(None)
    if decay is not None:
        witness = chains.Witness("trace", dtype is not None, hyperparameters.is_slow(decay))
    return chains.chain(witness, first, chains.learning_rate(learning_rate))


def set_to_zero() -> optax.GradientTransformationExtraArgs:
    def zero(grad: Any) -> jax.Array:
        return jnp.zeros(grad.shape) if _trees.is_float0(grad) else jnp.zeros_like(grad, float)

    zeros = optax.stateless(lambda grads, _: jax.tree.map(zero, grads))
    return precision.widened(zeros, chains.Witness(None).stand_in)
