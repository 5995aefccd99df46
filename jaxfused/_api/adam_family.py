"""Adam, and the optimizers that are built on its moments."""

from collections.abc import Callable
from typing import Any

import optax
from jax.typing import ArrayLike, DTypeLike

from jaxfused.fusion.route import Implementation
from jaxfused.fusion.tracing.transformation import fuse_own
from jaxfused.transforms import adam as adam_maths
from jaxfused.transforms import adan as adan_maths
from jaxfused.transforms import lamb as lamb_maths


def scale_by_adam(
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = False,
    nu_dtype: DTypeLike | None = None,
    implementation: Implementation = None,
) -> optax.GradientTransformationExtraArgs:
    """Adam's scaling: `u = m / (sqrt(v + eps_root) + eps)`, from bias-corrected moments.

    `m` and `v` are moving averages of the gradient and of its square, with decay rates `b1` and
    `b2`, stored in `mu_dtype` and `nu_dtype` (by default the parameter's). A later link of a chain
    changes the updates, so wrap such a chain in `fuse`. See `fuse_fn` for `implementation`.

    Differs from optax: the arithmetic is at least float32, and updates have their parameter's
    dtype. The state's dtypes never change; float16 parameters get float32 moments; a bfloat16 `v`
    is rounded without bias. Integer and boolean leaves stay as they are.

    >>> tx, grads = jaxfused.scale_by_adam(), jnp.array([4.0, -0.5])
    >>> print(tx.update(grads, tx.init(grads), grads)[0].astype(jnp.float16))
    [ 1. -1.]
    """
    settings = adam_maths.Settings(b1, b2, eps, eps_root, mu_dtype, nu_dtype, nesterov)
    return fuse_own(adam_maths.scale_by_adam, settings, implementation=implementation)


def adam(
    learning_rate: optax.ScalarOrSchedule,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = False,
    nu_dtype: DTypeLike | None = None,
    l2: ArrayLike | None = None,
    implementation: Implementation = None,
) -> optax.GradientTransformationExtraArgs:
    """Adam (Kingma and Ba, 2014): `u = -learning_rate * scale_by_adam(g + l2 * p)`.

    `l2` is the `weight_decay` of torch's Adam.
    Differs from optax as `scale_by_adam` does.

    >>> tx, params = jaxfused.adam(0.25), jnp.ones(2)
    >>> updates, state = tx.update(jnp.array([3.0, -3.0]), tx.init(params), params)
    >>> print(optax.apply_updates(params, updates).astype(jnp.float16))
    [0.75 1.25]
    """
    settings = adam_maths.Settings(b1, b2, eps, eps_root, mu_dtype, nu_dtype, nesterov)
    return fuse_own(adam_maths.adam, learning_rate, settings, l2, implementation=implementation)


def adamw(
    learning_rate: optax.ScalarOrSchedule,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    mu_dtype: DTypeLike | None = None,
    weight_decay: optax.ScalarOrSchedule = 1e-4,
    mask: Any | Callable[[Any], Any] | None = None,
    *,
    nesterov: bool = False,
    nu_dtype: DTypeLike | None = None,
    l2: ArrayLike | None = None,
    implementation: Implementation = None,
) -> optax.GradientTransformationExtraArgs:
    """AdamW (Loshchilov and Hutter, 2019): `u = -learning_rate * (scale_by_adam(g) + decay * p)`.

    `l2` adds `l2 * p` to the gradient first. `mask` is a tree of booleans, or a function that makes
    one, and says which leaves decay, in either way.
    Differs from optax as `scale_by_adam` does.

    >>> tx, params = jaxfused.adamw(0.25, weight_decay=1.0), jnp.ones(2)
    >>> updates, state = tx.update(jnp.array([3.0, -3.0]), tx.init(params), params)
    >>> print(optax.apply_updates(params, updates).astype(jnp.float16))
    [0.5 1. ]
    """
    settings = adam_maths.Settings(b1, b2, eps, eps_root, mu_dtype, nu_dtype, nesterov)
    return fuse_own(
        adam_maths.adamw,
        learning_rate,
        settings,
        weight_decay,
        mask,
        l2,
        implementation=implementation,
    )


def amsgrad(
    learning_rate: optax.ScalarOrSchedule,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    mu_dtype: DTypeLike | None = None,
    bias_correction_mu: bool = True,
    bias_correction_nu: bool = True,
    *,
    implementation: Implementation = None,
) -> optax.GradientTransformationExtraArgs:
    """AMSGrad (Reddi et al., 2018): Adam, with the largest `v` so far in place of `v`.

    Differs from optax as `scale_by_adam` does.

    >>> tx, params = jaxfused.amsgrad(0.25), jnp.ones(2)
    >>> params, state = jaxfused.step(tx, jnp.array([3.0, -3.0]), tx.init(params), params)
    >>> print(params.astype(jnp.float16))
    [0.75 1.25]
    """
    settings = adam_maths.Settings(b1, b2, eps, eps_root, mu_dtype)
    return fuse_own(
        adam_maths.amsgrad,
        learning_rate,
        settings,
        bias_correction_mu,
        bias_correction_nu,
        implementation=implementation,
    )


def lamb(
    learning_rate: optax.ScalarOrSchedule,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-6,
    eps_root: ArrayLike = 0.0,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    mask: Any | Callable[[Any], Any] | None = None,
    *,
    max_trust_ratio: ArrayLike | None = None,
    implementation: Implementation = None,
) -> optax.GradientTransformationExtraArgs:
    """LAMB (You et al., 2020): `u = -learning_rate * ratio * d`, where `d` is AdamW's direction.

    For each leaf, `ratio = min(norm(p) / norm(d), max_trust_ratio)`, or 1 if either norm is 0.
    Differs from optax as `scale_by_adam` does, and no square in a norm overflows or underflows.

    >>> tx, params = jaxfused.lamb(0.25), jnp.full(2, 8.0)
    >>> params, state = jaxfused.step(tx, jnp.array([3.0, -3.0]), tx.init(params), params)
    >>> print(params.astype(jnp.float16))
    [ 6. 10.]
    """
    settings = adam_maths.Settings(b1, b2, eps, eps_root)
    return fuse_own(
        lamb_maths.lamb,
        learning_rate,
        settings,
        weight_decay,
        mask,
        max_trust_ratio,
        implementation=implementation,
    )


def adan(
    learning_rate: optax.ScalarOrSchedule,
    b1: ArrayLike = 0.98,
    b2: ArrayLike = 0.92,
    b3: ArrayLike = 0.99,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 1e-8,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    mask: Any | Callable[[Any], Any] | None = None,
    *,
    implementation: Implementation = None,
) -> optax.GradientTransformationExtraArgs:
    """Adan (Xie et al., 2022): `u = -learning_rate * (d + weight_decay * p)`.

    `d = (m + (1 - b2) * v) / (sqrt(n + eps_root) + eps)`, from bias-corrected moving averages of
    the gradient `g`, of its change `c` since the last step, and of `(g + (1 - b2) * c)**2`.
    Differs from optax as `scale_by_adam` does.

    >>> tx, params = jaxfused.adan(0.25), jnp.ones(2)
    >>> params, state = jaxfused.step(tx, jnp.array([3.0, -3.0]), tx.init(params), params)
    >>> print(params.astype(jnp.float16))
    [0.75 1.25]
    """
    settings = adan_maths.Settings(b1, b2, b3, eps, eps_root)
    return fuse_own(
        adan_maths.adan, learning_rate, settings, weight_decay, mask, implementation=implementation
    )
