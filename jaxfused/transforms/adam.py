"""Adam, AdamW and AMSGrad."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike, DTypeLike

from jaxfused import fusion
from jaxfused._types import Mask, Transformation
from jaxfused.transforms.common import chains, hyperparameters, leafwise, precision
from jaxfused.transforms.common.leafwise import Coefficients, Moment


def _adam(g: jax.Array, mu: jax.Array, nu: jax.Array, c: Coefficients) -> tuple[jax.Array, ...]:
    mu, nu = c["b1"].average(g, mu), c["b2"].average(leafwise.square(g), nu)
    mu_hat = leafwise.corrected_momentum(g, mu, c)
    return mu_hat / (jnp.sqrt(c["nu_factor"] * nu + c["eps_root"]) + c["eps"]), mu, nu


def _amsgrad(
    g: jax.Array, mu: jax.Array, nu: jax.Array, nu_max: jax.Array, c: Coefficients
) -> tuple[jax.Array, ...]:
    mu, nu = c["b1"].average(g, mu), c["b2"].average(leafwise.square(g), nu)
    nu_max = jnp.maximum(nu_max, c["nu_factor"] * nu)
    return c["mu_factor"] * mu / (jnp.sqrt(nu_max + c["eps_root"]) + c["eps"]), mu, nu, nu_max


def _coefficients(
    b1: ArrayLike, b2: ArrayLike, eps: ArrayLike, eps_root: ArrayLike, nesterov: bool = False
) -> Callable[[jax.Array], Coefficients]:
    hyperparameters.check_not_negative(eps=eps, eps_root=eps_root)

    def at(count: jax.Array) -> Coefficients:
        c = leafwise.rates(b1=b1, b2=b2)
        c["eps"], c["eps_root"] = hyperparameters.epsilon(eps), hyperparameters.widen(eps_root)
        c |= leafwise.momentum_factors(c["b1"], count, nesterov)
        return c | {"nu_factor": hyperparameters.correction(c["b2"].decay, count)}

    return at


def scaling(
    b1: ArrayLike,
    b2: ArrayLike,
    eps: ArrayLike,
    eps_root: ArrayLike,
    mu_dtype: DTypeLike | None = None,
    nu_dtype: DTypeLike | None = None,
    nesterov: bool = False,
) -> leafwise.Link:
    """`scale_by_adam` as the first link of a chain."""
    hyperparameters.check_decay(b1=b1, b2=b2)
    mu = Moment(b1, hyperparameters.storage_dtype("mu_dtype", mu_dtype))
    nu = Moment(dtype=hyperparameters.storage_dtype("nu_dtype", nu_dtype))
    if nu.dtype is not None and precision.lacks_range(nu.dtype):
        raise ValueError(
            f"`nu_dtype` is {nu.dtype}, in which squared gradients underflow. "
            "Use bfloat16 or float32."
        )
    scalars, moments = _coefficients(b1, b2, eps, eps_root, nesterov), {"mu": mu, "nu": nu}
    return leafwise.link(optax.ScaleByAdamState, moments, _adam, scalars, counter="count")


@fusion.optimizer
def scale_by_adam(
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = False,
    nu_dtype: DTypeLike | None = None,
    implementation: fusion.Implementation = None,
) -> Transformation:
    """Adam's scaling: `u = m / (sqrt(v + eps_root) + eps)`, from bias-corrected moments.

    A later link of a chain changes the updates, so wrap such a chain in `fuse`.

    Differs from optax: the arithmetic is at least float32, and updates have their parameter's
    dtype. The state's dtypes never change; float16 parameters get float32 moments; a bfloat16 `v`
    is rounded without bias. Integer and boolean leaves stay as they are.

    Args:
        b1: The decay rate of `m`, the moving average of the gradient.
        b2: The decay rate of `v`, the moving average of its square.
        eps: Added to the denominator, outside the root.
        eps_root: Added inside the root, which keeps derivatives through a step finite.
        mu_dtype: The dtype in which `m` is stored. By default the parameter's.
        nesterov: Whether `m` looks one step ahead, as in NAdam.
        nu_dtype: The same as `mu_dtype`, for `v`. It may not be float16.
        implementation: None, "pallas" or "xla". See `fuse_fn`.

    References:
        Kingma and Ba, 2014, "Adam: A Method for Stochastic Optimization".
            https://arxiv.org/abs/1412.6980

    Examples:
        >>> tx, grads = jaxfused.scale_by_adam(), jnp.array([4.0, -0.5])
        >>> print(tx.update(grads, tx.init(grads), grads)[0].astype(jnp.float16))
        [ 1. -1.]
    """
    link = scaling(b1, b2, eps, eps_root, mu_dtype, nu_dtype, nesterov)
    return precision.widened(link, link.dtype_source.like_params)


@fusion.optimizer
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
    implementation: fusion.Implementation = None,
) -> Transformation:
    """Adam: `u = -learning_rate * scale_by_adam(g + l2 * p)`.

    Differs from optax as `scale_by_adam` does.

    Args:
        learning_rate: The step size, or a schedule: a function of the step count.
        b1: The decay rate of `m`, the moving average of the gradient.
        b2: The decay rate of `v`, the moving average of its square.
        eps: Added to the denominator, outside the root.
        eps_root: Added inside the root, which keeps derivatives through a step finite.
        mu_dtype: The dtype in which `m` is stored. By default the parameter's.
        nesterov: Whether `m` looks one step ahead, as in NAdam.
        nu_dtype: The same as `mu_dtype`, for `v`. It may not be float16.
        l2: Adds `l2 * p` to the gradient first, as torch's `weight_decay` does.
        implementation: None, "pallas" or "xla". See `fuse_fn`.

    References:
        Kingma and Ba, 2014, "Adam: A Method for Stochastic Optimization".
            https://arxiv.org/abs/1412.6980

    Examples:
        >>> tx, params = jaxfused.adam(0.25), jnp.ones(2)
        >>> updates, state = tx.update(jnp.array([3.0, -3.0]), tx.init(params), params)
        >>> print(optax.apply_updates(params, updates).astype(jnp.float16))
        [0.75 1.25]
    """
    first = scaling(b1, b2, eps, eps_root, mu_dtype, nu_dtype, nesterov)
    return chains.chain(first, chains.learning_rate(learning_rate), l2=l2)


@fusion.optimizer
def adamw(
    learning_rate: optax.ScalarOrSchedule,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    mu_dtype: DTypeLike | None = None,
    weight_decay: optax.ScalarOrSchedule = 1e-4,
    mask: Mask = None,
    *,
    nesterov: bool = False,
    nu_dtype: DTypeLike | None = None,
    l2: ArrayLike | None = None,
    implementation: fusion.Implementation = None,
) -> Transformation:
    """AdamW: `u = -learning_rate * (scale_by_adam(g) + weight_decay * p)`.

    Differs from optax as `scale_by_adam` does.

    Args:
        learning_rate: The step size, or a schedule: a function of the step count.
        b1: The decay rate of `m`, the moving average of the gradient.
        b2: The decay rate of `v`, the moving average of its square.
        eps: Added to the denominator, outside the root.
        eps_root: Added inside the root, which keeps derivatives through a step finite.
        mu_dtype: The dtype in which `m` is stored. By default the parameter's.
        weight_decay: A number or a schedule. It is multiplied by the learning rate.
        mask: Which leaves decay: a tree of booleans, or a function of the parameters that makes
            one. By default all.
        nesterov: Whether `m` looks one step ahead, as in NAdam.
        nu_dtype: The same as `mu_dtype`, for `v`. It may not be float16.
        l2: Adds `l2 * p` to the gradient first, for the leaves that `mask` chooses.
        implementation: None, "pallas" or "xla". See `fuse_fn`.

    References:
        Loshchilov and Hutter, 2019, "Decoupled Weight Decay Regularization".
            https://arxiv.org/abs/1711.05101

    Examples:
        >>> tx, params = jaxfused.adamw(0.25, weight_decay=1.0), jnp.ones(2)
        >>> updates, state = tx.update(jnp.array([3.0, -3.0]), tx.init(params), params)
        >>> print(optax.apply_updates(params, updates).astype(jnp.float16))
        [0.5 1. ]
    """
    first = scaling(b1, b2, eps, eps_root, mu_dtype, nu_dtype, nesterov)
    decay = chains.WeightDecay(weight_decay, mask)
    return chains.chain(first, decay, chains.learning_rate(learning_rate), l2=l2)


@fusion.optimizer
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
    implementation: fusion.Implementation = None,
) -> Transformation:
    """AMSGrad: Adam, with the largest `v` so far in place of `v`.

    Differs from optax as `scale_by_adam` does.

    Args:
        learning_rate: The step size, or a schedule: a function of the step count.
        b1: The decay rate of `m`, the moving average of the gradient.
        b2: The decay rate of `v`, the moving average of its square.
        eps: Added to the denominator, outside the root.
        eps_root: Added inside the root, which keeps derivatives through a step finite.
        mu_dtype: The dtype in which `m` is stored. By default the parameter's.
        bias_correction_mu: Whether `m` is corrected for its start at zero.
        bias_correction_nu: The same for `v`.
        implementation: None, "pallas" or "xla". See `fuse_fn`.

    References:
        Reddi, Kale and Kumar, 2018, "On the Convergence of Adam and Beyond".
            https://arxiv.org/abs/1904.09237

    Examples:
        >>> tx, params = jaxfused.amsgrad(0.25), jnp.ones(2)
        >>> params, state = jaxfused.step(tx, jnp.array([3.0, -3.0]), tx.init(params), params)
        >>> print(params.astype(jnp.float16))
        [0.75 1.25]
    """
    hyperparameters.check_decay(b1=b1, may_be_one=not bias_correction_mu)
    hyperparameters.check_decay(b2=b2, may_be_one=not bias_correction_nu)
    mu = Moment(b1, hyperparameters.storage_dtype("mu_dtype", mu_dtype))
    corrected = {"mu_factor": bias_correction_mu, "nu_factor": bias_correction_nu}
    adams = _coefficients(b1, b2, eps, eps_root)
    first = leafwise.link(
        optax.ScaleByAmsgradState,
        {"mu": mu, "nu": Moment(), "nu_max": Moment(decay=0)},
        _amsgrad,
        lambda count: adams(count) | {name: 1.0 for name, on in corrected.items() if not on},
        counter="count",
    )
    return chains.chain(first, chains.learning_rate(learning_rate))
