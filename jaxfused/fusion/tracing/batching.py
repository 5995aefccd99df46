"""The rule for `vmap`: a fused function of many members is a fused function of larger arrays."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import batching

from jaxfused._types import Jaxpr, Operand
from jaxfused.fusion import primitive
from jaxfused.fusion.route import Route
from jaxfused.fusion.tracing.look_back import LookBack
from jaxfused.internals import jaxprs


def _batch(
    axis: Any,
    operands: Sequence[Operand],
    dims: Sequence[int | None],
    *,
    jaxpr: Jaxpr,
    route: Route,
) -> tuple[list[Any], Sequence[int | None]]:
    batched, out_dims = jaxprs.batch(jaxpr, axis, dims)
    if isinstance(axis.size, int) and any(dim is not None for dim in out_dims):
        members, elements = route.members * axis.size, route.elements * axis.size
        route = dataclasses.replace(route, members=members, elements=elements)
    # The tracers of `vmap` do not know what made them. These operands are what they held.
    look_back = LookBack(operands, route.members)
    run = core.jaxpr_as_fun(batched)
    if look_back.goes_back:
        operands = look_back.sources
        batched = jax.make_jaxpr(lambda *sources: run(*look_back.replay(sources)))(*operands)
    route = dataclasses.replace(
        route, hidden_cast=route.hidden_cast or look_back.stopped_before_a_cast()
    )
    return primitive.as_function(batched, route)(*operands), out_dims


batching.fancy_primitive_batchers[primitive.fused_p] = _batch
