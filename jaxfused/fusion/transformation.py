"""`step` and `fuse`: "update, then apply" as one fused function, also behind optax's interface."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import KeyPath, keystr

from jaxfused import _trees
from jaxfused.fusion import initial_state
from jaxfused.fusion import route as routes
from jaxfused.fusion.function import call, fuse_fn
from jaxfused.fusion.memo import Memo
from jaxfused.fusion.route import Implementation, Route
from jaxfused.internals import jaxprs, tracers


def checked(tx: Any, name: str = "tx") -> optax.GradientTransformationExtraArgs:
    """`tx`, with the shapes of its gradients checked, and given the extra arguments it takes."""
    if not (callable(getattr(tx, "init", None)) and callable(getattr(tx, "update", None))):
        raise TypeError(
            f"`{name}` must be a gradient transformation, such as `jaxfused.adamw(1e-3)`, "
            f"but is {tx!r}."
        )
    # Not `optax.with_extra_args_support`, which goes by the class and so starves `MultiSteps`.
    names = inspect.signature(tx.update).parameters
    takes_all = any(p.kind is p.VAR_KEYWORD for p in names.values())
    takes_all |= isinstance(tx, optax.GradientTransformationExtraArgs)

    def update(updates: Any, state: Any, params: Any = None, **extra_args: Any) -> tuple[Any, Any]:
        _trees.check_shapes(updates, params, "params", per_example=True)
        taken = {key: x for key, x in extra_args.items() if takes_all or key in names}
        return tx.update(updates, state, params, **taken)

    return optax.GradientTransformationExtraArgs(tx.init, update)


def _apply(params: Any, updates: Any) -> Any:
    """`optax.apply_updates`, for trees with None and static leaves, under strict promotion too."""
    _trees.check_paths(updates, params, "params")
    by_path = _trees.by_path(updates)

    def apply(path: KeyPath, param: Any) -> Any:
        update = by_path.get(path)
        if update is None or _trees.is_float0(update):
            return param
        if jnp.shape(update) != jnp.shape(param):
            raise ValueError(
                f"The update of `params{keystr(path)}` has shape {jnp.shape(update)}, "
                f"but the parameter has shape {jnp.shape(param)}."
            )
        with jax.numpy_dtype_promotion("standard"):
            param = jnp.asarray(param)
            return (param + update).astype(param.dtype)

    return jax.tree.map_with_path(apply, params)


def step(
    tx: optax.GradientTransformation,
    grads: Any,
    state: Any,
    params: Any,
    *,
    implementation: Implementation = None,
    **extra_args: Any,
) -> tuple[Any, Any]:
    """`tx.update` and `optax.apply_updates` as one fused function, for any transformation.

    Returns the new parameters and the new state. A leaf whose gradient is None stays as it is.
    `extra_args` go to `tx.update`; see `fuse_fn` for `implementation`.

    >>> tx, params = optax.sgd(0.5), jnp.ones(2)
    >>> params, state = jaxfused.step(tx, jnp.ones(2), tx.init(params), params)
    >>> print(params)
    [0.5 0.5]
    """
    inner = checked(tx)
    if params is None:
        raise ValueError("`params` is None, but `step` needs the parameters to update them.")

    def update_and_apply(params: Any, state: Any, grads: Any, extra_args: Any) -> tuple[Any, Any]:
        updates, state = inner.update(grads, state, params, **extra_args)
        return _apply(params, updates), state

    return fuse_fn(update_and_apply, implementation=implementation)(
        params, state, grads, extra_args
    )


def _sums(params: Any, updates: Any) -> list[tuple[Any, Any] | None]:
    """For each leaf of `updates`: exactly `param + update` and, if that is wider, its rounding."""
    by_path = _trees.by_path(params)

    def add(path: KeyPath, update: Any) -> tuple[Any, Any] | None:
        param: Any = by_path.get(path)
        if not (_trees.is_array(param) and _trees.is_array(update)) or param.shape != update.shape:
            return None
        try:
            total = param + update
        except (TypeError, ValueError):  # The user's own `+`, if there is one, will say why.
            return None
        narrows = total.dtype != param.dtype and jnp.iscomplexobj(total) == jnp.iscomplexobj(param)
        return total, total.astype(param.dtype) if narrows else None

    return [add(path, update) for path, update in jax.tree.leaves_with_path(updates)]


def fuse(
    tx: optax.GradientTransformation, *, implementation: Implementation = None
) -> optax.GradientTransformationExtraArgs:
    """Any gradient transformation, with the same state and numbers, fused as a whole.

    Under `jit`, `params + updates` gives parameters that a kernel wrote in place, and the updates
    never reach memory. Where they are used otherwise, the step runs on plain XLA, and on a GPU a
    `NotFusedWarning` says why. See `fuse_fn` for `implementation`.

    >>> tx, params = jaxfused.fuse(optax.sgd(0.5, momentum=0.9)), jnp.ones(2)
    >>> updates, state = tx.update(jnp.ones(2), tx.init(params), params)
    >>> print(optax.apply_updates(params, updates))
    [0.5 0.5]
    """
    return _fuse(tx, implementation, None)


def fuse_own(
    make: Callable[..., optax.GradientTransformation], *args: Any, implementation: Implementation
) -> optax.GradientTransformationExtraArgs:
    """`fuse(make(*args))` for jaxfused's own maths, which depend on nothing but `args`."""
    return _fuse(make(*args), implementation, Memo(*args))


def _fuse(
    tx: optax.GradientTransformation, implementation: Implementation, memo: Memo | None
) -> optax.GradientTransformationExtraArgs:
    routes.check_implementation(implementation)
    inner = checked(tx)

    def update(updates: Any, state: Any, params: Any = None, **extra_args: Any) -> tuple[Any, Any]:
        look_ahead = params is not None and jaxprs.is_staging() and tracers.work()

        def update_and_sum(params: Any, state: Any, grads: Any, extra_args: Any) -> tuple[Any, ...]:
            updates, state = inner.update(grads, state, params, **extra_args)
            return updates, _sums(params, updates) if look_ahead else None, state

        if look_ahead:
            route = Route(implementation)
        else:
            miss = routes.NO_PARAMS if params is None else routes.OUTSIDE_JIT
            route = Route(implementation, miss if tracers.work() else routes.UNKNOWN_JAX)
        args = params, state, updates, extra_args
        updates, sums, state = call(update_and_sum, args, {}, route, updates_first=True, memo=memo)
        if not look_ahead:
            return updates, state
        by_path, totals = _trees.by_path(params), iter(sums)

        def dress(path: KeyPath, update: Any) -> Any:
            total = next(totals)
            return update if total is None else tracers.knowing_sum(update, by_path[path], *total)

        return jax.tree.map_with_path(dress, updates), state

    def init(params: Any) -> Any:
        return initial_state.sharded_as(inner.init(params), params)

    return optax.GradientTransformationExtraArgs(init, update)
