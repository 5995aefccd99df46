"""What the program around a fused function does with its operands and results."""

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any

from jax.extend import core
from jax.interpreters import mlir

from jaxfused.fusion.lowering import arrivals
from jaxfused.fusion.planning.plan import Buffers
from jaxfused.internals import lowering

# These give a buffer a new name, if they keep its size. `pmap` drops and adds its axis with them.
_RENAMES = {
    "optimization_barrier",
    "pvary",
    "sharding_constraint",
    "reshard",
    "reshape",
    "squeeze",
    "broadcast_in_dim",
}


def innermost_branch() -> Any:
    """The jaxpr of the nearest branch of a `cond` around the equation, or None.

    A `cond` on a constant, as in `optax.MultiSteps`, does not count: XLA removes it at once.
    """
    with contextlib.suppress(*lowering.UNKNOWN_JAX):
        for (jaxpr, _), (_, caller) in itertools.pairwise(lowering.enclosing()):
            if caller.primitive.name == "cond" and not isinstance(caller.invars[0], core.Literal):
                return jaxpr
    return None


def _after(jaxpr: Any, eqn: Any) -> list[Any]:
    return jaxpr.eqns[next(i for i, e in enumerate(jaxpr.eqns) if e is eqn) + 1 :]


def selected_against_operands(ctx: mlir.LoweringRuleContext) -> list[Any]:
    """The types of the results that a later `where` sets against one of the operands."""
    try:
        jaxpr, eqn = next(lowering.enclosing())
        operands, results = set(map(id, eqn.invars)), set(map(id, eqn.outvars))
        return [
            later.outvars[0].aval
            for later in _after(jaxpr, eqn)
            if later.primitive.name == "select_n" or later.params.get("name") == "_where"
            if not operands.isdisjoint(map(id, later.invars[1:]))
            and not results.isdisjoint(map(id, later.invars[1:]))
        ]
    except lowering.UNKNOWN_JAX:
        return []


def _first_names(jaxpr: Any) -> dict[Any, Any]:
    """For each variable that is only a new name for a buffer, that buffer's first name."""
    first: dict[Any, Any] = {}
    for eqn in jaxpr.eqns:
        if eqn.primitive.name in _RENAMES:
            for old, new in zip(eqn.invars, eqn.outvars, strict=False):
                if not isinstance(old, core.Literal) and getattr(old.aval, "size", 0) == getattr(
                    new.aval, "size", 0
                ):
                    first[new] = first.get(old, old)
    return first


def _of_equation(jaxpr: Any, eqn: Any, outer: Buffers) -> Buffers:
    """From the buffers of a jaxpr to those of one of its equations."""
    first = _first_names(jaxpr)

    def buffers_of(atoms: Sequence[Any]) -> list[Any]:
        return [None if isinstance(v, core.Literal) else first.get(v, v) for v in atoms]

    outputs = buffers_of(jaxpr.outvars)
    kept = {None, *outputs, *buffers_of([v for e in _after(jaxpr, eqn) for v in e.invars])}
    kept.update(jaxpr.constvars, (v for i, v in enumerate(jaxpr.invars) if i not in outer.free))
    free = {v: i for i, v in enumerate(buffers_of(eqn.invars)) if v not in kept}
    results = {v: o for o, v in enumerate(eqn.outvars)}
    pairs = ((outputs[o], jaxpr.invars[i]) for o, i in outer.homes.items())
    homes = {results[v]: free[home] for v, home in pairs if v in results and home in free}
    return Buffers(frozenset(free.values()), homes)


def _of_callee(eqn: Any, jaxpr: Any, outer: Buffers) -> Buffers:
    """From the buffers of an equation to those of a jaxpr that it runs."""
    inputs, outputs = len(jaxpr.invars), len(jaxpr.outvars)
    if eqn.primitive.name == "while":  # The carry comes last, and always stays where it is.
        carry = range(inputs - outputs, inputs)
        return Buffers(frozenset(carry), dict(enumerate(carry)))
    skipped = len(eqn.invars) - inputs  # A conditional's index.
    if skipped < 0 or outputs != len(eqn.outvars):
        return Buffers(frozenset(range(inputs)), {})
    homes = {o: i - skipped for o, i in outer.homes.items() if i >= skipped}
    return Buffers(frozenset(i - skipped for i in outer.free), homes)


def buffers(ctx: mlir.LoweringRuleContext) -> Buffers:
    """Which operands of the equation are dead after it, and where its results must end up.

    Writing over an argument that was not donated makes XLA copy it first, and so does writing
    anywhere but in the donated buffer that JAX has paired with a result.
    """
    try:
        levels = list(lowering.enclosing())[::-1]
        found = Buffers(*lowering.donations(ctx, levels[0][0]))
        for depth, (jaxpr, eqn) in enumerate(levels):
            if depth:
                found = _of_callee(levels[depth - 1][1], jaxpr, found)
            found = _of_equation(jaxpr, eqn, found)
        if levels[-1][1].primitive is ctx.primitive:
            return Buffers(found.free, found.homes, arrivals.of_operands(ctx))
    except lowering.UNKNOWN_JAX:
        pass  # XLA keeps the guess below right, by copying.
    return Buffers(frozenset(range(len(ctx.avals_in))), {})
