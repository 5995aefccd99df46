"""What a lowering rule can learn about the program around its equation."""

import contextlib
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any, TypeVar

from jax._src.interpreters.mlir import _platforms_for_eqn
from jax.extend import core
from jax.interpreters import mlir
from jaxlib.mlir import ir

from jaxfused.fusion import axis_orders
from jaxfused.fusion.plan import Buffers

T = TypeVar("T")

# What reading JAX's stack could raise on a version that is built otherwise. Only speed is at stake.
UNKNOWN_JAX = AttributeError, LookupError, StopIteration, TypeError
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


def per_module(ctx: mlir.LoweringRuleContext, factory: Callable[[], T]) -> T:
    """The one result of `factory` that all rules share while a module is lowered."""
    cache = ctx.module_context.cached_primitive_lowerings
    if factory not in cache:
        cache[factory] = factory()
    return cache[factory]


def current_block() -> Any:
    return ir.InsertionPoint.current.block


def set_attribute(ctx: mlir.LoweringRuleContext, name: str, text: str) -> None:
    ctx.module_context.module.operation.attributes[name] = ir.StringAttr.get(text)


def get_attribute(module: Any, name: str) -> str | None:
    attributes = module.operation.attributes
    return ir.StringAttr(attributes[name]).value if name in attributes else None


def platforms(ctx: mlir.LoweringRuleContext) -> tuple[str, ...]:
    """What the equation is lowered for, which is the CPU where it is offloaded to the host."""
    return tuple(_platforms_for_eqn(ctx))


def is_for_gpu(ctx: mlir.LoweringRuleContext) -> bool:
    return not {"cuda", "rocm"}.isdisjoint(platforms(ctx))


def _frames() -> Iterator[FrameType]:
    """The stack, up to the function that lowers the module.

    A rule is told nothing of its callers, and their operations are not built yet, so this is the
    only record of them.
    """
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = None if frame.f_code.co_name == "lower_jaxpr_to_module" else frame.f_back


def enclosing() -> Iterator[tuple[Any, Any]]:
    """Each jaxpr that is being lowered, and its current equation, from the innermost out."""
    for frame in _frames():
        if frame.f_code is mlir.jaxpr_subcomp.__code__:
            yield frame.f_locals["jaxpr"], frame.f_locals["eqn"]


def program_shardings() -> tuple[Sequence[Any], Sequence[Any]]:
    """Those of the program's arguments, after its constants, and of its results."""
    *_, outermost = _frames()
    return outermost.f_locals["arg_shardings"] or (), outermost.f_locals["result_shardings"] or ()


def innermost_branch() -> Any:
    """The jaxpr of the nearest branch of a `cond` around the equation, or None.

    A `cond` on a constant, as in `optax.MultiSteps`, does not count: XLA removes it at once.
    """
    with contextlib.suppress(*UNKNOWN_JAX):
        for (jaxpr, _), (_, caller) in itertools.pairwise(enclosing()):
            if caller.primitive.name == "cond" and not isinstance(caller.invars[0], core.Literal):
                return jaxpr
    return None


def _after(jaxpr: Any, eqn: Any) -> list[Any]:
    return jaxpr.eqns[next(i for i, e in enumerate(jaxpr.eqns) if e is eqn) + 1 :]


def selected_against_operands(ctx: mlir.LoweringRuleContext) -> list[Any]:
    """The types of the results that a later `where` sets against one of the operands."""
    try:
        jaxpr, eqn = next(enclosing())
        operands, results = set(map(id, eqn.invars)), set(map(id, eqn.outvars))
        return [
            later.outvars[0].aval
            for later in _after(jaxpr, eqn)
            if later.primitive.name == "select_n" or later.params.get("name") == "_where"
            if not operands.isdisjoint(map(id, later.invars[1:]))
            and not results.isdisjoint(map(id, later.invars[1:]))
        ]
    except UNKNOWN_JAX:
        return []


def _of_main(module: Any, jaxpr: Any) -> Buffers:
    """The donation marks on `main`, which takes tokens and constants before the jaxpr's inputs."""
    main: Any = ir.SymbolTable(module.operation)["main"]
    marks = list(main.attributes["arg_attrs"]) if "arg_attrs" in main.attributes else []
    first_result = len(main.type.results) - len(jaxpr.outvars)
    free, homes = set(), {}
    for i, mark in enumerate(marks[len(marks) - len(jaxpr.invars) :]):
        if "tf.aliasing_output" in mark:
            homes[mark["tf.aliasing_output"].value - first_result] = i
        if "tf.aliasing_output" in mark or "jax.buffer_donor" in mark:
            free.add(i)
    return Buffers(frozenset(free), homes)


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


def _orders(levels: Sequence[tuple[Any, Any]]) -> dict[int, axis_orders.Order]:
    """Of the operands that a convolution made, if the equation is in a long loop."""
    lengths = [eqn.params["length"] for _, eqn in levels if eqn.primitive.name == "scan"]
    if not lengths or lengths[-1] < axis_orders.FEWEST_STEPS:
        return {}
    made: dict[int, axis_orders.Order] = {}
    for depth, (jaxpr, _) in enumerate(levels):
        if depth and (caller := levels[depth - 1][1]).primitive.name == "jit":
            passed = zip(caller.invars, jaxpr.invars, strict=False)
            made |= {id(its): made[id(ours)] for ours, its in passed if id(ours) in made}
        made |= {id(e.outvars[0]): order for e in jaxpr.eqns if (order := axis_orders.of_result(e))}
    return {i: made[id(v)] for i, v in enumerate(levels[-1][1].invars) if id(v) in made}


def buffers(ctx: mlir.LoweringRuleContext) -> Buffers:
    """Which operands of the equation are dead after it, and where its results must end up.

    Writing over an argument that was not donated makes XLA copy it first, and so does writing
    anywhere but in the donated buffer that JAX has paired with a result.
    """
    try:
        levels = list(enclosing())[::-1]
        found = _of_main(ctx.module_context.module, levels[0][0])
        for depth, (jaxpr, eqn) in enumerate(levels):
            if depth:
                found = _of_callee(levels[depth - 1][1], jaxpr, found)
            found = _of_equation(jaxpr, eqn, found)
        if levels[-1][1].primitive is ctx.primitive:
            return Buffers(found.free, found.homes, _orders(levels))
    except UNKNOWN_JAX:
        pass  # XLA keeps the guess below right, by copying.
    return Buffers(frozenset(range(len(ctx.avals_in))), {})
