"""The links that optimizers share, and chains of them that have optax's layout of state."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import KeyPath

from jaxfused import _trees
from jaxfused.transforms.common import hyperparameters, precision


@dataclasses.dataclass(frozen=True)
class Witness:
    """What tells the parameters' dtypes in a call without parameters.

    `field` is a moment in the first link's state. Unless the user chose its dtype, it has theirs,
    or float32 for float16 and, if it is `wide`, for bfloat16.
    """

    field: str | None
    dtype_chosen: bool = False
    wide: bool = False

    def stand_in(self, grads: Any, state: Any) -> Any:
        moments = _trees.by_path(getattr(state, self.field)) if self.field else {}

        def like_param(path: KeyPath, grad: Any) -> Any:
            if path not in moments:  # Booleans promote nothing that they are added to.
                return jnp.zeros(grad.shape, bool) if _trees.is_float0(grad) else grad
            dtype = precision.dtype_of(grad)
            narrow = precision.lacks_range(dtype) or (self.wide and dtype == jnp.bfloat16)
            misleads = self.dtype_chosen or (narrow and moments[path].dtype == jnp.float32)
            return grad if misleads and precision.is_inexact(grad) else moments[path]

        return jax.tree.map_with_path(like_param, grads)


def chain(witness: Witness, *links: Any) -> optax.GradientTransformationExtraArgs:
    """The links in at least float32, with updates in the parameters' dtypes."""
    return precision.widened(
        optax.chain(*links), lambda grads, state: witness.stand_in(grads, state[0])
    )


def learning_rate(rate: Any) -> optax.GradientTransformation:
    if rate is not None:
        hyperparameters.check_finite_or_schedule("learning_rate", rate)
    return optax.scale_by_learning_rate(rate)


def with_l2(
    link: optax.GradientTransformation, l2: Any, mask: Any = None
) -> optax.GradientTransformation:
    """The link, given `g + l2 * p` for each gradient. Its state stays as it is."""
    if l2 is None or hyperparameters.known_value("l2", l2) == 0:
        return link
    hyperparameters.check_not_negative("l2", l2)
    hyperparameters.check_finite_or_schedule("l2", l2)

    def add(grads: Any, params: Any) -> Any:
        leaves, rate = _trees.by_path(params), jnp.asarray(hyperparameters.widen(l2))

        def add_to_leaf(path: KeyPath, grad: Any) -> Any:
            if _trees.is_float0(grad):
                return grad
            param = leaves[path]
            return jnp.asarray(grad).astype(param.dtype) + rate.astype(param.dtype) * param

        return jax.tree.map_with_path(add_to_leaf, grads)

    decay = optax.stateless(add) if mask is None else optax.masked(optax.stateless(add), mask)

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        if params is None:
            raise ValueError("`l2` needs the parameters, but `update` got `params=None`.")
        return link.update(decay.update(updates, decay.init(updates), params)[0], state, params)

    return optax.GradientTransformation(link.init, update)


def with_decay(
    weight_decay: Any,
    mask: Any,
    make: Callable[[optax.GradientTransformation, Any], optax.GradientTransformationExtraArgs],
) -> optax.GradientTransformationExtraArgs:
    """`make(decay_link, mask)`, where a mask that is a function sees the parameters unwidened."""
    hyperparameters.check_finite_or_schedule("weight_decay", weight_decay)

    def masked_by(mask: Any) -> optax.GradientTransformationExtraArgs:
        return make(optax.add_decayed_weights(weight_decay, mask), mask)

    whole = masked_by(mask)

    def update(updates: Any, state: Any, params: Any = None, **extra_args: Any) -> tuple[Any, Any]:
        tx = whole
        if _trees.is_function(mask) and params is not None:
            _trees.check_paths(updates, params, "params")
            leaves = _trees.by_path(params)
            tx = masked_by(mask(jax.tree.map_with_path(lambda path, _: leaves[path], updates)))
        return tx.update(updates, state, params, **extra_args)

    return optax.GradientTransformationExtraArgs(whole.init, update)
