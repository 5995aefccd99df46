"""SOAP: Adam in the eigenbases of Shampoo's statistics."""

from typing import Literal

import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from jaxfused import fusion
from jaxfused._types import Mask, PyTree, Transformation
from jaxfused.transforms import adam
from jaxfused.transforms.common import chains, hyperparameters, leafwise, norms
from jaxfused.transforms.common.norms import AxisName
from jaxfused.transforms.common.precision import widened
from jaxfused.transforms.matrix import views
from jaxfused.transforms.matrix.soap.preconditioner import (
    PrecisionLike,
    Preconditioner,
    checked_precision,
)

_LONGEST = np.int32(10000)  # Of a Python number, `optax.inject_hyperparams` would make a tracer.


def _beta(shampoo_beta: ArrayLike, b2: ArrayLike) -> ArrayLike:
    known = hyperparameters.known_value("shampoo_beta", shampoo_beta)
    if known is None:
        own, other = (jnp.asarray(hyperparameters.decay_rate(x)) for x in (shampoo_beta, b2))
        return jnp.where(own < 0, other.astype(own.dtype), own)
    if known < 0:
        return b2
    hyperparameters.check_decay(shampoo_beta=shampoo_beta)
    return shampoo_beta


def _link(
    b1: ArrayLike,
    b2: ArrayLike,
    shampoo_beta: ArrayLike | None,
    eps: ArrayLike,
    precondition_frequency: ArrayLike,
    max_precond_dim: ArrayLike,
    precision: PrecisionLike,
    one_sided: bool,
    weight_dimension_numbers: PyTree,
    axis_name: AxisName,
) -> leafwise.Link:
    scaling = adam.scaling(b1, b2, eps, 0.0)
    if not isinstance(one_sided, bool):
        raise TypeError(f"`one_sided` must be True or False, but is {one_sided!r}.")
    hyperparameters.check(
        "a whole number from 1 to 2**31 - 1",
        lambda x: 1 <= x < 2**31 and x == int(x),
        precondition_frequency=precondition_frequency,
    )
    hyperparameters.check("1 or more", lambda x: x >= 1, max_precond_dim=max_precond_dim)
    preconditioner = Preconditioner(
        scaling,
        _beta(-1 if shampoo_beta is None else shampoo_beta, b2),
        precondition_frequency,
        hyperparameters.known_value("max_precond_dim", max_precond_dim),
        one_sided,
        checked_precision(precision),
        views.checked(weight_dimension_numbers=weight_dimension_numbers),
        norms.named_axes(axis_name),
    )
    return scaling._replace(init=preconditioner.init, update=preconditioner.update)


@fusion.optimizer
def soap(
    learning_rate: optax.ScalarOrSchedule = 3e-3,
    b1: ArrayLike = 0.95,
    b2: ArrayLike = 0.95,
    shampoo_beta: ArrayLike | None = None,
    eps: ArrayLike = 1e-8,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    precondition_frequency: ArrayLike = 10,
    max_precond_dim: ArrayLike = _LONGEST,
    precision: PrecisionLike = None,
    *,
    weight_decay_mask: Mask = None,
    one_sided: bool = False,
    weight_dimension_numbers: PyTree | Literal["flax", "equinox"] | None = None,
    axis_name: AxisName = None,
    implementation: fusion.Implementation = None,
) -> Transformation:
    """SOAP: `u = -learning_rate * (Ql adam(Ql' G Qr) Qr' + weight_decay * p)` for a matrix.

    `Ql` and `Qr` are the eigenvectors of moving averages of `G G'` and `G' G`. The first step
    only finds them, and moves no matrix. Other leaves take AdamW with the same arguments,
    and `explain` lists them. The positional arguments are those of the package SOAP_JAX.

    Args:
        learning_rate: The step size, or a schedule: a function of the step count.
        b1: The decay rate of Adam's `m`.
        b2: The decay rate of Adam's `v`.
        shampoo_beta: The decay rate of the statistics. None or a negative number means `b2`.
        eps: Added to Adam's denominator, outside the root.
        weight_decay: A number or a schedule. It is multiplied by the learning rate.
        precondition_frequency: The number of steps from one refresh of the bases to the next.
        max_precond_dim: A longer side of a matrix, such as a vocabulary, is not rotated.
        precision: That of the products. By default it is JAX's, as for the model's own: on a GPU
            the rotations take TF32, and the statistics and the refresh 16 bits. "highest" keeps all
            of float32, and "bfloat16" rotates in 16 bits too. float64 is never narrowed.
        weight_decay_mask: Which leaves decay, as `mask` in `adamw`.
        one_sided: Whether only the shorter side of each matrix is rotated.
        weight_dimension_numbers: Which leaves are matrices, and along which axes, as
            `muon_weight_dimension_numbers` in `muon`. By default all leaves with two axes.
        axis_name: The axis or axes of the mesh along which replicas share the matrices, as in
            `muon`.
        implementation: None, "pallas" or "xla". See `fuse_fn`.

    References:
        Vyas et al., 2024, "SOAP: Improving and Stabilizing Shampoo using Adam".
            https://arxiv.org/abs/2409.11321

    Examples:
        >>> tx, params = jaxfused.soap(0.1), jnp.zeros((2, 1))
        >>> state = tx.init(params)
        >>> for grads in [[1.0], [1.0]], [[3.0], [1.0]]:
        ...     params, state = jaxfused.step(tx, jnp.array(grads), state, params)
        ...     print(f"{params[0, 0]:.2f}")
        0.00
        -0.10
    """
    link = _link(
        b1,
        b2,
        shampoo_beta,
        eps,
        precondition_frequency,
        max_precond_dim,
        precision,
        one_sided,
        weight_dimension_numbers,
        axis_name,
    )
    decay = chains.WeightDecay(weight_decay, weight_decay_mask)
    return chains.chain(link, decay, chains.learning_rate(learning_rate))


@fusion.optimizer
def scale_by_soap(
    b1: ArrayLike = 0.95,
    b2: ArrayLike = 0.95,
    shampoo_beta: ArrayLike | None = None,
    eps: ArrayLike = 1e-8,
    precondition_frequency: ArrayLike = 10,
    max_precond_dim: ArrayLike = _LONGEST,
    precision: PrecisionLike = None,
    *,
    one_sided: bool = False,
    weight_dimension_numbers: PyTree | Literal["flax", "equinox"] | None = None,
    axis_name: AxisName = None,
    implementation: fusion.Implementation = None,
) -> Transformation:
    """SOAP's scaling, for a chain of your own: `u = Ql adam(Ql' G Qr) Qr'`, or `adam(g)`.

    A later link of a chain changes the updates, so wrap such a chain in `fuse`.

    Args:
        b1: As in `soap`.
        b2: As in `soap`.
        shampoo_beta: As in `soap`.
        eps: As in `soap`.
        precondition_frequency: As in `soap`.
        max_precond_dim: As in `soap`.
        precision: As in `soap`.
        one_sided: As in `soap`.
        weight_dimension_numbers: As in `soap`.
        axis_name: As in `soap`.
        implementation: None, "pallas" or "xla". See `fuse_fn`.

    Examples:
        >>> tx, grads = jaxfused.scale_by_soap(), {"w": jnp.eye(2), "b": jnp.array([4.0, -0.5])}
        >>> updates, state = tx.update(grads, tx.init(grads), grads)
        >>> print(updates["b"].round(2), state.sides["w"].rows.basis.shape)
        [ 1. -1.] (2, 2)
    """
    link = _link(
        b1,
        b2,
        shampoo_beta,
        eps,
        precondition_frequency,
        max_precond_dim,
        precision,
        one_sided,
        weight_dimension_numbers,
        axis_name,
    )
    return widened(link, link.dtype_source.like_params)
