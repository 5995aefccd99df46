"""`fuse_fn`: traces a function of pytrees once, and hands its jaxpr to the primitive."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar, overload

import jax
import numpy as np
from jax.tree_util import GetAttrKey, KeyPath, keystr

from jaxfused import _trees
from jaxfused._types import Leaf, Operand
from jaxfused.fusion import primitive, report
from jaxfused.fusion.backward.move import into_backward_pass
from jaxfused.fusion.finding import search
from jaxfused.fusion.route import Implementation, Route, check_implementation
from jaxfused.fusion.tracing import objects
from jaxfused.fusion.tracing.look_back import LookBack
from jaxfused.fusion.tracing.memo import Memo
from jaxfused.internals import jaxprs

P = ParamSpec("P")
R = TypeVar("R")

_NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


def _is_traced(leaf: Leaf) -> bool:
    """Under `jit`, a NumPy scalar is a static argument, which may be a shape or choose a branch."""
    return _trees.is_array(leaf) and not isinstance(leaf, np.generic)


def _refuse_lost_changes(args: Any, before: Mapping[KeyPath, Any], results: Sequence[Any]) -> None:
    """As under `jit`, the function works on a copy of its arguments.

    That surprises nobody for a dict or a list, but an object may be meant to be changed.
    """
    returned = set(map(id, results))
    for path, leaf in jax.tree.leaves_with_path(args):
        changed = leaf is not before.get(path) and id(leaf) not in returned
        if changed and _trees.is_array(leaf) and isinstance(path[-1], GetAttrKey):
            raise ValueError(
                f"The fused function changed `{('args', 'kwargs')[path[0].idx]}{keystr(path[1:])}` "
                "in its own copy of the argument, so the change would be lost. Return the new "
                "values and use them, or make the change outside the fused function."
            )


def _trace(
    fn: Callable[..., Any],
    look_back: LookBack,
    skeleton: _trees.Skeleton,
    route: Route,
    updates_first: bool,
    has_model: bool,
    in_backward: bool,
) -> Callable[..., Any]:
    """`fn` as a fused function of the sources of its arrays."""
    traced = []

    def fused(*sources: Operand) -> list[Any]:
        args, kwargs = copies = skeleton.fill(look_back.replay(sources))
        before = _trees.by_path(copies)
        result = fn(*args, **kwargs)
        results, result_skeleton = _trees.split(result)
        _refuse_lost_changes(copies, before, results)
        updates = _trees.split(result[0])[0] if updates_first else []
        traced.append((result_skeleton, [x.size for x in updates]))
        return results

    jaxpr = jax.make_jaxpr(fused)(*look_back.sources)
    ((result_skeleton, update_sizes),) = traced
    route = dataclasses.replace(
        route,
        updates=len(update_sizes),
        elements=sum(size for size in update_sizes if isinstance(size, int)),
        hidden_cast=look_back.stopped_before_a_cast(),
    )
    if in_backward:
        jaxpr, route = into_backward_pass(jaxpr, route)
    run = (search if has_model else primitive).as_function(jaxpr, route)
    return lambda *sources: result_skeleton.fill(run(*sources))


def call(
    fn: Callable[..., Any],
    args: Any,
    kwargs: Any,
    route: Route,
    *,
    updates_first: bool = False,
    has_model: bool = False,
    in_backward: bool = False,
    memo: Memo | None = None,
) -> Any:
    """`fn(*args, **kwargs)`, traced now unless `memo` has it. What is not an array is static.

    With `updates_first`, the first item of the result is a tree of updates. With `has_model`, it
    may be a whole train step, of which only the optimizer is fused.
    """
    if jax.config.values["jax_disable_jit"] and not route.is_forced:
        return fn(*args, **kwargs)
    arrays, skeleton = _trees.split((args, kwargs), _is_traced if has_model else _trees.is_array)
    look_back = LookBack(arrays)
    how = route, updates_first, has_model, in_backward
    trace = functools.partial(_trace, fn, look_back, skeleton, *how)
    try:
        return (memo.get(arrays, skeleton, route, trace) if memo else trace())(*look_back.sources)
    except _NEEDS_VALUES:
        if route.is_forced or in_backward:
            raise
    # Outside `jit`, optax lets a schedule branch on its count. Inside, NumPy arguments have values.
    with contextlib.nullcontext() if jaxprs.is_staging() else jax.disable_jit():
        arrays, skeleton = _trees.split(fn(*args, **kwargs))
    return skeleton.fill(report.mark_missed(arrays, route, report.NEEDS_VALUES))


def memoized(fn: Callable[..., R]) -> Callable[..., R]:
    """`fuse_fn` for a function of its arguments alone, whose traces may therefore be kept."""
    memo = Memo()
    return lambda *args, implementation: call(fn, args, {}, Route(implementation), memo=memo)


@overload
def fuse_fn(
    fn: Callable[P, R], *, implementation: Implementation = None, in_backward: bool = False
) -> Callable[P, R]: ...
@overload
def fuse_fn(
    *, implementation: Implementation = None, in_backward: bool = False
) -> Callable[[Callable[P, R]], Callable[P, R]]: ...
def fuse_fn(
    fn: Callable[..., Any] | None = None,
    *,
    implementation: Implementation = None,
    in_backward: bool = False,
) -> Any:
    """Runs the optimizer of a train step on the kernels, and leaves its model as it is.

    Put it under the step's `jit`, as `@fuse_fn` or `@fuse_fn(implementation=...)`. It finds any
    optimizer, also in nested calls, loops and branches, with the norms and averages that are taken
    of its arrays. A function with no derivative, matrix product, loop or effect is fused whole.

    The function takes and returns pytrees, whose leaves are static unless they are arrays. As under
    `jit`, it works on a copy of its arguments, so only what it returns counts. As under `nnx.jit`,
    it may change NNX objects.

    Args:
        fn: A train step, or any function of elementwise work, broadcasts and reductions.
        implementation: None takes the kernels where they can run and pay, and plain XLA elsewhere.
            "xla" never takes them. "pallas" always does, and raises at lowering where it cannot.
        in_backward: Updates each layer as the backward pass leaves it, so that the gradients never
            exist all at once. A global clip or a guard then takes a second backward pass. A step
            that cannot run so raises `ValueError`.

    Examples:
        >>> tx, params = optax.sgd(0.25), jnp.ones(2)
        >>> @jax.jit
        ... @jaxfused.fuse_fn
        ... def train_step(params, state, x):
        ...     grads = jax.grad(lambda params: params @ x)(params)
        ...     updates, state = tx.update(grads, state)
        ...     return optax.apply_updates(params, updates), state
        >>> print(train_step(params, tx.init(params), jnp.array([1.0, 2.0]))[0])
        [0.75 0.5 ]
    """
    check_implementation(implementation)
    if not isinstance(in_backward, bool):
        raise TypeError(f"`in_backward` must be True or False, but is {in_backward!r}.")
    if fn is None:
        return functools.partial(fuse_fn, implementation=implementation, in_backward=in_backward)
    if not callable(fn):
        raise TypeError(f"`fn` must be a function, but is {fn!r}. For an optimizer, use `fuse`.")

    @functools.wraps(fn, updated=())
    def fused(*args: Any, **kwargs: Any) -> Any:
        traced = functools.partial(
            call, route=Route(implementation), has_model=True, in_backward=in_backward
        )
        return objects.call_with_changes(traced, fn, args, kwargs)

    return fused
