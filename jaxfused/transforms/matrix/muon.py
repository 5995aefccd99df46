"""Muon: orthogonalized momentum for matrices, beside AdamW for the other leaves."""

import functools
from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import KeyPath
from jax.typing import ArrayLike, DTypeLike

from jaxfused import _trees, fusion
from jaxfused._types import Mask, Params, PyTree, State, Transformation, Updates
from jaxfused.transforms import adam
from jaxfused.transforms.common import chains, hyperparameters, precision
from jaxfused.transforms.common.norms import AxisName
from jaxfused.transforms.matrix import momentum, split, views
from jaxfused.transforms.matrix.coefficients import STANDARD
from jaxfused.transforms.matrix.views import View

Coeffs: TypeAlias = tuple[ArrayLike, ...] | tuple[tuple[ArrayLike, ...], ...] | str
Preconditioning: TypeAlias = Literal["frobenius", "spectral", "aol", "schatten"]
Views = Mapping[KeyPath, View]


class AdamW(NamedTuple):
    """The arguments for the leaves that are no matrices."""

    b1: ArrayLike
    b2: ArrayLike
    eps_root: ArrayLike
    weight_decay: optax.ScalarOrSchedule
    learning_rate: optax.ScalarOrSchedule | None


def beside_adamw(
    settings: momentum.Settings,
    scaling: Callable[[Views], optax.GradientTransformation],
    decay: chains.WeightDecay,
    learning_rate: optax.ScalarOrSchedule,
    others: AdamW,
    numbers: PyTree,
) -> Transformation:
    """Muon, with `scaling` in the place of the link that scales by shape."""
    hyperparameters.check_decay(adam_b1=others.b1, adam_b2=others.b2)
    hyperparameters.check_not_negative(adam_eps_root=others.eps_root)
    hyperparameters.check_finite_or_schedule(adam_weight_decay=others.weight_decay)
    if others.learning_rate is not None:
        hyperparameters.check_finite_or_schedule(adam_learning_rate=others.learning_rate)
    moments = others.b1, others.b2, settings.eps, others.eps_root, settings.mu_dtype
    adamw = chains.chain(
        adam.scaling(*moments, nesterov=settings.nesterov),
        chains.WeightDecay(others.weight_decay, None),
        chains.learning_rate(
            learning_rate if others.learning_rate is None else others.learning_rate
        ),
    )

    def for_matrices(matrices: Views) -> Transformation:
        first = momentum.link(settings, lambda _: matrices)
        return chains.chain(first, scaling(matrices), decay, chains.learning_rate(learning_rate))

    choice = views.checked(muon_weight_dimension_numbers=numbers)
    return split.partition(choice, "muon", for_matrices, adamw)


def width_factor(view: View) -> float:
    return max(1, view.fan_out / view.fan_in) ** 0.5


def _by_shape(consistent_rms: ArrayLike | None, matrices: Views) -> optax.GradientTransformation:
    def scaled(path: KeyPath, x: jax.Array) -> jax.Array:
        if not x.size:
            return x
        view = matrices[path]
        if consistent_rms is None:
            return width_factor(view) * x
        factor = max(view.fan_in, view.fan_out) ** 0.5 * hyperparameters.widen(consistent_rms)
        return jnp.asarray(factor).astype(x.dtype) * x

    def update(updates: Updates, state: State, params: Params = None) -> tuple[Updates, State]:
        _trees.check_state(state, not jax.tree.leaves(state), "`muon`")
        return jax.tree.map_with_path(scaled, updates), state

    return optax.GradientTransformation(optax.identity().init, update)


@fusion.optimizer
def muon(
    learning_rate: optax.ScalarOrSchedule,
    ns_coeffs: Coeffs = STANDARD,
    ns_steps: ArrayLike = 5,
    beta: ArrayLike = 0.95,
    eps: ArrayLike = 1e-8,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    weight_decay_mask: Mask = None,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = True,
    adaptive: bool = False,
    preconditioning: Preconditioning = "frobenius",
    adam_b1: ArrayLike = 0.9,
    adam_b2: ArrayLike = 0.999,
    adam_eps_root: ArrayLike = 0.0,
    adam_weight_decay: optax.ScalarOrSchedule = 0.0,
    adam_learning_rate: optax.ScalarOrSchedule | None = None,
    muon_weight_dimension_numbers: PyTree | Literal["flax", "equinox"] | None = None,
    consistent_rms: ArrayLike | None = None,
    ns_dtype: DTypeLike | None = None,
    axis_name: AxisName = None,
    implementation: fusion.Implementation = None,
) -> Transformation:
    """Muon: `u = -learning_rate * (s * O + weight_decay * p)` for a matrix.

    `O` is the momentum with its singular values taken near 1 by `ns_steps` of a Newton-Schulz
    iteration. `s` is `sqrt(max(1, fan_out / fan_in))`, or with `consistent_rms` that number times
    `sqrt(max(fan_in, fan_out))`. Other leaves take AdamW, and `explain` lists them. The arguments
    are those of `optax.contrib.muon`, with these additions: `ns_dtype`, `axis_name`,
    "polar_express", and the names of libraries as dimension numbers.

    Differs from optax as `scale_by_adam` does, and no square in a norm overflows or underflows.

    Args:
        learning_rate: The step size, or a schedule: a function of the step count.
        ns_coeffs: The iteration's `(a, b, c)`, or a row of them for each step, or "standard",
            "dion" or "polar_express".
        ns_steps: The number of steps of the iteration.
        beta: The decay rate of the momentum.
        eps: Added to the momentum's norm, and Adam's `eps`.
        weight_decay: For the matrices: a number or a schedule, multiplied by the learning rate.
        weight_decay_mask: Which matrices decay, as `mask` in `adamw`.
        mu_dtype: The dtype in which the momentum and Adam's `m` are stored.
        nesterov: Whether the momentum and Adam's `m` look one step ahead.
        adaptive: Whether `O` is scaled by its inner product with the momentum.
        preconditioning: How a matrix is scaled down before the iteration.
        adam_b1: `b1` of AdamW, for the other leaves.
        adam_b2: Its `b2`.
        adam_eps_root: Its `eps_root`.
        adam_weight_decay: Its `weight_decay`.
        adam_learning_rate: Its `learning_rate`, if that differs.
        muon_weight_dimension_numbers: Which leaves are matrices, and along which axes. A tree of
            `optax.contrib.MuonDimensionNumbers` and None, or a function that makes one; or "flax"
            or "equinox" for that library's dense and convolution weights. By default all leaves
            with two axes.
        consistent_rms: The root mean square that each `s * O` should have, such as 0.2.
        ns_dtype: The dtype of the iteration's products. By default it is bfloat16 where gradient
            and momentum both are. Otherwise it has the bits that optax's products have on the same
            device: a GPU at JAX's default precision takes float16 operands, and keeps the iterate
            wide. "bfloat16" is a little faster and less exact. "float32" forbids 16 bits.
        axis_name: The axis or axes of the mesh along which replicas share the matrices, so that
            each is orthogonalized once. By default all but those of a `shard_map` or `pmap`. If you
            name one of those, the gradients must be equal along it, as after `pmean`.
        implementation: None, "pallas" or "xla". See `fuse_fn`.

    References:
        Jordan et al., 2024, "Muon: An Optimizer for Hidden Layers in Neural Networks".
            https://kellerjordan.github.io/posts/muon/
        For `consistent_rms`: Liu et al., 2025, "Muon is Scalable for LLM Training".
            https://arxiv.org/abs/2502.16982
        Amsel et al., 2025, "The Polar Express". https://arxiv.org/abs/2505.16932

    Examples:
        >>> tx, params = jaxfused.muon(0.1), jnp.zeros((2, 2))
        >>> params, state = jaxfused.step(tx, jnp.eye(2) * 1e30, tx.init(params), params)
        >>> print(f"{params[0, 0]:.2f}")
        -0.11
    """
    if consistent_rms is not None:
        hyperparameters.check_positive(consistent_rms=consistent_rms)
    settings = momentum.checked(
        ns_coeffs,
        ns_steps,
        beta,
        eps,
        mu_dtype,
        nesterov,
        adaptive,
        preconditioning,
        ns_dtype,
        axis_name,
    )
    others = AdamW(adam_b1, adam_b2, adam_eps_root, adam_weight_decay, adam_learning_rate)
    decay = chains.WeightDecay(weight_decay, weight_decay_mask)
    scaling = functools.partial(_by_shape, consistent_rms)
    return beside_adamw(
        settings, scaling, decay, learning_rate, others, muon_weight_dimension_numbers
    )


@fusion.optimizer
def scale_by_muon(
    ns_coeffs: Coeffs = STANDARD,
    ns_steps: ArrayLike = 5,
    beta: ArrayLike = 0.95,
    eps: ArrayLike = 1e-8,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = True,
    adaptive: bool = False,
    preconditioning: Preconditioning = "frobenius",
    weight_dimension_numbers: PyTree | Literal["flax", "equinox"] | None = None,
    ns_dtype: DTypeLike | None = None,
    axis_name: AxisName = None,
    implementation: fusion.Implementation = None,
) -> Transformation:
    """Muon's orthogonalized momentum `O`, for a chain of your own. Every leaf must hold matrices.

    It has the arguments and the state of `optax.contrib.scale_by_muon`. Put `fuse` around the
    chain, or only the iteration gets its kernels.

    Args:
        ns_coeffs: As in `muon`.
        ns_steps: As in `muon`.
        beta: As in `muon`.
        eps: Added to the momentum's norm.
        mu_dtype: The dtype in which the momentum is stored.
        nesterov: Whether the momentum looks one step ahead.
        adaptive: As in `muon`.
        preconditioning: As in `muon`.
        weight_dimension_numbers: As `muon_weight_dimension_numbers` in `muon`. A leaf without
            numbers must have two axes.
        ns_dtype: As in `muon`.
        axis_name: As in `muon`.
        implementation: None, "pallas" or "xla". See `fuse_fn`.

    Examples:
        >>> tx, grads = jaxfused.scale_by_muon("polar_express", 8), jnp.diag(jnp.array([3.0, -0.1]))
        >>> print(jnp.diag(tx.update(grads, tx.init(grads), grads)[0]).round(2))
        [ 1. -1.]
    """
    settings = momentum.checked(
        ns_coeffs,
        ns_steps,
        beta,
        eps,
        mu_dtype,
        nesterov,
        adaptive,
        preconditioning,
        ns_dtype,
        axis_name,
    )
    choice = views.checked(weight_dimension_numbers=weight_dimension_numbers)
    link = momentum.link(settings, functools.partial(views.of_all, choice))
    return precision.widened(link, link.dtype_source.like_params)
