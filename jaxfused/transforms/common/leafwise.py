"""Makes a transformation from a rule for one leaf, and handles dtypes and unusual leaves."""

import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import KeyPath

from jaxfused import _trees
from jaxfused._types import Hyperparameter, Leaf, Params, State, Updates
from jaxfused.transforms.common import hyperparameters, noise, precision

Coefficients = dict[str, Any]  # One step's scalars by name: numbers, arrays and `Rate`s.
# `rule(g, *moments, coefficients, *options)` gives the update and the new moments.
Rule = Callable[..., tuple[jax.Array, ...]]

_SEED = np.uint32(0xA5A5_0003)


class Moment(NamedTuple):
    """A field of the state that has an array for each parameter."""

    # The share of its old value that a step keeps. Near 1 a step may move it by less than bfloat16
    # resolves, so it is rounded without bias. The default is always safe, and 0 rounds to nearest.
    decay: Hyperparameter = 1
    dtype: np.dtype | None = None  # As the user chose it.
    fill: Hyperparameter = 0


class ParamDtypeSource(NamedTuple):
    """With `params=None`, each parameter's dtype is inferred from this field of the state.

    Unless the user chose its dtype, a moment has its parameter's. But it is float32 for float16
    and, if it is `wide`, for bfloat16. The gradient's dtype decides in those cases.
    """

    field: str | None = None
    dtype_chosen: bool = False
    wide: bool = False

    def like_params(self, grads: Updates, state: State) -> Params:
        """A tree with the dtypes that the parameters must have."""
        moments = _trees.by_path(getattr(state, self.field)) if self.field else {}

        def like_param(path: KeyPath, grad: Leaf) -> Leaf:
            if path not in moments:  # Booleans promote nothing that they are added to.
                return jnp.zeros(grad.shape, bool) if _trees.is_float0(grad) else grad
            dtype = precision.dtype_of(grad)
            narrow = precision.lacks_range(dtype) or (self.wide and dtype == jnp.bfloat16)
            misleads = self.dtype_chosen or (narrow and moments[path].dtype == jnp.float32)
            return grad if misleads and precision.is_inexact(grad) else moments[path]

        return jax.tree.map_with_path(like_param, grads)


class Link(NamedTuple):
    """A transformation for `chains.chain`, whose updates have the dtype of the arithmetic."""

    init: Callable[[Params], State]
    update: Callable[..., tuple[Updates, State]]
    dtype_source: ParamDtypeSource


def square(x: jax.Array) -> jax.Array:
    return x * jnp.conj(x)


def _stored(new: jax.Array, old: jax.Array, key: noise.Key | None) -> jax.Array:
    """A slow average in the type of its old value.

    It moves by less than half of bfloat16's last place a step, so rounding to nearest would hold it
    still. Without a `key` the noise repeats, which can do the same; so it is then used only where
    the nearest value is the old one.
    """
    nearest = precision.typed_like(new, old)
    if old.dtype != jnp.bfloat16:
        return nearest
    wide = new.astype(jnp.float32)
    dither = noise.by_value(wide, key or noise.key(_SEED, jnp.uint32(0)))
    drawn = precision.typed_like(noise.rounded(wide, dither), old)
    return drawn if key else jnp.where(nearest == old, drawn, nearest)


# Under `jit`, so that leaves of one shape are traced once.
@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _update_leaf(
    rule: Rule,
    options: tuple[Any, ...],
    slow: tuple[bool, ...],
    grad: jax.Array,
    olds: list[jax.Array],
    coefficients: Coefficients,
    key: noise.Key | None,
) -> tuple[jax.Array, list[jax.Array]]:
    # Under `disable_jit`, Python numbers come in as they are.
    grad, olds, coefficients = jax.tree.map(jnp.asarray, (grad, olds, coefficients))
    dtype = precision.arithmetic_dtype(*(x.dtype for x in (grad, *olds)))
    arrays = [x.astype(dtype) for x in (grad, *olds)]
    coefficients = jax.tree.map(lambda c: c if c.dtype == bool else c.astype(dtype), coefficients)
    update, *news = rule(*arrays, coefficients, *options)
    return update, [
        _stored(new, old, key) if is_slow else precision.typed_like(new, old)
        for new, old, is_slow in zip(news, olds, slow, strict=True)
    ]


class Rate(NamedTuple):
    """A moving average's weights, for its old value and for the new one."""

    decay: Hyperparameter
    rest: Hyperparameter

    def average(self, new: jax.Array, old: jax.Array) -> jax.Array:
        return self.rest * new + self.decay * old


def rates(**decays: Hyperparameter) -> Coefficients:
    """A `Rate` for each decay rate, by its name."""
    wide = {name: hyperparameters.decay_rate(decay) for name, decay in decays.items()}
    return {name: Rate(decay, 1 - decay) for name, decay in wide.items()}


def momentum_factors(rate: Rate, count: jax.Array, nesterov: bool) -> Coefficients:
    """The coefficients that `corrected_momentum` takes."""
    factor = hyperparameters.correction(rate.decay, count)
    if not nesterov:
        return {"mu_factor": factor}
    ahead = hyperparameters.correction(rate.decay, optax.safe_increment(count))
    return {"mu_factor": rate.decay * ahead, "grad_factor": rate.rest * factor}


def corrected_momentum(g: jax.Array, mu: jax.Array, c: Coefficients) -> jax.Array:
    """The new average `mu` without its bias or, with Nesterov's factors, one step ahead."""
    mu_hat = c["mu_factor"] * mu
    return mu_hat + c["grad_factor"] * g if "grad_factor" in c else mu_hat


def link(
    make_state: Callable[..., State],
    moments: Mapping[str, Moment],
    rule: Rule,
    coefficients: Callable[[Any], Coefficients],
    *,
    counter: str | None = None,
    options: tuple[Hashable, ...] = (),
) -> Link:
    """The transformation that applies a rule to each leaf.

    Args:
        make_state: A named tuple's class, or a function that makes one from its fields by keyword.
        moments: The fields of the state that the rule takes and returns, in its order.
        rule: The maths, on arrays and scalars that all have the dtype of the arithmetic. It should
            be a module's own function, since leaves share its traces.
        coefficients: Makes the rule's scalars from the new step count, or from None.
        counter: The field that counts steps.
        options: The rule's static arguments.
    """
    slow = tuple(hyperparameters.is_slow(moment.decay) for moment in moments.values())
    # Only a step count gives a bfloat16 average fresh rounding noise. Without one it is float32.
    wide = {field: x and counter is None for field, x in zip(moments, slow, strict=True)}

    def init(params: Params) -> State:
        fields = {
            field: precision.init_moment(params, moment.dtype, moment.fill, wide=wide[field])
            for field, moment in moments.items()
        }
        return make_state(**fields, **{counter: jnp.zeros([], jnp.int32)} if counter else {})

    def update(updates: Updates, state: State, params: Params = None) -> tuple[Updates, State]:
        fits = all(field in getattr(state, "_fields", ()) for field in moments)
        cure = "A state in a storage format needs the same wrappers, or `jaxfused.from_compact`."
        _trees.check_state(state, fits, "this optimizer", cure)
        if field := next(iter(moments), None):  # The moments all have one structure.
            _trees.check_paths(updates, getattr(state, field), f"state.{field}")
            _trees.check_shapes(updates, getattr(state, field), f"state.{field}")
        count = optax.safe_increment(getattr(state, counter)) if counter else None
        scalars, key = coefficients(count), None if count is None else noise.key(_SEED, count)
        stored = {field: _trees.by_path(getattr(state, field)) for field in moments}

        def update_leaf(path: KeyPath, grad: Leaf) -> jax.Array:
            olds = [leaves[path] for leaves in stored.values()]
            if _trees.is_float0(grad) or not all(map(precision.is_inexact, olds)):
                like = olds[-1] if olds else jnp.zeros(grad.shape, jnp.float32)
                return jnp.zeros_like(like, precision.arithmetic_dtype(like.dtype))
            for old in olds:
                precision.check_real(path, grad, old)
            scaled, news = _update_leaf(rule, options, slow, grad, olds, scalars, key)
            for leaves, new in zip(stored.values(), news, strict=True):
                leaves[path] = new
            return scaled

        updates = jax.tree.map_with_path(update_leaf, updates)
        fields = {
            field: jax.tree.unflatten(jax.tree.structure(getattr(state, field)), leaves.values())
            for field, leaves in stored.items()
        }
        if counter:
            fields[counter] = count
        return updates, state._replace(**fields) if fields else state

    sources = [ParamDtypeSource(f, m.dtype is not None, wide[f]) for f, m in moments.items()]
    best = min(reversed(sources), key=lambda x: x.dtype_chosen, default=ParamDtypeSource())
    return Link(init, update, best)
