"""The optimizers that are not built on Adam's moments."""

from collections.abc import Callable
from typing import Any

import optax
from jax.typing import ArrayLike, DTypeLike

from jaxfused.fusion.route import Implementation, check_implementation
from jaxfused.fusion.tracing.transformation import fit_for_conditionals, fuse_own
from jaxfused.transforms import adagrad as adagrad_maths
from jaxfused.transforms import lion as lion_maths
from jaxfused.transforms import rmsprop as rmsprop_maths
from jaxfused.transforms import sgd as sgd_maths


def sgd(
    learning_rate: optax.ScalarOrSchedule,
    momentum: ArrayLike | None = None,
    nesterov: bool = False,
    accumulator_dtype: DTypeLike | None = None,
    *,
    dampening: ArrayLike | None = None,
    l2: ArrayLike | None = None,
    implementation: Implementation = None,
) -> optax.GradientTransformationExtraArgs:
    """Gradient descent: `t = momentum * t + (1 - dampening) * g`, then `u = -learning_rate * t`.

    `l2 * p` is added to `g` first. With `nesterov`, `u = -learning_rate * (g + momentum * t)`.
    As in torch, the first `t` is `g` itself, and nothing is dampened without momentum.
    Differs from optax as `scale_by_adam` does, and keeps `t` in float32 for bfloat16 parameters if
    `momentum` is above 0.9, unless `accumulator_dtype` is given.

    >>> tx, params = jaxfused.sgd(1.0, momentum=0.5, dampening=0.75), jnp.zeros(2)
    >>> state = tx.init(params)
    >>> for _ in range(2):
    ...     params, state = jaxfused.step(tx, jnp.ones(2), state, params)
    ...     print(params)
    [-1. -1.]
    [-1.75 -1.75]
    """
    return fuse_own(
        sgd_maths.sgd,
        learning_rate,
        momentum,
        nesterov,
        accumulator_dtype,
        dampening,
        l2,
        implementation=implementation,
    )


def adagrad(
    learning_rate: optax.ScalarOrSchedule,
    initial_accumulator_value: ArrayLike = 0.1,
    eps: ArrayLike = 1e-7,
    *,
    eps_in_sqrt: bool = True,
    l2: ArrayLike | None = None,
    implementation: Implementation = None,
) -> optax.GradientTransformationExtraArgs:
    """Adagrad (Duchi et al., 2011): `s += g**2`, then `u = -learning_rate * g / sqrt(s + eps)`.

    `l2 * p` is added to `g` first. Without `eps_in_sqrt` it divides by `sqrt(s) + eps`, which with
    `initial_accumulator_value=0` is torch's rule. Differs from optax as `scale_by_adam` does, and
    keeps `s` in float32 for bfloat16 parameters.

    >>> tx, params = jaxfused.adagrad(1.0, 9.0), jnp.ones(2)
    >>> params, state = jaxfused.step(tx, jnp.array([4.0, 0.0]), tx.init(params), params)
    >>> print(params.astype(jnp.float16))
    [0.2 1. ]
    """
    return fuse_own(
        adagrad_maths.adagrad,
        learning_rate,
        initial_accumulator_value,
        eps,
        eps_in_sqrt,
        l2,
        implementation=implementation,
    )


def rmsprop(
    learning_rate: optax.ScalarOrSchedule,
    decay: ArrayLike = 0.9,
    eps: ArrayLike = 1e-8,
    initial_scale: ArrayLike = 0.0,
    eps_in_sqrt: bool = True,
    centered: bool = False,
    momentum: ArrayLike | None = None,
    nesterov: bool = False,
    bias_correction: bool = False,
    *,
    implementation: Implementation = None,
) -> optax.GradientTransformationExtraArgs:
    """RMSProp (Tieleman and Hinton, 2012): `u = -learning_rate * g / sqrt(v + eps)`.

    `v` is a moving average of `g**2` or, if `centered`, of the variance of `g`. `momentum` is
    applied to `u`. Differs from optax as `scale_by_adam` does, and a variance that rounding took
    below 0 counts as 0.

    >>> tx, params = jaxfused.rmsprop(0.25, decay=0.75), jnp.ones(2)
    >>> params, state = jaxfused.step(tx, jnp.array([3.0, -3.0]), tx.init(params), params)
    >>> print(params.astype(jnp.float16))
    [0.5 1.5]
    """
    settings = rmsprop_maths.Settings(
        decay, eps, initial_scale, eps_in_sqrt, centered, bias_correction
    )
    return fuse_own(
        rmsprop_maths.rmsprop,
        learning_rate,
        settings,
        momentum,
        nesterov,
        implementation=implementation,
    )


def lion(
    learning_rate: optax.ScalarOrSchedule,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.99,
    mu_dtype: DTypeLike | None = None,
    weight_decay: optax.ScalarOrSchedule = 1e-3,
    mask: Any | Callable[[Any], Any] | None = None,
    *,
    implementation: Implementation = None,
) -> optax.GradientTransformationExtraArgs:
    """Lion (Chen et al., 2023): `u = -learning_rate * (sign(b1 * m + (1 - b1) * g) + decay * p)`.

    Then `m = b2 * m + (1 - b2) * g`. Differs from optax as `scale_by_adam` does.

    >>> tx, params = jaxfused.lion(0.25, weight_decay=0.0), jnp.ones(2)
    >>> params, state = jaxfused.step(tx, jnp.array([3.0, -0.1]), tx.init(params), params)
    >>> print(params)
    [0.75 1.25]
    """
    return fuse_own(
        lion_maths.lion,
        learning_rate,
        b1,
        b2,
        mu_dtype,
        weight_decay,
        mask,
        implementation=implementation,
    )


def set_to_zero(*, implementation: Implementation = None) -> optax.GradientTransformationExtraArgs:
    """Freezes leaves, as one part of `optax.partition`: `u = 0`.

    A frozen leaf is neither read nor written, so no `implementation` launches anything.
    Differs from optax: the zeros have their parameter's dtype.

    >>> tx, params = jaxfused.set_to_zero(), jnp.ones(2)
    >>> print(jaxfused.step(tx, jnp.array([3.0, jnp.nan]), tx.init(params), params)[0])
    [1. 1.]
    """
    check_implementation(implementation)
    return fit_for_conditionals(sgd_maths.set_to_zero())
