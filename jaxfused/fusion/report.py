"""The record of how a module's fused functions were lowered.

It is kept in the module itself, so that `explain` finds it even when JAX has cached the lowering.
"""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

from jax.interpreters import mlir

from jaxfused._warnings import warn
from jaxfused.internals import lowering
from jaxfused.pallas.spec import Program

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
