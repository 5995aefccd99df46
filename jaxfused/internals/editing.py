"""Moves equations into and out of jaxprs. Nothing is traced, so each keeps its names and rules."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from jax._src.sharding_impls import UnspecifiedValue
from jax._src.source_info_util import Transform, current_name_stack, user_context
from jax._src.util import weakref_lru_cache
from jax.extend import core

from jaxfused._types import Atom, Equation, Jaxpr
from jaxfused.internals import jaxprs

# For a function of a jaxpr and of further arguments. An entry lasts as long as its jaxpr.
cache: Any = weakref_lru_cache


def is_variable(atom: Atom) -> bool:
    return not isinstance(atom, core.Literal)


def variables(atoms: Sequence[Atom]) -> list[Atom]:
    return list(filter(is_variable, atoms))


def transforms(eqn: Equation, *, in_context: bool = False) -> list[str]:
    """What made an equation: "jvp" for a forward pass, and "transpose" too for a backward pass.

    With `in_context`, what made the calls that `named_as` has entered counts too.
    """
    around = current_name_stack().stack if in_context else ()
    return [
        x.name for x in (*around, *eqn.source_info.name_stack.stack) if isinstance(x, Transform)
    ]


def named_as(eqn: Equation) -> AbstractContextManager[object]:
    """What is traced inside gets the equation's names and its place in the source."""
    names = current_name_stack() + eqn.source_info.name_stack
    return user_context(eqn.source_info.traceback, name_stack=names)


def is_offloaded(eqn: Equation) -> bool:
    return getattr(eqn.ctx, "compute_type", None) is not None


def replace(jaxpr: Jaxpr, **parts: Any) -> Jaxpr:
    """An open or closed jaxpr with other `invars`, `eqns` or `outvars`."""
    if isinstance(jaxpr, core.Jaxpr):
        return jaxpr.replace(**parts)
    return core.ClosedJaxpr(jaxpr.jaxpr.replace(**parts), jaxpr.consts)


def calling(eqn: Equation, bodies: Sequence[Jaxpr | None]) -> Equation:
    """The equation with other bodies, and its own in place of None."""
    name = jaxprs.BODIES[eqn.primitive.name]
    pairs = zip(jaxprs.called(eqn), bodies, strict=True)
    new = tuple(old if x is None else x for old, x in pairs)
    return eqn.replace(params=eqn.params | {name: new if eqn.primitive.name == "cond" else new[0]})


def live(eqns: Sequence[Equation], outputs: Sequence[Atom]) -> list[Equation]:
    """Those that have effects or that the outputs depend on."""
    needed, kept = set(variables(outputs)), []
    for eqn in reversed(eqns):
        if jaxprs.has_effects(eqn) or not needed.isdisjoint(eqn.outvars):
            needed.update(variables(eqn.invars))
            kept.append(eqn)
    return kept[::-1]


def outline(
    eqns: Sequence[Equation], operands: Sequence[Atom], results: Sequence[Atom], around: Jaxpr
) -> Jaxpr:
    """Some pure equations of a jaxpr, as a closed one."""
    effects = {effect for eqn in eqns for effect in eqn.effects}
    unnamed = around.debug_info.with_unknown_names()
    return core.ClosedJaxpr(core.Jaxpr([], operands, results, eqns, effects, unnamed), ())


def places_arrays(jit: Equation) -> bool:
    shardings = *jit.params["in_shardings"], *jit.params["out_shardings"]
    layouts = *jit.params["in_layouts"], *jit.params["out_layouts"]
    return any(layouts) or not all(isinstance(x, UnspecifiedValue) for x in shardings)


def is_plain_jit(eqn: Equation) -> bool:
    """Whether an equation is a `jit` that says nothing beside its equations."""
    if eqn.primitive.name != "jit" or jaxprs.has_effects(eqn) or jaxprs.called(eqn)[0].consts:
        return False
    return not places_arrays(eqn)


def fresh(atoms: Sequence[Atom]) -> list[Atom]:
    return [core.Var(x.aval) for x in atoms]


def _looked_up(atoms: Sequence[Atom], names: Mapping[Atom, Atom]) -> list[Atom]:
    return [names[x] if is_variable(x) else x for x in atoms]


def renamed(eqn: Equation, names: dict[Atom, Atom]) -> Equation:
    """A copy of an equation for another jaxpr. Its new results are added to the `names`."""
    names.update(zip(eqn.outvars, fresh(eqn.outvars), strict=True))
    return eqn.replace(_looked_up(eqn.invars, names), _looked_up(eqn.outvars, names))


def inline(call: Equation) -> tuple[list[Equation], list[Atom]]:
    """The equations of a plain `jit`, under its name, and what stands for each of its results."""
    (jaxpr,) = jaxprs.bodies(call)
    names = dict(zip(jaxpr.invars, call.invars, strict=True))
    stack = call.source_info.name_stack.extend(f"jit({call.params['name']})")
    eqns = []
    for eqn in jaxpr.eqns:
        source = eqn.source_info.replace(name_stack=stack + eqn.source_info.name_stack)
        eqns.append(renamed(eqn, names).replace(source_info=source))
    return eqns, _looked_up(jaxpr.outvars, names)


def resolve(atoms: Sequence[Atom], stand_ins: Mapping[Atom, Atom]) -> list[Atom]:
    """A stand-in may have one in turn."""

    def follow(atom: Atom) -> Atom:
        return follow(stand_ins[atom]) if is_variable(atom) and atom in stand_ins else atom

    return list(map(follow, atoms))
