"""The public optimizers: the maths of `transforms`, wrapped in `fuse`."""

from collections.abc import Callable
from typing import Any

import jax
import optax
from jax.typing import ArrayLike, DTypeLike

from jaxfused.fusion.function import fuse_fn
from jaxfused.fusion.route import Implementation
from jaxfused.fusion.transformation import fuse
from jaxfused.transforms import adam as adam_maths
from jaxfused.transforms import clipping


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
    return fuse(adam_maths.scale_by_adam(settings), implementation=implementation)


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
    implementation: Implementation = None,
) -> optax.GradientTransformationExtraArgs:
    """Adam (Kingma and Ba, 2014): `u = -learning_rate * scale_by_adam(g)`.

    Differs from optax as `scale_by_adam` does.

    >>> tx, params = jaxfused.adam(0.25), jnp.ones(2)
    >>> updates, state = tx.update(jnp.array([3.0, -3.0]), tx.init(params), params)
    >>> print(optax.apply_updates(params, updates).astype(jnp.float16))
    [0.75 1.25]
    """
    settings = adam_maths.Settings(b1, b2, eps, eps_root, mu_dtype, nu_dtype, nesterov)
    return fuse(adam_maths.adam(learning_rate, settings), implementation=implementation)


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
    implementation: Implementation = None,
) -> optax.GradientTransformationExtraArgs:
    """AdamW (Loshchilov and Hutter, 2019): `u = -learning_rate * (scale_by_adam(g) + decay * p)`.

    `mask` is a tree of booleans, or a function that makes one, and says which leaves decay.
    Differs from optax as `scale_by_adam` does.

    >>> tx, params = jaxfused.adamw(0.25, weight_decay=1.0), jnp.ones(2)
    >>> updates, state = tx.update(jnp.array([3.0, -3.0]), tx.init(params), params)
    >>> print(optax.apply_updates(params, updates).astype(jnp.float16))
    [0.5 1. ]
    """
    settings = adam_maths.Settings(b1, b2, eps, eps_root, mu_dtype, nu_dtype, nesterov)
    maths = adam_maths.adamw(learning_rate, settings, weight_decay, mask)
    return fuse(maths, implementation=implementation)


def clip_by_global_norm(
    max_norm: ArrayLike, *, implementation: Implementation = None
) -> optax.GradientTransformationExtraArgs:
    """Scales all gradients by `max_norm / global_norm(g)` where that is less than 1.

    The norm is one pass over the gradients. The scaling is done inside the kernel of a fused
    optimizer that follows, and by XLA otherwise.

    Differs from optax: every finite gradient clips rightly, whatever its size and dtype, and
    integer and boolean leaves are neither counted nor changed.

    >>> tx = jaxfused.clip_by_global_norm(1.0)
    >>> print(tx.update(jnp.array([3e19, 4e19]), tx.init(None))[0].astype(jnp.float16))
    [0.6 0.8]
    """
    measure = fuse_fn(clipping.scaled_norm, implementation=implementation)
    return clipping.clip_by_global_norm(max_norm, measure)


def global_norm(updates: Any, *, implementation: Implementation = None) -> jax.Array:
    """The square root of the sum of the squares of all elements of a tree.

    Beside `clip_by_global_norm` of the same gradients, under one `jit`, it costs no second pass.

    Differs from optax: the result is float32, or float64 if a leaf is, and no square overflows or
    underflows on the way.

    >>> print(jaxfused.global_norm({"w": jnp.array([3.0]), "b": jnp.array([4.0])}))
    5.0
    """
    measure = fuse_fn(clipping.scaled_norm, implementation=implementation)
    return clipping.global_norm(updates, measure)
