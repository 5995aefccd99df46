"""Rewrites after which every broadcast is one node, from the fewest values to the full shape.

`x * s[:, None]` then has a node that spreads `s` over the shape of `x`, and a product of two arrays
of that shape. So only such a node has to say along which axes an operand varies.
"""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import lax
from jax.extend import core

from jaxfused._types import Aval, Equation
from jaxfused.fusion.planning.graph import Builder, Value
from jaxfused.internals import jaxprs
from jaxfused.pallas.multi_tensor import ops

_MAX_DEPTH = 8  # Of the work on constants that is looked through.


def _broadcast(like: Equation, operand: Value, axes: Sequence[int], result: Aval) -> Equation:
    sharding = result.sharding if any(result.sharding.spec) else None
    return like.replace(
        primitive=lax.broadcast_in_dim_p,
        invars=[core.Var(operand.aval)],
        outvars=[core.Var(result)],
        params={"shape": result.shape, "broadcast_dimensions": tuple(axes), "sharding": sharding},
    )


def make_explicit(builder: Builder, eqn: Equation, inputs: list[Value]) -> list[Value] | None:
    """The rewrite of an elementwise operation whose operands have axes of extent 1 to broadcast."""
    result = eqn.outvars[0].aval
    smaller = [i for i, v in enumerate(inputs) if v.is_array and v.aval.shape != result.shape]
    if not smaller or not isinstance(result.size, int):
        return None
    inputs, invars = list(inputs), list(eqn.invars)
    for i in smaller:
        full = invars[i].aval.update(shape=result.shape, sharding=result.sharding)
        (inputs[i],) = builder.add(_broadcast(eqn, inputs[i], range(full.ndim), full), [inputs[i]])
        invars[i] = core.Var(full)
    return builder.add(eqn.replace(invars=invars), inputs)


def filling(builder: Builder, value: Value, depth: int = _MAX_DEPTH) -> Value | None:
    """The scalar that each element of an array is, if that is known."""
    if value.size == 1:
        return builder.call(jnp.squeeze, value)
    node = value.node
    if not (depth and node and node.eqn.primitive in ops.OPERATIONS):
        return None
    scalars = []
    for operand in node.inputs:
        if (scalar := filling(builder, operand, depth - 1)) is None:
            return None
        scalars.append(scalar)
    if node.op is ops.BROADCAST:
        return scalars[0]
    if node.eqn.params.get("sharding") is not None:
        return None
    return builder.call(lambda *scalars: jaxprs.bind(node.eqn, scalars)[0], *scalars)


def shorten(builder: Builder, eqn: Equation, inputs: list[Value]) -> list[Value] | None:
    """The rewrite of a broadcast of a broadcast, or of an array that a scalar fills.

    Under `vmap`, `zeros_like(p) ** 2` is such an array, which all members share.
    """
    (operand,), result, axes = inputs, eqn.outvars[0].aval, eqn.params["broadcast_dimensions"]
    if not (operand.node and operand.is_array):
        return None
    if operand.node.op is ops.BROADCAST:
        axes = [axes[i] for i in operand.node.eqn.params["broadcast_dimensions"]]
        (operand,) = operand.node.inputs
    elif scalar := filling(builder, operand):
        operand, axes = scalar, []
    else:
        return None
    return builder.add(_broadcast(eqn, operand, axes, result), [operand])
