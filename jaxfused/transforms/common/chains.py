"""The links that optimizers share, and chains of them that have optax's layout of state."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import KeyPath

from jaxfused import _trees
from jaxfused._types import (
    Hyperparameter,
    Leaf,
    Mask,
    Params,
    PyTree,
    State,
    Transformation,
    Updates,
)
from jaxfused.transforms.common import hyperparameters, leafwise, precision


class WeightDecay(NamedTuple):
    """`optax.add_decayed_weights` as a link of `chain`."""

    rate: optax.ScalarOrSchedule
    mask: PyTree  # Or a function that makes it.


def learning_rate(rate: optax.ScalarOrSchedule | None) -> optax.GradientTransformation:
    if rate is not None:
        hyperparameters.check_finite_or_schedule(learning_rate=rate)
    return optax.scale_by_learning_rate(rate)


def _with_l2(link: leafwise.Link, l2: Hyperparameter, mask: Mask) -> leafwise.Link:
    """The link, given `g + l2 * p` for each gradient. Its state stays as it is."""
    if l2 is None or hyperparameters.known_value("l2", l2) == 0:
        return link
    hyperparameters.check_not_negative(l2=l2)
    hyperparameters.check_finite_or_schedule(l2=l2)

    def add(grads: Updates, params: Params) -> Updates:
        leaves, rate = _trees.by_path(params), jnp.asarray(hyperparameters.widen(l2))

        def add_to_leaf(path: KeyPath, grad: Leaf) -> Leaf:
            if _trees.is_float0(grad):
                return grad
            param = leaves[path]
            return jnp.asarray(grad).astype(param.dtype) + rate.astype(param.dtype) * param

        return jax.tree.map_with_path(add_to_leaf, grads)

    decay = optax.stateless(add) if mask is None else optax.masked(optax.stateless(add), mask)

    def update(updates: Updates, state: State, params: Params = None) -> tuple[Updates, State]:
        if params is None:
            raise ValueError("`l2` needs the parameters, but `update` got `params=None`.")
        return link.update(decay.update(updates, decay.init(updates), params)[0], state, params)

    return link._replace(update=update)


def chain(first: leafwise.Link, *rest: Any, l2: Hyperparameter = None) -> Transformation:
    """The links in at least float32, with updates in the parameters' dtypes.

    `rest` holds transformations and at most one `WeightDecay`, whose mask also applies to `l2`.
    """
    decay = next((x for x in rest if isinstance(x, WeightDecay)), WeightDecay(0.0, None))
    hyperparameters.check_finite_or_schedule(weight_decay=decay.rate)

    def like_params(grads: Updates, state: State) -> Params:
        return first.dtype_source.like_params(grads, state[0])

    def masked_by(mask: Mask) -> Transformation:
        later = (optax.add_decayed_weights(x.rate, mask) if x is decay else x for x in rest)
        links: list[Any] = [_with_l2(first, l2, mask), *later]
        return precision.widened(optax.chain(*links), like_params)

    whole = masked_by(decay.mask)

    def update(
        updates: Updates, state: State, params: Params = None, **extra_args: Any
    ) -> tuple[Updates, State]:
        if isinstance(state, tuple) and len(state) != 1 + len(rest):
            raise ValueError(
                f"`state` must come from this optimizer's `init`, which makes {1 + len(rest)} "
                f"parts, but has {len(state)}."
            )
        tx = whole
        if _trees.is_function(decay.mask) and params is not None:  # It must see them unwidened.
            _trees.check_paths(updates, params, "params")
            leaves = _trees.by_path(params)
            tx = masked_by(decay.mask(jax.tree.map_with_path(lambda at, _: leaves[at], updates)))
        return tx.update(updates, state, params, **extra_args)

    return Transformation(whole.init, update)
