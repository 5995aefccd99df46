"""Finds the order in which a program makes a fused function's operands, such as its gradients.

A launch waits for all its leaves. Launches that follow this order let XLA update each layer, and
free its gradient, while the backward pass goes on.
"""

import itertools
from collections.abc import Mapping, Sequence

from jax.extend import core
from jax.interpreters import mlir

from jaxfused._types import Atom, Equation, Jaxpr
from jaxfused.fusion.planning.cuts import AT_THE_START, Arrival
from jaxfused.internals import jaxprs, lowering
from jaxfused.internals.surroundings import Surroundings


class _Walked(dict[Jaxpr, dict[Atom, Arrival]]):
    """The arrivals in each jaxpr of a module that holds a fused function."""

    def __init__(self) -> None:
        self._numbers = itertools.count(1)

    def walk(self, jaxpr: Jaxpr, inputs: Sequence[Arrival]) -> dict[Atom, Arrival]:
        found = dict(zip(reversed(jaxpr.invars), reversed(inputs), strict=False))
        for eqn in jaxpr.eqns:
            operands = _read(found, eqn.invars)
            if is_inlined_by_xla(eqn):
                (inner,) = jaxprs.bodies(eqn)
                results = _read(self.walk(inner, operands), inner.outvars)
            elif eqn.primitive.name == "pvary":  # Each use of a shared scalar has its own.
                results = operands
            else:
                depth = max(operands, default=AT_THE_START).depth + 1
                number = next(self._numbers)
                follows = len(operands) == 1 and operands[0].is_stack  # As a cast does.
                results = [Arrival(depth, number, follows or _stacks(eqn, v)) for v in eqn.outvars]
            found.update(zip(eqn.outvars, results, strict=True))
        return found


def _read(found: Mapping[Atom, Arrival], atoms: Sequence[Atom]) -> list[Arrival]:
    return [
        AT_THE_START if isinstance(x, core.Literal) else found.get(x, AT_THE_START) for x in atoms
    ]


def _stacks(eqn: Equation, result: Atom) -> bool:
    is_scan = eqn.primitive.name == "scan"
    return is_scan and getattr(result.aval, "shape", ())[:1] == (eqn.params["length"],)


def is_inlined_by_xla(eqn: Equation) -> bool:
    return eqn.primitive.name in (*jaxprs.CALLS, "shard_map")


def find(ctx: mlir.LoweringRuleContext, around: Surroundings) -> list[Arrival]:
    """For each operand of the equation."""
    walked, arrivals = lowering.per_module(ctx, _Walked), list[Arrival]()
    for jaxpr, eqn in around.levels:
        if jaxpr not in walked:
            walked[jaxpr] = walked.walk(jaxpr, arrivals)
        # A loop or a branch starts only when all its operands are there.
        arrivals = _read(walked[jaxpr], eqn.invars) if is_inlined_by_xla(eqn) else []
    return arrivals
