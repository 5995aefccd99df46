"""The primitive that holds a fused function as a jaxpr, with its rules but lowering and `vmap`."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import ad

from jaxfused._types import Equation, Jaxpr, Operand
from jaxfused._warnings import warn
from jaxfused.fusion import report
from jaxfused.fusion.route import Implementation, Route
from jaxfused.internals import jaxprs

fused_p = core.Primitive("jaxfused")
fused_p.multiple_results = True
fused_p.def_effectful_abstract_eval(lambda *_, jaxpr, route: (list(jaxpr.out_avals), jaxpr.effects))


def impose(
    jaxpr: Jaxpr, implementation: Implementation, *, spared: core.Primitive | None = None
) -> Jaxpr:
    """The jaxpr with everything inside it that has a route set to this implementation."""

    def change(eqn: Equation) -> dict[str, Any]:
        route = None if eqn.primitive is spared else eqn.params.get("route")
        if not isinstance(route, Route) or route.implementation == implementation:
            return {}
        return {"route": dataclasses.replace(route, implementation=implementation, imposed=True)}

    return jaxprs.map_params(jaxpr, change)


def agree(closed: Jaxpr, route: Route) -> tuple[Jaxpr, Route]:
    """Gives a function and those inside it one implementation. The outermost explicit one wins."""
    if route.implementation is not None:
        return impose(closed, route.implementation), route
    inner = (eqn for eqn in jaxprs.equations(closed) if eqn.primitive is fused_p)
    if any(eqn.params["route"].is_forced for eqn in inner):
        route = dataclasses.replace(route, implementation="pallas")
    return closed, route


def updates_layers(jaxpr: Jaxpr) -> bool:
    """Whether a fused function, at any depth, works on one layer in a backward `scan`."""
    routes = (eqn.params["route"] for eqn in jaxprs.equations(jaxpr) if eqn.primitive is fused_p)
    return any(route.layers > 1 for route in routes)


def as_function(closed: Jaxpr, route: Route) -> Callable[..., list[Any]]:
    """A traced function, fused where it can be."""
    closed, route = agree(closed, route)
    if not jaxprs.is_pure(closed):
        return lambda *args: report.mark_missed(
            core.jaxpr_as_fun(closed)(*args), route, report.EFFECTS
        )
    jaxpr = jaxprs.lift_consts(closed)
    return lambda *args: fused_p.bind(*args, *closed.consts, jaxpr=jaxpr, route=route)


@dataclasses.dataclass(frozen=True)
class _Call:
    """A jaxpr and its route, equal to any other that evaluates alike."""

    jaxpr: Any = dataclasses.field(compare=False)
    fingerprint: Hashable
    route: Route


@functools.lru_cache(maxsize=256)
def _compiled(call: _Call) -> Callable[..., list[jax.Array]]:
    def fused(*operands: jax.Array) -> list[jax.Array]:
        return fused_p.bind(*operands, jaxpr=call.jaxpr, route=call.route)

    return jax.jit(fused)


# For a jaxpr that comes again: by route, its compiled function and that function's last operands.
_ready: weakref.WeakKeyDictionary[Any, dict[Route, Any]] = weakref.WeakKeyDictionary()


@fused_p.def_impl
def _evaluate(*operands: Operand, jaxpr: Jaxpr, route: Route) -> list[jax.Array]:
    """Outside `jit` the function is often traced anew, so it is known again by its structure.

    Its numbers become operands: a learning rate that Python changes does not compile again.
    """
    if any(jax.config.values[f"jax_{x}"] for x in ("disable_jit", "debug_nans", "debug_infs")):
        if route.is_forced:
            warn(report.miss_message(report.DEBUGGING))
        return core.jaxpr_as_fun(impose(jaxpr, "xla"))(*operands)
    known = _ready.setdefault(jaxpr, {})
    if route not in known:
        lifted, literals = jaxprs.lift_literals(jaxpr)
        known[route] = _compiled(_Call(lifted, jaxprs.fingerprint(lifted), route)), literals
    compiled, literals = known[route]
    return compiled(*operands, *literals)


def _prune(used: list[bool], eqn: Equation) -> tuple[list[bool], Any]:
    if not any(used):
        return [False] * len(eqn.invars), None
    jaxpr, used_inputs = jaxprs.prune(eqn.params["jaxpr"], used)
    route = eqn.params["route"]
    route = dataclasses.replace(route, updates=sum(used[: route.updates]), pruned=True)
    return used_inputs, eqn.replace(
        invars=[v for v, keep in zip(eqn.invars, used_inputs, strict=True) if keep],
        outvars=[v for v, keep in zip(eqn.outvars, used, strict=True) if keep],
        params={"jaxpr": jaxpr, "route": route},
        effects=jaxpr.effects,
    )


def _jvp(
    primals: Sequence[Operand], tangents: Sequence[Operand], *, jaxpr: Jaxpr, route: Route
) -> tuple[list[Any], list[Any]]:
    nonzero = [not isinstance(t, ad.Zero) for t in tangents]
    derivative, nonzero_out = jaxprs.differentiate(impose(jaxpr, "xla"), nonzero)
    given = (t for t, keep in zip(tangents, nonzero, strict=True) if keep)
    results = core.jaxpr_as_fun(derivative)(*primals, *given)
    found = iter(results[len(nonzero_out) :])
    return report.mark_missed(results[: len(nonzero_out)], route, report.GRAD), [
        next(found) if keep else ad.Zero(aval.to_tangent_aval())
        for aval, keep in zip(jaxpr.out_avals, nonzero_out, strict=True)
    ]


def _transpose(
    cotangents: Sequence[Operand], *operands: Operand, jaxpr: Jaxpr, route: Route
) -> list[Operand]:
    return list(jaxprs.transpose(impose(jaxpr, "xla"), operands, cotangents))


jaxprs.register_call(fused_p, _prune)
ad.primitive_jvps[fused_p] = _jvp
ad.primitive_transposes[fused_p] = _transpose
