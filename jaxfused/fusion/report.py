"""The record of how a module's fused functions were lowered.

It is kept in the module itself, so that `explain` finds it even when JAX has cached the lowering.
"""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jaxfused._warnings import warn
from jaxfused.fusion import report
from jaxfused.fusion.route import UNKNOWN_JAX, Route
from jaxfused.internals import lowering
from jaxfused.pallas.multi_tensor.program import Program

_ATTRIBUTE = "jaxfused.report"


@dataclasses.dataclass(frozen=True)
class LaunchFacts:
    """One kernel launch. `reads` and `writes` name a dtype for each array of a leaf."""

    leaves: int
    elements: int
    reads: tuple[str, ...]
    writes: tuple[str, ...]
    in_place: int
    sums: int
    bytes_moved: int


@dataclasses.dataclass
class Report:
    launches: list[LaunchFacts] = dataclasses.field(default_factory=list)
    not_fused: list[str] = dataclasses.field(default_factory=list)
    parameters: int = 0
    symmetric_products: int = 0


def _save(ctx: mlir.LoweringRuleContext) -> None:
    report = lowering.per_module(ctx, Report)
    lowering.set_attribute(ctx, _ATTRIBUTE, json.dumps(dataclasses.asdict(report)))


def add_launch(ctx: mlir.LoweringRuleContext, program: Program, sizes: Sequence[int]) -> None:
    facts = LaunchFacts(
        leaves=len(sizes),
        elements=sum(sizes),
        reads=tuple(dtype.name for dtype in program.arrays),
        writes=tuple(dtype.name for dtype in program.stored_dtypes),
        in_place=sum(store.overwrites is not None for store in program.stores),
        sums=len(program.reductions),
        bytes_moved=program.bytes_moved(sum(sizes)),
    )
    lowering.per_module(ctx, Report).launches.append(facts)
    _save(ctx)


def add_parameters(ctx: mlir.LoweringRuleContext, count: int) -> None:
    lowering.per_module(ctx, Report).parameters += count
    _save(ctx)


def add_product(ctx: mlir.LoweringRuleContext) -> None:
    lowering.per_module(ctx, Report).symmetric_products += 1
    _save(ctx)


def add_note(ctx: mlir.LoweringRuleContext, note: str, *, warning: bool) -> None:
    """Records something that is not fused. A module warns of each note only once."""
    not_fused = lowering.per_module(ctx, Report).not_fused
    if note not in not_fused:
        not_fused.append(note)
        _save(ctx)
        if warning:
            warn(note)


def read(module: Any) -> Report:
    saved = json.loads(lowering.get_attribute(module, _ATTRIBUTE) or "{}")
    launches = [
        LaunchFacts(**facts | {key: tuple(facts[key]) for key in ("reads", "writes")})
        for facts in saved.pop("launches", [])
    ]
    return Report(launches, **saved)


missed_p = core.Primitive("jaxfused_missed")


def message(cause: str) -> str:
    return f"This step runs on plain XLA, because {cause}"


def _refuse_if_forced(route: Route, cause: str) -> None:
    if route.implementation == "pallas":
        raise ValueError(f"`implementation='pallas'` cannot be honoured, because {cause}")


def at_lowering(ctx: mlir.LoweringRuleContext, route: Route, cause: str) -> None:
    """Raises, warns or does nothing, for a step that is about to be lowered to plain XLA."""
    _refuse_if_forced(route, cause)
    if lowering.is_for_gpu(ctx) or route.emulate:
        report.add_note(ctx, message(cause), warning=cause != UNKNOWN_JAX)  # Said already.


def mark(results: Sequence[Any], route: Route, cause: str) -> list[Any]:
    """The results of a step that was evaluated as ordinary JAX, marked with the cause."""
    if route.implementation == "xla":
        return list(results)
    return [missed_p.bind(x, route=route, cause=cause) for x in results]


@missed_p.def_impl
def _evaluate(x: Any, *, route: Route, cause: str) -> Any:
    _refuse_if_forced(route, cause)
    if route.emulate or any(device.platform == "gpu" for device in getattr(x, "devices", tuple)()):
        warn(message(cause))
    return x


def _lower(ctx: mlir.LoweringRuleContext, x: Any, *, route: Route, cause: str) -> Any:
    at_lowering(ctx, route, cause)
    return [x]


missed_p.def_abstract_eval(lambda x, **_: x)
ad.deflinear2(missed_p, lambda cotangent, x, **_: [cotangent])
batching.defvectorized(missed_p)
mlir.register_lowering(missed_p, _lower)
