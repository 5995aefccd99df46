"""What measures, clips and guards the gradients."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from jaxfused.fusion.route import Implementation, Route, check_implementation
from jaxfused.fusion.tracing.function import call
from jaxfused.fusion.tracing.memo import Memo
from jaxfused.fusion.tracing.transformation import checked, fuse
from jaxfused.fusion.watch import watched
from jaxfused.transforms import clipping, guard
from jaxfused.transforms.common import misuse, norms, precision
from jaxfused.transforms.common.norms import AxisName

_NORMS = Memo()


def _scaled_norm(leaves: Any, axis_name: AxisName) -> tuple[jax.Array, jax.Array]:
    shift, norm = norms.scaled_norm(leaves, axis_name)
    if axis_name is None:
        return shift, norm
    return shift, watched(norm, rule=misuse.TypesAreTrue(norms.names_of(axis_name)))


def _measure(axis_name: AxisName, implementation: Implementation) -> norms.Measure:
    norm = functools.partial(_scaled_norm, axis_name=axis_name)
    check_implementation(implementation)
    memo = _NORMS if axis_name is None else None
    return lambda leaves: call(norm, (leaves,), {}, Route(implementation), memo=memo)


def clip_by_global_norm(
    max_norm: ArrayLike, *, axis_name: AxisName = None, implementation: Implementation = None
) -> optax.GradientTransformationExtraArgs:
    """Scales all gradients by `max_norm / global_norm(g)` where that is less than 1.

    The norm is one pass over the gradients. The scaling is done inside the kernel of a fused
    optimizer that follows, and by XLA otherwise. See `global_norm` for `axis_name`.

    Differs from optax: every finite gradient clips rightly, whatever its size and dtype, and
    integer and boolean leaves are neither counted nor changed, unless their parameter is a float.

    >>> tx = jaxfused.clip_by_global_norm(1.0)
    >>> print(tx.update(jnp.array([3e19, 4e19]), tx.init(None))[0].astype(jnp.float16))
    [0.6 0.8]
    """
    return clipping.clip_by_global_norm(max_norm, _measure(axis_name, implementation))


def global_norm(
    updates: Any, *, axis_name: AxisName = None, implementation: Implementation = None
) -> jax.Array:
    """The square root of the sum of the squares of all elements of a tree.

    Beside `clip_by_global_norm` of the same gradients, under one `jit`, it costs no second pass.

    Inside `shard_map` or `pmap` the norm is that of the local arrays, unless `axis_name` gives the
    axis, or a tuple of the axes, over which they are sharded. A leaf that `shard_map` knows to be
    replicated counts once. `pmap`, `vmap` and `check_vma=False` know nothing of the kind, so there
    every copy counts: leave `axis_name` out for gradients from `pmean`.

    Differs from optax: the result is float32, or float64 if a leaf is, and no square overflows or
    underflows on the way.

    >>> print(jaxfused.global_norm({"w": jnp.array([3.0]), "b": jnp.array([4.0])}))
    5.0
    """
    return norms.global_norm(updates, _measure(axis_name, implementation))


def skip_nonfinite(
    inner: optax.GradientTransformation,
    *,
    loss_scale: ArrayLike | guard.DynamicScale | None = None,
    axis_name: AxisName = None,
    implementation: Implementation = None,
) -> optax.GradientTransformationExtraArgs:
    """Runs `inner` on the gradients over `loss_scale`, and skips the step unless all are finite.

    A skipped step leaves the parameters and `inner`'s state as they are, however often it comes.
    One pass gives the norm and the verdict, and a `clip_by_global_norm` inside shares it. The guard
    goes outside `optax.MultiSteps`. With `axis_name`, as in `global_norm`, all devices skip a step
    together; give the clip the same one.

    `inner` gets float16 gradients as float32, and others in their own dtype. Its updates are
    rounded to the parameters' dtypes.

    `optax.tree.get(state, name)` finds `grad_norm` (unscaled, before any clip), `finite`, `skipped`
    (a total) and `loss_scale`, by which to multiply the next step's loss.

    >>> tx, params = jaxfused.skip_nonfinite(jaxfused.sgd(0.5), loss_scale=4.0), jnp.ones(2)
    >>> state = tx.init(params)
    >>> for grads in [jnp.nan, 4.0], [4.0, 4.0]:
    ...     params, state = jaxfused.step(tx, jnp.array(grads), state, params)
    ...     print(params, optax.tree.get(state, "skipped"))
    [1. 1.] 1
    [0.5 0.5] 1
    """
    measure = functools.partial(_scaled_norm, axis_name=axis_name)
    maths = guard.skip_nonfinite(checked(inner, "inner"), loss_scale, measure)

    def update(updates: Any, state: Any, params: Any = None, **extra_args: Any) -> tuple[Any, Any]:
        grads, structure = jax.tree.flatten(updates)
        for i in [i for i, grad in enumerate(grads) if precision.is_inexact(grad)][:1]:
            grads[i] = watched(jnp.asarray(grads[i]), rule=misuse.not_accumulated)
        return maths.update(jax.tree.unflatten(structure, grads), state, params, **extra_args)

    marked = optax.GradientTransformationExtraArgs(maths.init, update)
    return fuse(marked, implementation=implementation)
