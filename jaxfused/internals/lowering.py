"""What a lowering rule can learn about its target, and keep in the module that it builds."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import jax.numpy as jnp
from jax._src import callback, debugging
from jax._src.interpreters.mlir import LoweringParameters, _platforms_for_eqn
from jax.interpreters import mlir
from jaxlib.mlir import ir

from jaxfused._types import Device, MlirValue

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Target:
    """What an equation is lowered for."""

    platforms: tuple[str, ...]  # The CPU alone, where the equation is offloaded to the host.
    gpus: tuple[Device, ...]  # NVIDIA's, of the back end that will compile, if that is known.
    is_one_device: bool
    is_export: bool
    is_forward_compatible: bool  # Whether an older JAX must be able to load the program.
    has_symbolic_shapes: bool

    @property
    def is_gpu(self) -> bool:
        return not {"cuda", "rocm"}.isdisjoint(self.platforms)

    @property
    def is_cuda(self) -> bool:
        return self.platforms == ("cuda",)


def target(ctx: mlir.LoweringRuleContext) -> Target:
    module: Any = ctx.module_context
    # A back end that only compiles, for cards elsewhere, has no local devices.
    devices = (module.backend.local_devices() or module.backend.devices()) if module.backend else []
    return Target(
        platforms=tuple(_platforms_for_eqn(ctx)),
        # AMD's cards have names there, such as "gfx90a".
        gpus=tuple(x for x in devices if getattr(x, "compute_capability", "")[:1].isdigit()),
        is_one_device=getattr(module.axis_context, "num_devices", 0) == 1,
        is_export=module.lowering_parameters.for_export,
        is_forward_compatible=ctx.is_forward_compat(),
        has_symbolic_shapes=bool(module.shape_poly_state.dim_vars),
    )


def per_module(ctx: mlir.LoweringRuleContext, factory: Callable[[], T]) -> T:
    """The one result of `factory` that all rules share while a module is lowered."""
    cache = ctx.module_context.cached_primitive_lowerings
    if factory not in cache:
        cache[factory] = factory()
    return cache[factory]


def current_block() -> ir.Block:
    return ir.InsertionPoint.current.block


def set_attribute(ctx: mlir.LoweringRuleContext, name: str, text: str) -> None:
    ctx.module_context.module.operation.attributes[name] = ir.StringAttr.get(text)


def get_attribute(module: Any, name: str) -> str | None:
    attributes = module.operation.attributes
    return ir.StringAttr(attributes[name]).value if name in attributes else None


def _skip(ctx: mlir.LoweringRuleContext, *args: MlirValue, **_: object) -> list[MlirValue]:
    def zeros(*_: object) -> list[Any]:
        return [jnp.zeros(aval.shape, aval.dtype) for aval in list[Any](ctx.avals_out)]

    return mlir.lower_fun(zeros)(ctx, *args)


_CALLBACKS = (
    *(callback.pure_callback_p, callback.io_callback_p),
    *(debugging.debug_callback_p, debugging.debug_print_p),
)


def for_reading(traced: Any, platform: str) -> Any:
    """The module of a traced program, without the callbacks, which need that platform's device.

    JAX caches it apart from the program that runs, which is therefore lowered anew, and warns.
    """
    rules: Any = tuple((primitive, _skip) for primitive in _CALLBACKS)
    options = LoweringParameters(override_lowering_rules=rules)
    return traced.lower(lowering_platforms=(platform,), _private_parameters=options).compiler_ir()
