"""What a lowering rule can learn about the program around its equation."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any, TypeVar

from jax._src.interpreters.mlir import _platforms_for_eqn
from jax.interpreters import mlir
from jaxlib.mlir import ir

T = TypeVar("T")

# What reading JAX's stack could raise on a version that is built otherwise. Only speed is at stake.
UNKNOWN_JAX = AttributeError, LookupError, StopIteration, TypeError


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


def is_for_export(ctx: mlir.LoweringRuleContext) -> bool:
    return ctx.module_context.lowering_parameters.for_export


def target_gpus(ctx: mlir.LoweringRuleContext) -> list[Any]:
    """The NVIDIA GPUs of the back end that will compile the program, if that is known.

    A back end that only compiles, for cards elsewhere, has no local devices.
    """
    backend: Any = ctx.module_context.backend
    devices = (backend.local_devices() or backend.devices()) if backend else []
    # AMD's cards have names there, such as "gfx90a".
    return [x for x in devices if getattr(x, "compute_capability", "")[:1].isdigit()]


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


def donations(ctx: mlir.LoweringRuleContext, jaxpr: Any) -> tuple[frozenset[int], dict[int, int]]:
    """The donated inputs of the program's jaxpr, and the one that each result is paired with."""
    # `main` takes tokens and constants before the jaxpr's inputs.
    main: Any = ir.SymbolTable(ctx.module_context.module.operation)["main"]
    marks = list(main.attributes["arg_attrs"]) if "arg_attrs" in main.attributes else []
    first_result = len(main.type.results) - len(jaxpr.outvars)
    free, homes = set(), {}
    for i, mark in enumerate(marks[len(marks) - len(jaxpr.invars) :]):
        if "tf.aliasing_output" in mark:
            homes[mark["tf.aliasing_output"].value - first_result] = i
        if "tf.aliasing_output" in mark or "jax.buffer_donor" in mark:
            free.add(i)
    return frozenset(free), homes
