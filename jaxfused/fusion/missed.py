"""What happens when the kernels are missed: a warning, or an error if the user asked for them.

Where a miss is found while tracing, the platform is not known yet. The results then pass through
an identity primitive that carries the cause to the lowering.
"""

from collections.abc import Sequence
from typing import Any

from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jaxfused._warnings import warn
from jaxfused.fusion import report
from jaxfused.fusion.route import UNKNOWN_JAX, Route
from jaxfused.internals import lowering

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
