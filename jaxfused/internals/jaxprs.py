"""Reads and rewrites jaxprs, alike on JAX versions with and without a `ClosedJaxpr` class."""

import hashlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax._src import checkify, config
from jax._src.core import NamedAxisEffect
from jax._src.interpreters import ad, batching
from jax._src.interpreters import partial_eval as pe
from jax.extend import core

from jaxfused._types import Atom, Equation, Jaxpr, Operand

_JAXPRS = (core.Jaxpr, core.ClosedJaxpr)
# Primitives that only call a jaxpr, and the parameter that holds it. Plans are made after
# differentiation and `vmap`, so custom rules and rematerialization no longer matter to them.
CALLS = {
    **dict.fromkeys(["jit", "remat2", "checkpoint", "jaxfused"], "jaxpr"),
    **dict.fromkeys(["closed_call", "eval_jaxpr"], "call_jaxpr"),
    **dict.fromkeys(["custom_jvp_call", "custom_vjp_call"], "call_jaxpr"),
    "custom_vmap_call": "call",
}
BODIES = CALLS | {"cond": "branches", "scan": "jaxpr", "while": "body_jaxpr", "shard_map": "jaxpr"}


def opened(jaxpr: Jaxpr) -> Jaxpr:
    return getattr(jaxpr, "jaxpr", jaxpr)


def called(eqn: Equation) -> tuple[Jaxpr, ...]:
    """The jaxprs that a call, a loop or a `cond` runs on its last operands, open or closed."""
    held = eqn.params.get(BODIES.get(eqn.primitive.name), ())
    return held if isinstance(held, tuple) else (held,)


def bodies(eqn: Equation) -> list[Jaxpr]:
    return list(map(opened, called(eqn)))


def bind(eqn: Equation, inputs: Sequence[Operand]) -> list[Operand]:
    """The results of an equation on other inputs."""
    with eqn.ctx.manager:
        result = eqn.primitive.bind(*inputs, **eqn.primitive.get_bind_params(eqn.params))
    return result if eqn.primitive.multiple_results else [result]


def settings(eqn: Equation) -> Hashable:
    """All of an equation but its variables. It can be hashed if all its parameters can."""
    return eqn.primitive, tuple(eqn.params.items()), eqn.ctx


class ManualAxes(NamedTuple):
    names: frozenset[Hashable]
    are_checked: bool  # Whether types say which arrays vary along them.


def manual_axes(shard_map: Equation) -> ManualAxes:
    return ManualAxes(shard_map.params["newly_manual_axes"], shard_map.params["check_vma"])


def donated_to_calls(jaxpr: Jaxpr) -> list[int]:
    """The inputs that a jaxpr passes to a `jit` which donates them."""
    pairs = (zip(e.invars, e.params.get("donated_invars", ()), strict=False) for e in jaxpr.eqns)
    donated = {id(var) for of_call in pairs for var, is_donated in of_call if is_donated}
    return [i for i, var in enumerate(jaxpr.invars) if id(var) in donated]


def _close(jaxpr: Jaxpr) -> Jaxpr:
    return core.ClosedJaxpr(jaxpr, ())


def _with_inputs(jaxpr: Jaxpr, invars: Sequence[Atom], eqns: Sequence[Equation]) -> Jaxpr:
    unnamed = jaxpr.debug_info.with_unknown_names()
    return _close(core.Jaxpr([], list(invars), jaxpr.outvars, list(eqns), jaxpr.effects, unnamed))


def has_effects(x: Jaxpr | Equation) -> bool:
    """JAX lists the axes of collectives among the effects, but they do not count."""
    return not all(isinstance(effect, NamedAxisEffect) for effect in x.effects)


def is_pure(closed: Jaxpr) -> bool:
    """Whether a jaxpr has no effects, and none of the types that JAX expands before lowering."""
    return not has_effects(closed) and not closed.jaxpr.is_high


def lift_consts(closed: Jaxpr) -> Jaxpr:
    """The pure jaxpr with its constants, which may be tracers, as its last inputs."""
    jaxpr = closed.jaxpr
    return _with_inputs(jaxpr, [*jaxpr.invars, *jaxpr.constvars], jaxpr.eqns)


def lift_literals(closed: Jaxpr) -> tuple[Jaxpr, list[np.ndarray]]:
    """The pure jaxpr with its numeric literals as last inputs, and their values."""
    lifted: dict[Hashable, tuple[Any, np.ndarray]] = {}

    def lift(atom: Atom) -> Atom:
        aval = atom.aval
        if not isinstance(atom, core.Literal) or not jnp.issubdtype(aval.dtype, jnp.number):
            return atom
        value = np.asarray(atom.val, aval.dtype)
        return lifted.setdefault((aval, value.tobytes()), (core.Var(aval), value))[0]

    def lift_from(eqn: Equation) -> Equation:
        if eqn.primitive.name == "jaxfused":
            inner, values = lift_literals(eqn.params["jaxpr"])
            literals = map(core.Literal, values, inner.in_avals[len(eqn.invars) :])
            eqn = eqn.replace(invars=[*eqn.invars, *literals], params=eqn.params | {"jaxpr": inner})
        fixed = int(eqn.primitive.name == "cond")  # A known branch is planned on its own.
        return eqn.replace(invars=[*eqn.invars[:fixed], *map(lift, eqn.invars[fixed:])])

    eqns = list(map(lift_from, closed.jaxpr.eqns))
    invars = [*closed.jaxpr.invars, *(var for var, _ in lifted.values())]
    return _with_inputs(closed.jaxpr, invars, eqns), [value for _, value in lifted.values()]


def prune(closed: Jaxpr, used: Sequence[bool]) -> tuple[Jaxpr, list[bool]]:
    """The jaxpr of the used outputs alone, and which inputs it still has."""
    jaxpr, used_inputs = pe.dce_jaxpr(closed.jaxpr, used)
    return _close(jaxpr), used_inputs


def batch(closed: Jaxpr, axis: Any, dims: Sequence[int | None]) -> tuple[Jaxpr, list[int | None]]:
    """The jaxpr under `vmap`, and the mapped axis of each of its results."""
    batched, out_dims = batching.batch_jaxpr2(closed, axis, tuple(dims))
    return batched, list(out_dims)


def differentiate(closed: Jaxpr, nonzero: Sequence[bool]) -> tuple[Jaxpr, Sequence[bool]]:
    """The jaxpr with the nonzero tangents as further inputs and results, and which those are."""
    return ad.jvp_jaxpr(closed, nonzero, False)


def transpose(
    closed: Jaxpr, operands: Sequence[Operand], cotangents: Sequence[Operand]
) -> Sequence[Operand]:
    """The cotangents of the operands in which the jaxpr is linear, which are undefined primals."""
    return ad.backward_pass(closed.jaxpr, False, closed.consts, operands, cotangents)


def equations(called: Jaxpr) -> Iterator[Equation]:
    """Every equation of a jaxpr and of the jaxprs inside it."""
    todo, seen = [opened(called)], set()
    while todo:
        jaxpr = todo.pop()
        if id(jaxpr) not in seen:
            seen.add(id(jaxpr))
            yield from jaxpr.eqns
            todo += core.subjaxprs(jaxpr)


def map_params(called: Jaxpr, change: Callable[[Any], dict[str, Any]]) -> Jaxpr:
    """The jaxpr with `change(eqn)` merged into the parameters of each equation, at any depth."""
    done: dict[int, Any] = {}

    def visit(x: Any) -> Any:
        if type(x) is tuple and x and isinstance(x[0], _JAXPRS):
            return tuple(map(visit, x))
        if not isinstance(x, _JAXPRS):
            return x
        if id(x) not in done:
            done[id(x)] = rewrite(x) if any(map(change, equations(x))) else x
        return done[id(x)]

    def rewrite(x: Any) -> Any:
        if not isinstance(x, core.Jaxpr):
            return core.ClosedJaxpr(rewrite(x.jaxpr), x.consts)
        params = ({k: visit(v) for k, v in e.params.items()} | change(e) for e in x.eqns)
        return x.replace(eqns=[e.replace(params=p) for e, p in zip(x.eqns, params, strict=True)])

    return visit(called)


class _Identity:
    """Compares any object by identity, and keeps it alive so that its id is not used again."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


def fingerprint(closed: Jaxpr) -> Hashable:
    """A key that is equal for two jaxprs only if they evaluate alike."""
    done: dict[int, Hashable] = {}

    def of_param(x: Any) -> Hashable:
        if isinstance(x, tuple):
            return tuple(map(of_param, x))
        if isinstance(x, _JAXPRS):
            if id(x) not in done:
                done[id(x)] = of_jaxpr(opened(x), getattr(x, "consts", ()))
            return done[id(x)]
        if isinstance(x, np.ndarray):  # It can be changed in place.
            return x.dtype, x.shape, hashlib.blake2b(x.tobytes()).digest()
        return x if isinstance(x, Hashable) and not isinstance(x, jax.Array) else _Identity(x)

    def of_jaxpr(jaxpr: Jaxpr, consts: Sequence[Any]) -> Hashable:
        inputs = [*jaxpr.constvars, *jaxpr.invars]
        number = {
            var: i for i, var in enumerate([*inputs, *(v for e in jaxpr.eqns for v in e.outvars)])
        }

        def of_atom(atom: Atom) -> Hashable:
            is_literal = isinstance(atom, core.Literal)
            return (atom.aval, np.asarray(atom.val).tobytes()) if is_literal else number[atom]

        def of_eqn(eqn: Equation) -> Hashable:
            params = eqn.params
            if eqn.primitive.name in ("custom_jvp_call", "custom_vjp_call", "custom_vmap_call"):
                # Their rules are new at each trace.
                params = {k: v for k, v in params.items() if isinstance(v, _JAXPRS)}
            how = eqn.primitive, eqn.ctx, of_param(tuple(params.items()))
            return *how, *map(of_atom, eqn.invars)

        return (
            tuple(var.aval for var in inputs),
            tuple(map(of_param, consts)),
            tuple(map(of_eqn, jaxpr.eqns)),
            tuple(map(of_atom, jaxpr.outvars)),
        )

    return of_param(closed)


def register_call(primitive: core.Primitive, prune_rule: Callable[[list[bool], Any], Any]) -> None:
    """Gives a primitive that calls its parameter `jaxpr` a dead-code rule and a checkify rule."""

    def check(*args: Any, jaxpr: Jaxpr, **_: Any) -> Any:
        # From JAX 0.11 on, a context comes first.
        split = len(args) - len(jaxpr.in_avals)
        *context, error, enabled_errors = args[:split]
        return checkify.checkify_jaxpr(*context, jaxpr, enabled_errors, error, *args[split:])

    checkify.error_checks[primitive] = check
    # JAX 0.12 passes one more argument before the equation.
    pe.dce_rules[primitive] = lambda used, *rest: prune_rule(used, rest[-1])


def is_staging() -> bool:
    """Whether operations are being recorded, as under `jit`, or run one by one."""
    trace: Any = core.find_top_trace(())
    while isinstance(trace, batching.BatchTrace):
        trace = trace.parent_trace
    return isinstance(trace, pe.DynamicJaxprTrace)


def trace_context() -> Hashable:
    """The settings that a trace depends on, such as x64 mode and the current mesh."""
    return config.trace_context()
