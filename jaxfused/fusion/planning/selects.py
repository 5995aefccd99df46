"""Moves a choice between a leaf and a constant out of a sum, which saves a pass over the leaf.

optax's safe norms take `norm(where(norm(x) <= floor, 1, x))`, for a finite derivative at zero. As
`where(norm(x) <= floor, norm(1), norm(x))` the second sum is the first, and need not wait for it.
"""

import functools
import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxfused._types import Equation
from jaxfused.fusion.planning import broadcasts
from jaxfused.fusion.planning.graph import Builder, Node, Value
from jaxfused.pallas.multi_tensor import ops

_MAX_DEPTH = 6  # Room for a square, an absolute value and casts.


def _work_on_a_choice(builder: Builder, value: Value) -> list[Node] | None:
    """A select, and then the nodes that make `value` from it and from constants alone."""
    nodes: list[Node] = []
    while (node := value.node) and node.op and len(nodes) <= _MAX_DEPTH:
        nodes.insert(0, node)
        if node.name == "select_n":
            return nodes if len(node.inputs) == 3 and node.inputs[0].dtype in ops.BOOLS else None
        arrays = {v for v in node.inputs if v.is_array}
        if len(arrays) > 1:
            arrays = {v for v in arrays if broadcasts.filling(builder, v) is None}
        if len(arrays) != 1 or next(iter(arrays)).aval.shape != value.aval.shape:
            return None
        (value,) = arrays
    return None


def _after(builder: Builder, nodes: list[Node], case: Value) -> Value:
    """The last node's result, if the select chooses this case."""
    for earlier, node in itertools.pairwise(nodes):
        (case,) = builder.add(node.eqn, [case if v.node is earlier else v for v in node.inputs])
    return case


@functools.cache
def _chosen(count: int, is_total_if: bool) -> Callable[..., jax.Array]:
    def choose(flag: jax.Array, term: jax.Array, total: jax.Array) -> jax.Array:
        flag = flag.squeeze()
        if flag.ndim:
            flag = lax.expand_dims(flag, [axis for axis, n in enumerate(total.shape) if n == 1])
        cases = total, term * float(count)
        return jnp.where(flag, *(cases if is_total_if else cases[::-1]))

    return choose


def hoist(builder: Builder, eqn: Equation, inputs: list[Value]) -> list[Value] | None:
    """The rewrite of a sum. Under `vmap` it has a flag for each of its results."""
    (terms,), result = inputs, eqn.outvars[0].aval
    is_wide = terms.dtype in ops.FLOATS and terms.dtype.itemsize >= 4
    if not (is_wide and terms.is_array and (nodes := _work_on_a_choice(builder, terms))):
        return None
    flag, *cases = nodes[0].inputs
    if flag.node and flag.node.op is ops.BROADCAST:
        axes, (flag,) = flag.node.eqn.params["broadcast_dimensions"], flag.node.inputs
        varying = [axis for axis, n in zip(axes, flag.aval.shape, strict=True) if n > 1]
        kept = [i for i, n in enumerate(terms.aval.shape) if n > 1 and i not in eqn.params["axes"]]
        if varying and varying != kept:
            return None
    elif flag.size > 1:
        return None
    for constant, leaf in (0, 1), (1, 0):
        if broadcasts.filling(builder, cases[constant]) and (
            term := broadcasts.filling(builder, _after(builder, nodes, cases[constant]))
        ):
            (total,) = builder.add(eqn, [_after(builder, nodes, cases[leaf])])
            return [builder.call(_chosen(terms.size // result.size, leaf == 1), flag, term, total)]
    return None
