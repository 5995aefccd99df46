"""The global norm, and clipping by it."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.typing import ArrayLike

from jaxfused import _trees, fusion
from jaxfused._types import Leaf, Params, State, Transformation, Updates
from jaxfused.transforms.common import hyperparameters, norms, precision
from jaxfused.transforms.common.norms import AxisName


def _factors(shift: jax.Array, norm: jax.Array, max_norm: ArrayLike) -> list[jax.Array]:
    """Factors that clip when applied in turn."""
    limit = jnp.asarray(max_norm).astype(norm.dtype)
    within = norm <= limit * shift  # False for NaN, which then reaches every element.
    inverse = 1 / jnp.where(within, 1, norm)  # Guarded, for a finite derivative at zero.
    return [jnp.where(within, 1, factor) for factor in (shift, inverse, limit)]


def clip_by_global_norm(
    max_norm: ArrayLike, *, axis_name: AxisName = None, implementation: fusion.Implementation = None
) -> Transformation:
    """Scales all gradients by `max_norm / global_norm(g)` where that is less than 1.

    The norm is one pass over the gradients. The scaling is done inside the kernel of a fused
    optimizer that follows, and by XLA otherwise.

    Differs from optax: every finite gradient clips rightly, whatever its size and dtype, and
    integer and boolean leaves are neither counted nor changed, unless their parameter is a float.

    Args:
        max_norm: The largest norm that passes unchanged.
        axis_name: See `global_norm`.
        implementation: None, "pallas" or "xla". See `fuse_fn`.

    References:
        Pascanu, Mikolov and Bengio, 2013, "On the Difficulty of Training Recurrent Neural
            Networks". https://arxiv.org/abs/1211.5063

    Examples:
        >>> tx = jaxfused.clip_by_global_norm(1.0)
        >>> print(tx.update(jnp.array([3e19, 4e19]), tx.init(None))[0].astype(jnp.float16))
        [0.6 0.8]
    """
    hyperparameters.check_not_negative(max_norm=max_norm)
    fusion.check_implementation(implementation)

    def update(
        updates: Updates, state: State, params: Params = None, **_: Any
    ) -> tuple[Updates, State]:
        _trees.check_shapes(updates, params, "params", per_example=True)
        updates = precision.as_floats(updates, params)
        leaves = norms.gradient_leaves(updates)
        shift, norm = norms.fused_norm(leaves, axis_name, implementation)
        factors = _factors(shift, norm, hyperparameters.widen(max_norm))

        def clip(grad: Leaf) -> Leaf:
            if not precision.is_inexact(grad):
                return grad
            return lax.convert_element_type(norms.scaled(grad, factors), precision.dtype_of(grad))

        return jax.tree.map(clip, updates), state

    return Transformation(optax.init_empty_state, update)


def global_norm(
    updates: Updates, *, axis_name: AxisName = None, implementation: fusion.Implementation = None
) -> jax.Array:
    """The square root of the sum of the squares of all elements of a tree.

    Beside `clip_by_global_norm` of the same gradients, under one `jit`, it costs no second pass.

    With `axis_name`, a leaf that `shard_map` knows to be replicated counts once. `pmap`, `vmap` and
    `check_vma=False` know nothing of the kind, so there every copy counts: leave `axis_name` out
    for gradients from `pmean`.

    Differs from optax: the result is float32, or float64 if a leaf is, and no square overflows or
    underflows on the way.

    Args:
        updates: A tree of arrays, such as gradients or parameters.
        axis_name: Inside `shard_map` or `pmap`, the axis or the tuple of axes over which the leaves
            are sharded. Without it the norm is that of the local arrays.
        implementation: None, "pallas" or "xla". See `fuse_fn`.

    Examples:
        >>> print(jaxfused.global_norm({"w": jnp.array([3.0]), "b": jnp.array([4.0])}))
        5.0
    """
    fusion.check_implementation(implementation)
    leaves = norms.numeric_leaves(updates, "updates")
    shift, norm = norms.fused_norm(leaves, axis_name, implementation)
    return norm / lax.stop_gradient(shift)
