"""Lets unchanged optax code reach the kernels, by looking ahead and back from `jit`'s tracers.

Looking ahead: Python tries `u.__radd__(p)` first when the type of `u` is a subclass of the type of
`p`. So `p + u` can hand back the parameter that a kernel wrote, while `u` stays an ordinary tracer
in every other use. That works with the tracers of a `vmap` under `jit` too.

Looking back: a tracer remembers the equation that made it, so the casts and scalings that led to
a gradient can be done again inside a kernel, and need never reach memory.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax._src.interpreters.batching import BatchTrace, BatchTracer
from jax.extend import core
from jax.interpreters import partial_eval as pe

from jaxfused._types import Leaf, Operand
from jaxfused.internals import self_check


@functools.cache
def _subclasses(base: Any) -> tuple[Any, Any]:
    class Update(base):
        __slots__ = ("_param", "_total")

        def __add__(self, other: Operand) -> Operand:
            return self._total if other is self._param else base.__add__(self, other)

        def __radd__(self, other: Operand) -> Operand:
            return self._total if other is self._param else base.__radd__(self, other)

    class Total(base):
        __slots__ = ("_rounded",)

        def astype(self, dtype: Any, *args: Any, **kwargs: Any) -> Any:
            if (
                not args
                and not kwargs
                and isinstance(dtype, np.dtype)
                and dtype == self._rounded.dtype
            ):
                return self._rounded
            return jnp.astype(self, dtype, *args, **kwargs)

    return Update, Total


def _is_jit_tracer(x: Operand) -> bool:
    return isinstance(x, pe.DynamicJaxprTracer)


def _copy_as(subclass: Any, x: Any, **slots: Any) -> Any:
    if not issubclass(subclass, BatchTracer):
        copy = subclass(x._trace, x.aval, x.val, x._line_info, x.parent)
    else:
        trace: Any = core.find_top_trace(())
        copy = subclass(trace, *trace.to_batch_info(x))
    for name, value in slots.items():
        setattr(copy, name, value)
    return copy


def with_known_sum(update: Leaf, param: Leaf, total: Operand, rounded: Operand) -> Leaf:
    """`update`, for which `param + update` is `total`, and that in `param`'s dtype `rounded`."""
    base: Any = BatchTracer
    if not (isinstance(core.find_top_trace(()), BatchTrace) and isinstance(total, BatchTracer)):
        base = pe.DynamicJaxprTracer
        if not (_is_jit_tracer(update) and _is_jit_tracer(total)):
            return update
    update_class, total_class = _subclasses(base)
    if rounded is not None:
        total = _copy_as(total_class, total, _rounded=rounded)
    return _copy_as(update_class, update, _param=param, _total=total)


def origin(x: Operand) -> tuple[Any, list[Any]] | None:
    """The equation that made a tracer of `jit`, and its operands, with literals as their values."""
    if not _is_jit_tracer(x) or x.parent is None:
        return None
    operands = x.parent.in_tracers
    return x.parent, [t.val.val if isinstance(t.val, core.Literal) else t for t in operands]


def result_index(x: Operand) -> int:
    """Which result of its `origin` a tracer is."""
    return x.parent.outvars.index(x.val)


def is_in_optax_conditional() -> bool:
    """Whether the jaxpr being traced is a branch of `optax.apply_if_finite` or one of its kin.

    Their other branch returns updates with the dtypes of the gradients, and the two must agree.
    """
    frame: Any = getattr(core.find_top_trace(()), "frame", None)
    source = frame and frame.debug_info.func_filename
    return source == optax.apply_if_finite.__code__.co_filename


def at_entry(x: Operand) -> Operand:
    """What an array was when it entered the jaxpr being traced, going back by first operands."""
    trace = core.find_top_trace(())
    while (made := origin(x)) and x._trace is trace and len(made[0].outvars) == 1:
        earlier = [
            y for y in made[1] if _is_jit_tracer(y) and y.shape == x.shape and y.dtype != bool
        ]
        if not earlier:
            break
        x = earlier[0]
    return x


def _trial() -> bool:
    results = []

    def ahead(param: jax.Array, wide: jax.Array, total: jax.Array, rounded: jax.Array) -> jax.Array:
        update = with_known_sum(wide, param, total, rounded)
        results.append(jnp.asarray(param + update).astype(param.dtype) is rounded)
        return update

    def trial(narrow: jax.Array, total: jax.Array, rounded: jax.Array) -> jax.Array:
        wide = narrow.astype(jnp.float32)
        jax.vmap(ahead)(narrow, wide, total, rounded)
        update = ahead(narrow, wide, total, rounded)
        made_by = origin(update)
        results.append(made_by is not None and made_by[1][0] is narrow and result_index(wide) == 0)
        return total + update

    narrow, wide = (jax.ShapeDtypeStruct((2,), dtype) for dtype in (jnp.bfloat16, jnp.float32))
    names = [eqn.primitive.name for eqn in jax.make_jaxpr(trial)(narrow, wide, narrow).eqns]
    return all(results) and names[-2:] == ["convert_element_type", "add"]


can_be_followed = self_check(
    _trial,
    "follow `optax.apply_updates`",
    "`update` runs on plain XLA. `jaxfused.step` and `jaxfused.fuse_fn` still use the kernels.",
)
