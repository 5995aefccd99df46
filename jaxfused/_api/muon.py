"""Muon."""

from collections.abc import Callable
from typing import Any, Literal

import optax
from jax.typing import ArrayLike, DTypeLike

from jaxfused.fusion.lowering.symmetric import symmetric_product
from jaxfused.fusion.planning.graph import apart
from jaxfused.fusion.route import Implementation
from jaxfused.fusion.tracing.transformation import fuse
from jaxfused.transforms import adam
from jaxfused.transforms.common import hyperparameters
from jaxfused.transforms.matrix import muon as maths
from jaxfused.transforms.matrix.newton_schulz import STANDARD


def muon(
    learning_rate: optax.ScalarOrSchedule,
    ns_coeffs: tuple[ArrayLike, ...] | tuple[tuple[ArrayLike, ...], ...] | str = STANDARD,
    ns_steps: ArrayLike = 5,
    beta: ArrayLike = 0.95,
    eps: ArrayLike = 1e-8,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    weight_decay_mask: Any | Callable[[Any], Any] | None = None,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = True,
    adaptive: bool = False,
    preconditioning: Literal["frobenius", "spectral", "aol", "schatten"] = "frobenius",
    adam_b1: ArrayLike = 0.9,
    adam_b2: ArrayLike = 0.999,
    adam_eps_root: ArrayLike = 0.0,
    adam_weight_decay: optax.ScalarOrSchedule = 0.0,
    adam_learning_rate: optax.ScalarOrSchedule | None = None,
    muon_weight_dimension_numbers: Any | Literal["flax", "equinox"] | None = None,
    consistent_rms: ArrayLike | None = None,
    ns_dtype: DTypeLike | None = None,
    implementation: Implementation = None,
) -> optax.GradientTransformationExtraArgs:
    """Muon (Jordan et al., 2024): `u = -learning_rate * (s * O + weight_decay * p)` for a matrix.

    `O` is the momentum with its singular values taken near 1 by `ns_steps` of a Newton-Schulz
    iteration. `s` is `sqrt(max(1, fan_out / fan_in))`, or with `consistent_rms` that number times
    `sqrt(max(fan_in, fan_out))`. Other leaves take AdamW, and `explain` lists them. The arguments
    are those of `optax.contrib.muon`, with two additions:

    Args:
        muon_weight_dimension_numbers: Also "flax" or "equinox", which takes that library's dense
            and convolution weights as matrices.
        ns_dtype: The dtype of the iteration's products. "bfloat16" is the fastest, and lets
            oblong matrices take float16. By default it is bfloat16 where gradient and momentum
            both are, and otherwise at least float32.

    Differs from optax as `scale_by_adam` does, and no square in a norm overflows or underflows.

    >>> tx, params = jaxfused.muon(0.1), jnp.zeros((2, 2))
    >>> params, state = jaxfused.step(tx, jnp.eye(2) * 1e30, tx.init(params), params)
    >>> print(f"{params[0, 0]:.2f}")
    -0.11
    """
    hyperparameters.check_decay("adam_b1", adam_b1)
    hyperparameters.check_decay("adam_b2", adam_b2)
    hyperparameters.check_not_negative("adam_eps_root", adam_eps_root)
    hyperparameters.check_finite_or_schedule("adam_weight_decay", adam_weight_decay)
    if adam_learning_rate is not None:
        hyperparameters.check_finite_or_schedule("adam_learning_rate", adam_learning_rate)
    adamw = adam.adamw(
        learning_rate if adam_learning_rate is None else adam_learning_rate,
        adam.Settings(adam_b1, adam_b2, eps, adam_eps_root, mu_dtype, nesterov=nesterov),
        adam_weight_decay,
        mask=None,
        l2=None,
    )
    settings = maths.Settings(
        ns_coeffs=ns_coeffs,
        ns_steps=ns_steps,
        beta=beta,
        eps=eps,
        mu_dtype=mu_dtype,
        nesterov=nesterov,
        adaptive=adaptive,
        preconditioning=preconditioning,
        consistent_rms=consistent_rms,
        ns_dtype=ns_dtype,
    )
    numbers, means = muon_weight_dimension_numbers, maths.Means(apart, symmetric_product)
    tx = maths.muon(learning_rate, settings, weight_decay, weight_decay_mask, numbers, adamw, means)
    return fuse(tx, implementation=implementation)
