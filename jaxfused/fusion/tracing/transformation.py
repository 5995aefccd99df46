"""`step` and `fuse`: "update, then apply" as one fused function, also behind optax's interface."""

import contextlib
import contextvars
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import KeyPath, keystr

from jaxfused import _intrinsics, _trees
from jaxfused._types import Leaf, Params, State, Transformation, Updates
from jaxfused.fusion import report
from jaxfused.fusion.route import Implementation, Route, check_implementation
from jaxfused.fusion.tracing import initial_state
from jaxfused.fusion.tracing.function import call
from jaxfused.fusion.tracing.memo import Memo
from jaxfused.internals import jaxprs, tracers

P = ParamSpec("P")

_is_inner = contextvars.ContextVar("jaxfused_is_inner", default=False)


def checked(tx: Any, name: str = "tx") -> Transformation:
    """`tx`, with the shapes of its gradients checked, and given the extra arguments it takes."""
    if not (callable(getattr(tx, "init", None)) and callable(getattr(tx, "update", None))):
        raise TypeError(
            f"`{name}` must be a gradient transformation, such as `jaxfused.adamw(1e-3)`, "
            f"but is {tx!r}."
        )
    # Not `optax.with_extra_args_support`, which goes by the class and so starves `MultiSteps`.
    own, wrapped = (inspect.signature(tx.update, follow_wrapped=x) for x in (False, True))

    def taken(signature: inspect.Signature, extra_args: dict[str, Any]) -> dict[str, Any]:
        names = signature.parameters
        takes_all = any(p.kind is p.VAR_KEYWORD for p in names.values())
        takes_all |= isinstance(tx, optax.GradientTransformationExtraArgs)
        return {key: x for key, x in extra_args.items() if takes_all or key in names}

    def update(
        updates: Updates, state: State, params: Params = None, **extra_args: Any
    ) -> tuple[Updates, State]:
        _trees.check_shapes(updates, params, "params", per_example=True)
        most, fewest = taken(own, extra_args), taken(wrapped, extra_args)
        try:
            return tx.update(updates, state, params, **most)
        except TypeError as error:  # A decorator takes any, but may hand them on as they are.
            if most.keys() == fewest.keys() or "unexpected keyword argument" not in str(error):
                raise
        return tx.update(updates, state, params, **fewest)

    return Transformation(tx.init, update)


@contextlib.contextmanager
def _as_inner() -> Iterator[None]:
    token = _is_inner.set(True)
    try:
        yield
    finally:
        _is_inner.reset(token)


def _as_param(x: Leaf, param: Leaf) -> Leaf:
    """A state that is split more finely than its parameter must not change the parameter's type.

    Only the outermost transformation moves the result, so that the kernels work on fine shards.
    """
    fits = _trees.is_array(x) and _trees.is_array(param) and x.shape == param.shape
    return _intrinsics.sharded_like(x, param) if fits and not _is_inner.get() else x


def _apply(params: Params, updates: Updates) -> Params:
    """`optax.apply_updates`, for trees with None and static leaves, under strict promotion too."""
    _trees.check_paths(updates, params, "params")
    by_path = _trees.by_path(updates)

    def apply(path: KeyPath, param: Leaf) -> Leaf:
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
            return _as_param((param + update).astype(param.dtype), param)

    return jax.tree.map_with_path(apply, params)


def step(
    tx: optax.GradientTransformation,
    grads: Updates,
    state: State,
    params: Params,
    *,
    implementation: Implementation = None,
    **extra_args: Any,
) -> tuple[Params, State]:
    """`tx.update` and `optax.apply_updates` as one fused function, for any transformation.

    Returns the new parameters and the new state. A leaf whose gradient is None stays as it is.

    Args:
        tx: A gradient transformation, from jaxfused, from optax or of your own.
        grads: The gradients, as a tree like `params`.
        state: From `tx.init`, or from the last step.
        params: The parameters. Under a `jit` that donates them they are updated in place.
        implementation: None, "pallas" or "xla". See `fuse_fn`.
        **extra_args: These go to `tx.update`, if it takes them.

    Examples:
        >>> tx, params = optax.sgd(0.5), jnp.ones(2)
        >>> params, state = jaxfused.step(tx, jnp.ones(2), tx.init(params), params)
        >>> print(params)
        [0.5 0.5]
    """
    inner = checked(tx)
    if params is None:
        raise ValueError("`params` is None, but `step` needs the parameters to update them.")

    def update_and_apply(
        params: Params, state: State, grads: Updates, extra_args: Any
    ) -> tuple[Params, State]:
        updates, state = inner.update(grads, state, params, **extra_args)
        return _apply(params, updates), state

    check_implementation(implementation)
    return call(update_and_apply, (params, state, grads, extra_args), {}, Route(implementation))


def _sums(params: Params, updates: Updates) -> list[tuple[Any, Any] | None]:
    """For each leaf of `updates`: exactly `param + update` and, if that is wider, its rounding."""
    by_path = _trees.by_path(params)

    def add(path: KeyPath, update: Leaf) -> tuple[Any, Any] | None:
        param: Any = by_path.get(path)
        if not (_trees.is_array(param) and _trees.is_array(update)) or param.shape != update.shape:
            return None
        try:
            total = param + update
        except (TypeError, ValueError):  # The user's own `+`, if there is one, will say why.
            return None
        narrows = total.dtype != param.dtype and jnp.iscomplexobj(total) == jnp.iscomplexobj(param)
        rounded = _as_param(total.astype(param.dtype), param) if narrows else None
        return _as_param(total, param), rounded

    return [add(path, update) for path, update in jax.tree.leaves_with_path(updates)]


def fuse(
    tx: optax.GradientTransformation, *, implementation: Implementation = None
) -> Transformation:
    """Any gradient transformation, with the same state and numbers, fused as a whole.

    Under `jit`, `params + updates` gives parameters that a kernel wrote in place, and the updates
    never reach memory. Where they are used otherwise, the step runs on plain XLA, and on a GPU a
    `NotFusedWarning` says why.

    Args:
        tx: A gradient transformation, such as a whole chain or a wrapper around one.
        implementation: None, "pallas" or "xla". See `fuse_fn`.

    Examples:
        >>> tx, params = jaxfused.fuse(optax.sgd(0.5, momentum=0.9)), jnp.ones(2)
        >>> updates, state = tx.update(jnp.ones(2), tx.init(params), params)
        >>> print(optax.apply_updates(params, updates))
        [0.5 0.5]
    """
    return _fuse(tx, implementation, None)


def optimizer(make: Callable[P, Transformation]) -> Callable[P, Transformation]:
    """Decorates a built-in optimizer, so that its result is fused as `implementation=` says.

    Its maths must depend on nothing but its arguments, since traces are kept outside `jit`.
    """

    @functools.wraps(make)
    def fused(*args: P.args, **kwargs: P.kwargs) -> Transformation:
        implementation: Any = kwargs.get("implementation")
        return fit_for_cond(_fuse(make(*args, **kwargs), implementation, Memo(args, kwargs)))

    return fused


def fit_for_cond(tx: Transformation) -> Transformation:
    """`tx`, with updates in the gradients' dtypes inside `optax.apply_if_finite` and its kin."""

    def update(
        updates: Updates, state: State, params: Params = None, **extra_args: Any
    ) -> tuple[Updates, State]:
        if not tracers.is_in_optax_conditional():
            return tx.update(updates, state, params, **extra_args)
        grads = _trees.by_path(updates)
        updates, state = tx.update(updates, state, params, **extra_args)

        def like_gradient(path: KeyPath, update: Leaf) -> Leaf:
            grad = tracers.at_entry(grads[path])  # An earlier link may have widened it.
            if not _trees.is_array(grad) or grad.dtype == update.dtype:
                return update
            if grad.dtype == jnp.float16 and any(map(jnp.ndim, jax.tree.leaves(state))):
                raise TypeError(
                    f"`grads{keystr(path)}` is float16, and `optax.apply_if_finite` and its kin "
                    "need updates of that dtype, which underflow. Use `jaxfused.skip_nonfinite`."
                )
            return update.astype(grad.dtype) if jnp.issubdtype(grad.dtype, jnp.inexact) else update

        return jax.tree.map_with_path(like_gradient, updates), state

    return Transformation(tx.init, update)


def _fuse(
    tx: optax.GradientTransformation, implementation: Implementation, memo: Memo | None
) -> Transformation:
    check_implementation(implementation)
    inner = checked(tx)

    def update(
        updates: Updates, state: State, params: Params = None, **extra_args: Any
    ) -> tuple[Updates, State]:
        look_ahead = params is not None and jaxprs.is_staging() and tracers.can_be_followed()

        def update_and_sum(
            params: Params, state: State, grads: Updates, extra_args: Any
        ) -> tuple[Any, ...]:
            with _as_inner():
                updates, state = inner.update(grads, state, params, **extra_args)
            leaves, sums = _trees.by_path(params), _sums(params, updates) if look_ahead else None
            updates = jax.tree.map_with_path(lambda at, x: _as_param(x, leaves.get(at)), updates)
            return updates, sums, state

        if look_ahead:
            route = Route(implementation)
        else:
            miss = report.NO_PARAMS if params is None else report.OUTSIDE_JIT
            route = Route(
                implementation, miss if tracers.can_be_followed() else report.UNKNOWN_TRACERS
            )
        args = params, state, updates, extra_args
        updates, sums, state = call(update_and_sum, args, {}, route, updates_first=True, memo=memo)
        if not look_ahead:
            return updates, state
        by_path, totals = _trees.by_path(params), iter(sums)

        def dress(path: KeyPath, update: Leaf) -> Leaf:
            total = next(totals)
            return (
                update if total is None else tracers.with_known_sum(update, by_path[path], *total)
            )

        return jax.tree.map_with_path(dress, updates), state

    def init(params: Params) -> State:
        return initial_state.sharded_as(inner.init(params), params)

    return Transformation(init, update)
