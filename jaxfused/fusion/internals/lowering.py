"""What a lowering rule can learn about the program around its equation."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from jax._src.interpreters.mlir import _platforms_for_eqn
from jax.extend import core
from jax.interpreters import mlir
from jaxlib.mlir import ir

from jaxfused.fusion.plan import Buffers

T = TypeVar("T")

# What reading JAX's stack could raise on a version that is built otherwise. Only speed is at stake.
_UNKNOWN_JAX = AttributeError, LookupError, StopIteration, TypeError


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


def is_on_one_device(ctx: mlir.LoweringRuleContext) -> bool:
    where = ctx.module_context.axis_context
    return isinstance(where, mlir.ShardingContext) and where.num_devices == 1


def _enclosing() -> Iterator[tuple[Any, Any]]:
    """Each jaxpr that is being lowered, and its current equation, from the innermost out.

    A rule is told nothing of its callers, and their operations are not built yet, so the only
    record of them is JAX's own stack.
    """
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != "lower_jaxpr_to_module":
        if frame.f_code is mlir.jaxpr_subcomp.__code__:
            yield frame.f_locals["jaxpr"], frame.f_locals["eqn"]
        frame = frame.f_back


def _after(jaxpr: Any, eqn: Any) -> list[Any]:
    return jaxpr.eqns[next(i for i, e in enumerate(jaxpr.eqns) if e is eqn) + 1 :]


def selected_against_operands(ctx: mlir.LoweringRuleContext) -> list[Any]:
    """The types of the results that a later `where` sets against one of the operands."""
    try:
        jaxpr, eqn = next(_enclosing())
        operands, results = set(map(id, eqn.invars)), set(map(id, eqn.outvars))
        return [
            later.outvars[0].aval
            for later in _after(jaxpr, eqn)
            if later.primitive.name == "select_n" or later.params.get("name") == "_where"
            if not operands.isdisjoint(map(id, later.invars[1:]))
            and not results.isdisjoint(map(id, later.invars[1:]))
        ]
    except _UNKNOWN_JAX:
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


def _of_equation(jaxpr: Any, eqn: Any, outer: Buffers) -> Buffers:
    """From the buffers of a jaxpr to those of one of its equations."""
    later = [*jaxpr.outvars, *(v for e in _after(jaxpr, eqn) for v in e.invars)]
    kept = {v for v in later if not isinstance(v, core.Literal)}
    kept.update(jaxpr.constvars, (v for i, v in enumerate(jaxpr.invars) if i not in outer.free))
    free = {
        v: i for i, v in enumerate(eqn.invars) if not isinstance(v, core.Literal) and v not in kept
    }
    results = {v: o for o, v in enumerate(eqn.outvars)}
    renamed = {  # A barrier gives a buffer a new name.
        before: after
        for e in jaxpr.eqns
        if e.primitive.name == "optimization_barrier"
        for before, after in zip(e.invars, e.outvars, strict=True)
        if not isinstance(before, core.Literal) and after in free
    }
    inputs = [renamed.get(v, v) for v in jaxpr.invars]
    pairs = ((jaxpr.outvars[o], inputs[i]) for o, i in outer.homes.items())
    homes = {
        results[result]: free[home]
        for result, home in pairs
        if not isinstance(result, core.Literal) and result in results and home in free
    }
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
        levels = list(_enclosing())[::-1]
        found = _of_main(ctx.module_context.module, levels[0][0])
        for depth, (jaxpr, eqn) in enumerate(levels):
            if depth:
                found = _of_callee(levels[depth - 1][1], jaxpr, found)
            found = _of_equation(jaxpr, eqn, found)
        if levels[-1][1].primitive is ctx.primitive:
            return found
    except _UNKNOWN_JAX:
        pass  # XLA keeps the guess below right, by copying.
    return Buffers(frozenset(range(len(ctx.avals_in))), {})
