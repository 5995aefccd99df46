"""Makes a transformation from a rule for one leaf, and sees to dtypes and unusual leaves."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import KeyPath

from jaxfused import _trees
from jaxfused.transforms.common import hyperparameters, precision

# `rule(g, *moments, coefficients, *options)` gives the update and the new moments.
Rule = Callable[..., tuple[jax.Array, ...]]


def square(x: jax.Array) -> jax.Array:
    return x * jnp.conj(x)


# Under `jit`, so that leaves of one shape are traced once.
@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _update_leaf(
    rule: Rule,
    options: tuple[Any, ...],
    slow: tuple[bool, ...],
    grad: jax.Array,
    olds: list[jax.Array],
    coefficients: Any,
    count: jax.Array | None,
) -> tuple[jax.Array, list[jax.Array]]:
    # Under `disable_jit`, Python numbers come in as they are.
    grad, olds, coefficients = jax.tree.map(jnp.asarray, (grad, olds, coefficients))
    dtype = precision.arithmetic_dtype(*(x.dtype for x in (grad, *olds)))
    arrays = [x.astype(dtype) for x in (grad, *olds)]
    coefficients = jax.tree.map(lambda c: c if c.dtype == bool else c.astype(dtype), coefficients)
    update, *news = rule(*arrays, coefficients, *options)
    return update, [
        precision.store_average(new, old, count, slow=is_slow)
        for new, old, is_slow in zip(news, olds, slow, strict=True)
    ]


class Rate(NamedTuple):
    """A moving average's weights, for its old value and for the new one."""

    decay: Any
    rest: Any

    def average(self, new: jax.Array, old: jax.Array) -> jax.Array:
        return self.rest * new + self.decay * old


def rates(**decays: Any) -> dict[str, Any]:
    """A `Rate` for each decay rate, by its name."""
    wide = {name: hyperparameters.decay_rate(decay) for name, decay in decays.items()}
    return {name: Rate(decay, 1 - decay) for name, decay in wide.items()}


def momentum_factors(rate: Rate, count: jax.Array, nesterov: bool) -> dict[str, Any]:
    """The coefficients that `corrected_momentum` takes."""
    factor = hyperparameters.correction(rate.decay, count)
    if not nesterov:
        return {"mu_factor": factor}
    ahead = hyperparameters.correction(rate.decay, optax.safe_increment(count))
    return {"mu_factor": rate.decay * ahead, "grad_factor": rate.rest * factor}


def corrected_momentum(g: jax.Array, mu: jax.Array, c: Any) -> jax.Array:
    """The new average `mu` without its bias or, with Nesterov's factors, one step ahead."""
    mu_hat = c["mu_factor"] * mu
    return mu_hat + c["grad_factor"] * g if "grad_factor" in c else mu_hat


def transformation(
    init: Callable[[Any], Any],
    rule: Rule,
    coefficients: Callable[[Any], Any],
    slow: Mapping[str, bool],
    *,
    counter: str | None = None,
    options: tuple[Any, ...] = (),
) -> optax.GradientTransformation:
    """A transformation whose updates have the dtype of the arithmetic.

    Args:
        init: Makes the state, a named tuple.
        rule: The maths, on arrays and scalars that all have the dtype of the arithmetic.
        coefficients: Makes the rule's tree of scalars from the new step count, or from None.
        slow: For each field of the state that the rule takes, whether it is a slow average.
        counter: The field that counts steps.
        options: The rule's static arguments.
    """

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        if not all(field in getattr(state, "_fields", ()) for field in slow):
            held = "an array" if _trees.is_array(state) else type(state).__name__
            raise TypeError(
                f"`state` must come from this optimizer's `init`, but holds {held} "
                f"where a state with {', '.join(slow)} belongs. "
                "The order is `update(grads, state, params)`. A state in a storage format needs "
                "the same wrappers, or `jaxfused.from_compact`."
            )
        if field := next(iter(slow), None):  # The moments all have one structure.
            _trees.check_paths(updates, getattr(state, field), f"state.{field}")
            _trees.check_shapes(updates, getattr(state, field), f"state.{field}")
        count = optax.safe_increment(getattr(state, counter)) if counter else None
        scalars = coefficients(count)
        moments = {field: _trees.by_path(getattr(state, field)) for field in slow}

        def update_leaf(path: KeyPath, grad: Any) -> jax.Array:
            olds = [leaves[path] for leaves in moments.values()]
            if _trees.is_float0(grad) or not all(map(precision.is_inexact, olds)):
                like = olds[-1] if olds else jnp.zeros(grad.shape, jnp.float32)
                return jnp.zeros_like(like, precision.arithmetic_dtype(like.dtype))
            for old in olds:
                precision.check_real(path, grad, old)
            scaled, news = _update_leaf(
                rule, options, tuple(slow.values()), grad, olds, scalars, count
            )
            for leaves, new in zip(moments.values(), news, strict=True):
                leaves[path] = new
            return scaled

        updates = jax.tree.map_with_path(update_leaf, updates)
        fields = {
            field: jax.tree.unflatten(jax.tree.structure(getattr(state, field)), leaves.values())
            for field, leaves in moments.items()
        }
        if counter:
            fields[counter] = count
        return updates, state._replace(**fields) if fields else state

    return optax.GradientTransformation(init, update)
