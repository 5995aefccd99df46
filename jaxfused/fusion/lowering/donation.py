"""Follows the program's donated buffers inwards, through calls and loops, to a fused function.

XLA copies an argument that is overwritten but was not donated. It also copies a result that is
written anywhere but in the donated buffer that JAX has aliased it to.
"""

import itertools
from collections.abc import Iterable

from jax.extend import core

from jaxfused._types import Atom, Equation, Jaxpr
from jaxfused.fusion.planning.plan import Donation
from jaxfused.internals.surroundings import Level, Surroundings

# These return the buffer that they get, if its size stays. `pmap` drops and adds its axis so.
_VIEWS = {
    *("optimization_barrier", "pvary", "sharding_constraint", "reshard"),
    *("reshape", "squeeze", "broadcast_in_dim"),
}


def _bases(jaxpr: Jaxpr) -> dict[Atom, Atom]:
    """For each variable that is a view of a buffer, the first variable that held it."""
    bases: dict[Atom, Atom] = {}
    for eqn in jaxpr.eqns:
        if eqn.primitive.name in _VIEWS:
            for old, new in zip(eqn.invars, eqn.outvars, strict=False):
                sizes = {getattr(x.aval, "size", 0) for x in (old, new)}
                if len(sizes) == 1 and not isinstance(old, core.Literal):
                    bases[new] = bases.get(old, old)
    return bases


def _to_equation(level: Level, outer: Donation) -> Donation:
    """From what is donated to a jaxpr to what it can donate to its equation."""
    (jaxpr, eqn), bases = level, _bases(level.jaxpr)

    def buffers(atoms: Iterable[Atom]) -> list[Atom]:
        return [None if isinstance(v, core.Literal) else bases.get(v, v) for v in atoms]

    outputs = buffers(jaxpr.outvars)
    live = {None, *outputs, *buffers(v for later in level.later for v in later.invars)}
    live.update(jaxpr.constvars, (v for i, v in enumerate(jaxpr.invars) if i not in outer.donated))
    dead = {v: i for i, v in enumerate(buffers(eqn.invars)) if v not in live}
    results = {v: o for o, v in enumerate(eqn.outvars)}
    pairs = ((outputs[o], jaxpr.invars[i]) for o, i in outer.aliases.items())
    aliases = {results[v]: dead[buffer] for v, buffer in pairs if v in results and buffer in dead}
    return Donation(frozenset(dead.values()), aliases)


def _to_body(eqn: Equation, jaxpr: Jaxpr, outer: Donation) -> Donation:
    """From what is donated to an equation to what is donated to a jaxpr that it runs."""
    inputs, outputs = len(jaxpr.invars), len(jaxpr.outvars)
    if eqn.primitive.name == "while" and inputs >= outputs:
        carry = range(inputs - outputs, inputs)  # It comes last, and always stays where it is.
        return Donation(frozenset(carry), dict(enumerate(carry)))
    skipped = len(eqn.invars) - inputs  # The index of a `cond`.
    if skipped < 0 or outputs != len(eqn.outvars):
        return Donation(frozenset(range(inputs)), {})
    aliases = {o: i - skipped for o, i in outer.aliases.items() if i >= skipped}
    return Donation(frozenset(i - skipped for i in outer.donated), aliases)


def find(around: Surroundings) -> Donation:
    """For the equation that is being lowered."""
    found = _to_equation(around.levels[0], Donation(around.donated, around.aliases))
    for caller, level in itertools.pairwise(around.levels):
        found = _to_equation(level, _to_body(caller.eqn, level.jaxpr, found))
    return found
