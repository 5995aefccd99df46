"""Equations that are put in other terms while a graph is built, so that kernels can take them."""

import functools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxfused._types import Equation
from jaxfused.fusion.planning import broadcasts, conditionals, grouping, matrices, selects
from jaxfused.fusion.planning.graph import MATRICES, REDUCTIONS, Builder, Rewrite, Value, before
from jaxfused.internals import types
from jaxfused.pallas.multi_tensor import ops
from jaxfused.pallas.multi_tensor.program import carrier

_PAIRS = {name: fold.pair for name, fold in ops.FOLDS.items()}
_PAIRS |= {"and": lax.bitwise_and, "or": lax.bitwise_or}


def _is_zero(value: Value) -> bool:
    value = before(value, "broadcast_in_dim", "convert_element_type")
    if value.node and value.node.name == "select_n":  # As under a guard.
        return all(map(_is_zero, value.node.inputs[1:]))
    return value.constant is not None and value.size == 1 and not np.any(value.constant)


def _drop_zero(builder: Builder, eqn: Equation, inputs: list[Value]) -> list[Value] | None:
    """A frozen leaf gets an update of zeros, and should cost no pass over its memory."""
    result = types.bare(eqn.outvars[0].aval)
    for value, other in inputs, inputs[::-1]:
        if value.is_array and types.bare(value.aval) == result and _is_zero(other):
            return [value]
    return broadcasts.make_explicit(builder, eqn, inputs)


def _drop_select(builder: Builder, eqn: Equation, inputs: list[Value]) -> list[Value] | None:
    """Under `vmap`, a branch of a `cond` takes each operand or else its `stop_gradient`."""
    return inputs[1:2] if len({before(v, "stop_gradient") for v in inputs[1:]}) == 1 else None


def _drop_barrier(builder: Builder, eqn: Equation, inputs: list[Value]) -> list[Value] | None:
    """On scalars and on sums it is a hint about XLA's fusion, which would hide sums of sums."""
    is_sum = (not v.is_array or (v.node and v.node.name in REDUCTIONS) for v in inputs)
    return inputs if all(is_sum) else None


def _drop_reshard(builder: Builder, eqn: Equation, inputs: list[Value]) -> list[Value] | None:
    """JAX adds some that move nothing, to give a constant a mesh."""
    return inputs if inputs[0].aval.sharding.spec == eqn.outvars[0].aval.sharding.spec else None


def _pieces(value: Value) -> Iterator[Value]:
    """What an array was stacked from."""
    value = before(value, "reshape")
    if value.node and value.node.name in ("concatenate", "stack"):
        for piece in value.node.inputs:
            yield from _pieces(piece)
    else:
        yield before(value, "broadcast_in_dim", "reshape") if value.size == 1 else value


@functools.cache
def _over_all_axes(name: str) -> Callable[[jax.Array], jax.Array]:
    return lambda x: getattr(lax, name)(x, tuple(range(x.ndim)))


def _reduce(builder: Builder, eqn: Equation, inputs: list[Value]) -> list[Value] | None:
    """Sees through a reshape, and through a stack of scalars such as each leaf's verdict."""
    if eqn.primitive.name == "reduce_sum" and (hoisted := selects.hoist(builder, eqn, inputs)):
        return hoisted
    if eqn.outvars[0].aval.shape != ():
        is_max = eqn.primitive.name == "reduce_max"
        return grouping.find_max(builder, eqn, inputs) if is_max else None
    name, pieces = eqn.primitive.name, list(_pieces(inputs[0]))
    rounds_coarsely = name == "reduce_sum" and inputs[0].dtype.itemsize < 4
    if all(piece.aval.shape == () for piece in pieces) and not rounds_coarsely:
        pair = _PAIRS[REDUCTIONS[name]]
        return [functools.reduce(functools.partial(builder.call, pair), pieces)]
    array = before(inputs[0], "reshape")
    return None if array is inputs[0] else [builder.call(_over_all_axes(name), array)]


@functools.cache
def _sum_of_products(dtype: np.dtype, axes: tuple[int, ...] | None) -> Callable[..., jax.Array]:
    wide = carrier(dtype)
    return lambda x, y: jnp.sum(x.astype(wide) * y.astype(wide), axes).astype(dtype)


def _unflattened(value: Value) -> Value:
    node = value.node
    keeps_order = node and node.name == "reshape" and node.eqn.params["dimensions"] is None
    return node.inputs[0] if node and keeps_order else value


def _inner_product(builder: Builder, eqn: Equation, inputs: list[Value]) -> list[Value] | None:
    """`jnp.vdot` of two leaves is a sum over a whole leaf or, under `vmap`, over each member."""
    result, (x, y) = eqn.outvars[0].aval, inputs
    (x_axes, y_axes), (x_batch, y_batch) = eqn.params["dimension_numbers"]
    if result.ndim != len(x_batch) or x_axes != y_axes or not x.is_array:
        return None
    if result.dtype not in ops.FLOATS or any(v.dtype != result.dtype for v in inputs):
        return None
    if x_batch:
        if x_batch != y_batch or sorted(x_batch) != list(x_batch):
            return None
        return [builder.call(_sum_of_products(result.dtype, tuple(x_axes)), x, y)]
    if _unflattened(x).aval.shape == _unflattened(y).aval.shape:
        x, y = map(_unflattened, inputs)
    return [builder.call(_sum_of_products(result.dtype, None), x, y)]


REWRITES: dict[str, Rewrite] = {
    **dict.fromkeys((op.name for op in ops.OPERATIONS.values()), broadcasts.make_explicit),
    "broadcast_in_dim": broadcasts.shorten,
    **dict.fromkeys(["jaxfused_missed", "pvary"], lambda builder, eqn, inputs: inputs),
    "jaxfused_watched": lambda builder, eqn, inputs: inputs[:1],
    "optimization_barrier": _drop_barrier,
    "reshard": _drop_reshard,
    "select_n": _drop_select,
    "add": _drop_zero,
    "or": _drop_zero,
    "dot_general": _inner_product,
    "reshape": grouping.find_repeat,
    "cond": conditionals.flatten,
    MATRICES: matrices.uncast,
    **dict.fromkeys(REDUCTIONS, _reduce),
}
