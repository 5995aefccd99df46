"""Adam and AdamW (Kingma and Ba 2014; Loshchilov and Hutter 2019; Dozat 2016 for Nesterov)."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import KeyPath, keystr
from jax.typing import ArrayLike, DTypeLike

from jaxfused import _trees
from jaxfused.transforms import hyperparameters, precision

# With a decay rate up to this one, a bfloat16 average is rounded to nearest, as optax does.
_FAST_DECAY = 0.9


class Settings(NamedTuple):
    """The arguments that Adam and its variants share."""

    b1: ArrayLike
    b2: ArrayLike
    eps: ArrayLike
    eps_root: ArrayLike
    mu_dtype: DTypeLike | None
    nu_dtype: DTypeLike | None
    nesterov: bool


class _Coefficients(NamedTuple):
    """One step's scalars, with the bias corrections folded into factors."""

    b1: Any
    b2: Any
    one_minus_b1: Any
    one_minus_b2: Any
    mu_factor: Any
    grad_factor: Any  # Only Nesterov's form mixes the gradient in again.
    nu_factor: Any
    eps: Any
    eps_root: Any


def _coefficients(settings: Settings, count: jax.Array) -> _Coefficients:
    b1, b2, eps, eps_root = map(hyperparameters.widen, settings[:4])

    def correction(decay: Any, step: jax.Array) -> jax.Array:
        decay = jnp.asarray(decay)
        return 1 / (1 - decay ** step.astype(decay.dtype))

    mu_factor, grad_factor = correction(b1, count), None
    if settings.nesterov:
        grad_factor = (1 - b1) * mu_factor
        mu_factor = b1 * correction(b1, optax.safe_increment(count))
    nu_factor = correction(b2, count)
    return _Coefficients(b1, b2, 1 - b1, 1 - b2, mu_factor, grad_factor, nu_factor, eps, eps_root)


# Under `jit`, so that leaves of one shape are traced once.
@functools.partial(jax.jit, static_argnames="slow_mu")
def _update_leaf(
    grad: jax.Array,
    old_mu: jax.Array,
    old_nu: jax.Array,
    count: jax.Array,
    coefficients: _Coefficients,
    slow_mu: bool,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    dtype = precision.arithmetic_dtype(*map(precision.dtype_of, (grad, old_mu, old_nu)))
    operands = grad, old_mu, old_nu, coefficients
    g, mu, nu, c = jax.tree.map(lambda x: jnp.asarray(x).astype(dtype), operands)
    mu = c.one_minus_b1 * g + c.b1 * mu
    nu = c.one_minus_b2 * (g * jnp.conj(g)) + c.b2 * nu
    mu_hat = c.mu_factor * mu if c.grad_factor is None else c.mu_factor * mu + c.grad_factor * g
    return (
        mu_hat / (jnp.sqrt(c.nu_factor * nu + c.eps_root) + c.eps),
        precision.store_average(mu, old_mu, count, slow=slow_mu),
        precision.store_average(nu, old_nu, count, slow=True),
    )


def _moments(settings: Settings) -> optax.GradientTransformation:
    """Adam's scaling, with updates in the dtype of the arithmetic."""
    hyperparameters.check_decay("b1", settings.b1)
    hyperparameters.check_decay("b2", settings.b2)
    hyperparameters.check_not_negative("eps", settings.eps)
    hyperparameters.check_not_negative("eps_root", settings.eps_root)
    mu_dtype = hyperparameters.storage_dtype("mu_dtype", settings.mu_dtype)
    nu_dtype = hyperparameters.storage_dtype("nu_dtype", settings.nu_dtype)
    if nu_dtype is not None and precision.lacks_range(nu_dtype):
        raise ValueError(
            f"`nu_dtype` is {nu_dtype}, in which squared gradients underflow. "
            "Use bfloat16 or float32."
        )
    known_b1 = hyperparameters.known_value("b1", settings.b1)
    slow_mu = known_b1 is None or known_b1 > _FAST_DECAY

    def init(params: Any) -> optax.ScaleByAdamState:
        mu, nu = (precision.init_moment(params, dtype) for dtype in (mu_dtype, nu_dtype))
        return optax.ScaleByAdamState(jnp.zeros([], jnp.int32), mu, nu)

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        if not hasattr(state, "nu"):
            raise TypeError(
                f"`state` must come from this optimizer's `init`, but holds {type(state).__name__} "
                "where Adam's state belongs. The order is `update(grads, state, params)`."
            )
        _trees.check_paths(updates, state.mu, "state.mu")
        _trees.check_shapes(updates, state.mu, "state.mu")
        count = optax.safe_increment(state.count)
        coefficients = _coefficients(settings, count)
        mus, nus = _trees.by_path(state.mu), _trees.by_path(state.nu)

        def update_leaf(path: KeyPath, grad: Any) -> jax.Array:
            if _trees.is_float0(grad) or not precision.is_inexact(nus[path]):
                return jnp.zeros_like(nus[path], precision.arithmetic_dtype(nus[path].dtype))
            if jnp.iscomplexobj(grad) and not jnp.iscomplexobj(nus[path]):
                raise TypeError(f"`grads{keystr(path)}` is complex, but its parameter is real.")
            scaled, mus[path], nus[path] = _update_leaf(
                grad, mus[path], nus[path], count, coefficients, slow_mu
            )
            return scaled

        updates = jax.tree.map_with_path(update_leaf, updates)
        mu = jax.tree.map_with_path(lambda path, _: mus[path], state.mu)
        nu = jax.tree.map_with_path(lambda path, _: nus[path], state.nu)
        return updates, optax.ScaleByAdamState(count, mu, nu)

    return optax.GradientTransformation(init, update)


def _stand_in(settings: Settings, grads: Any, moments: optax.ScaleByAdamState) -> Any:
    """A tree with the parameters' dtypes, as far as the moments and the gradients tell them."""
    moment = _trees.by_path(moments.nu if settings.nu_dtype is None else moments.mu)
    both_chosen = settings.nu_dtype is not None and settings.mu_dtype is not None

    def like_param(path: KeyPath, grad: Any) -> Any:
        is_widened = moment[path].dtype == jnp.float32 and precision.lacks_range(
            precision.dtype_of(grad)
        )
        return grad if (both_chosen or is_widened) and precision.is_inexact(grad) else moment[path]

    return jax.tree.map_with_path(like_param, grads)


def _chain(settings: Settings, *links: Any) -> optax.GradientTransformationExtraArgs:
    chain = optax.chain(*links)
    return precision.widened(chain, lambda grads, state: _stand_in(settings, grads, state[0]))


def _scale_by_learning_rate(learning_rate: Any) -> optax.GradientTransformation:
    if learning_rate is not None:
        hyperparameters.check_finite_or_schedule("learning_rate", learning_rate)
    return optax.scale_by_learning_rate(learning_rate)


def scale_by_adam(settings: Settings) -> optax.GradientTransformationExtraArgs:
    return precision.widened(_moments(settings), functools.partial(_stand_in, settings))


def adam(learning_rate: Any, settings: Settings) -> optax.GradientTransformationExtraArgs:
    return _chain(settings, _moments(settings), _scale_by_learning_rate(learning_rate))


def adamw(
    learning_rate: Any, settings: Settings, weight_decay: Any, mask: Any
) -> optax.GradientTransformationExtraArgs:
    hyperparameters.check_finite_or_schedule("weight_decay", weight_decay)
    moments, scale = _moments(settings), _scale_by_learning_rate(learning_rate)
    # An Equinox module of booleans is callable too, but its leaves are not.
    is_function = callable(mask) and all(map(callable, jax.tree.leaves(mask) or [None]))

    def masked_by(mask: Any) -> optax.GradientTransformationExtraArgs:
        return _chain(settings, moments, optax.add_decayed_weights(weight_decay, mask), scale)

    def update(updates: Any, state: Any, params: Any = None, **extra_args: Any) -> tuple[Any, Any]:
        chosen = mask
        if (
            is_function and params is not None
        ):  # It must see the parameters before they are widened.
            _trees.check_paths(updates, params, "params")
            leaves = _trees.by_path(params)
            chosen = mask(jax.tree.map_with_path(lambda path, _: leaves[path], updates))
        return masked_by(chosen).update(updates, state, params, **extra_args)

    return optax.GradientTransformationExtraArgs(masked_by(mask).init, update)
