"""Turns a `cond` into selects between the results of all its branches, where that pays.

Its work then shares passes with the work around it, and the state is never copied into a branch.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxfused._types import Equation
from jaxfused.fusion.planning import classify
from jaxfused.fusion.planning.graph import Builder, Graph, Value, build
from jaxfused.internals import jaxprs
from jaxfused.pallas.multi_tensor import ops

TABLE_SIZE = 1024  # Any work on arrays up to this size, as in a schedule, costs next to nothing.
# `lax` does not export these everywhere.
_ALSO_HARMLESS = {"stack", "unstack", "le_to", "lt_to", "reshard", "pvary", "psum_invariant"}


def _is_scheduled(index: Value) -> bool:
    """Whether a branch is chosen by counts and flags alone, as in "every tenth step"."""
    todo, seen = [index], {index}
    while todo:
        value = todo.pop()
        if value.node is not None:
            fresh = set(value.node.inputs) - seen
            seen |= fresh
            todo += fresh
        elif value.constant is None and jnp.issubdtype(value.dtype, jnp.inexact):
            return False
    return True


def _spares_work(branches: Sequence[Graph]) -> bool:
    """Whether one branch leaves an array alone that another computes."""
    return any(
        results[0].is_array and len({v.node is None for v in results}) > 1
        for results in zip(*(branch.outputs for branch in branches), strict=True)
    )


def _is_harmless(eqn: Equation) -> bool:
    """Whether an equation may run in a branch that was not taken.

    A callback may not, nor a foreign primitive, nor a loop that might never end.
    """
    name = eqn.primitive.name
    if name in ("while", "random_gamma"):
        return False
    known = (
        name in jaxprs.CALLS or ops.of(eqn) is not None or name.startswith(("random_", "jaxfused"))
    )
    return known or getattr(lax, f"{name}_p", None) is eqn.primitive or name in _ALSO_HARMLESS


def may_run_all_branches(cond: Equation) -> bool:
    inside = (eqn for branch in cond.params["branches"] for eqn in jaxprs.equations(branch))
    return cond.params.get("branches_platforms") is None and all(map(_is_harmless, inside))


def _is_cheap(branch: Graph) -> bool:
    """Whether all work on large arrays is of a kind that kernels take."""
    return all(
        all(v.size <= TABLE_SIZE for v in node.arrays) or classify.is_one_pass(node)
        for node in branch.nodes
    )


@functools.cache
def _select(number: int) -> Callable[..., jax.Array]:
    return lambda index, chosen, other: lax.select(index == number, chosen, other)


def _mark_in_cond(eqn: Equation) -> dict[str, Any]:
    if eqn.primitive.name != "jaxfused":
        return {}
    return {"route": dataclasses.replace(eqn.params["route"], in_cond=True)}


def flatten(builder: Builder, eqn: Equation, inputs: list[Value]) -> list[Value] | None:
    """The rewrite of a `cond`.

    A guard's becomes selects, since it nearly always does its work. One that skips work on a
    schedule, such as "every tenth step", stays a `cond`.
    """
    if eqn.params.get("branches_platforms") is not None:
        return None
    (index, *operands), branches = inputs, eqn.params["branches"]
    known = index
    if index.node and index.node.name == "convert_element_type":
        (known,) = index.node.inputs
    if known.constant is not None:
        return builder.inline(branches[int(np.asarray(known.constant))], operands)
    graphs = [build(branch, builder.rewrites) for branch in branches]
    pays = all(map(_is_cheap, graphs)) and not (_spares_work(graphs) and _is_scheduled(index))
    if not (may_run_all_branches(eqn) and pays):
        marked = tuple(jaxprs.map_params(branch, _mark_in_cond) for branch in branches)
        return builder.keep(eqn.replace(params=eqn.params | {"branches": marked}), inputs)
    results = builder.inline(branches[0], operands)
    for number, branch in enumerate(branches[1:], 1):
        results = [
            chosen if chosen is other else builder.call(_select(number), index, chosen, other)
            for chosen, other in zip(builder.inline(branch, operands), results, strict=True)
        ]
    return results
