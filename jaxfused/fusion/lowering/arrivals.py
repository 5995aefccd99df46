"""Finds the order in which a program makes a fused function's operands, such as its gradients.

A launch waits for all its leaves. Launches that follow this order let XLA update each layer, and
free its gradient, while the backward pass goes on.
"""

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.extend import core
from jax.interpreters import mlir

from jaxfused.fusion import watch
from jaxfused.fusion.planning import graph
from jaxfused.internals import lowering


class Arrival(NamedTuple):
    """Later ones compare greater. Two are equal only for the results of one operation."""

    depth: int  # The longest chain of operations that leads to it.
    number: int


AT_THE_START = Arrival(0, 0)


class _Program:
    def __init__(self) -> None:
        self._numbers = itertools.count(1)
        self._lowered: dict[Any, dict[Any, Arrival]] = {}

    def operands(self, jaxpr: Any, eqn: Any, inputs: Sequence[Arrival]) -> list[Arrival]:
        if jaxpr not in self._lowered:
            self._lowered[jaxpr] = self._walk(jaxpr, inputs)
        return _read(self._lowered[jaxpr], eqn.invars)

    def _walk(self, jaxpr: Any, inputs: Sequence[Arrival]) -> dict[Any, Arrival]:
        found = dict(zip(reversed(jaxpr.invars), reversed(inputs), strict=False))
        for eqn in jaxpr.eqns:
            operands = _read(found, eqn.invars)
            if _is_inlined_by_xla(eqn):
                (inner,) = watch.bodies(eqn)
                results = _read(self._walk(inner, operands), inner.outvars)
            else:
                depth = max(operands, default=AT_THE_START).depth + 1
                results = [Arrival(depth, next(self._numbers))] * len(eqn.outvars)
            found.update(zip(eqn.outvars, results, strict=True))
        return found


def _read(found: dict[Any, Arrival], atoms: Sequence[Any]) -> list[Arrival]:
    return [
        AT_THE_START if isinstance(x, core.Literal) else found.get(x, AT_THE_START) for x in atoms
    ]


def _is_inlined_by_xla(eqn: Any) -> bool:
    return eqn.primitive.name in (*graph.CALLS, "shard_map")


def of_operands(ctx: mlir.LoweringRuleContext) -> Sequence[Arrival]:
    """For each operand of the equation, or for none if that is unknown."""
    with contextlib.suppress(*lowering.UNKNOWN_JAX):
        program, levels = lowering.per_module(ctx, _Program), list(lowering.enclosing())[::-1]
        arrivals: list[Arrival] = []
        for jaxpr, eqn in levels:
            arrivals = program.operands(jaxpr, eqn, arrivals)
            if not _is_inlined_by_xla(eqn):  # A loop or a branch starts with all its operands.
                arrivals = []
        if levels[-1][1].primitive is ctx.primitive:
            return arrivals
    return ()
