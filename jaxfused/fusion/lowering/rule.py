"""The lowering of a fused function: the choice between the kernels and plain XLA."""

import functools
from collections.abc import Sequence
from typing import Any

from jax.extend import core
from jax.interpreters import mlir

from jaxfused.fusion import report, watch
from jaxfused.fusion import route as routes
from jaxfused.fusion.lowering import auto_sharding, donation
from jaxfused.fusion.lowering.execute import execute
from jaxfused.fusion.lowering.symmetric import product_p
from jaxfused.fusion.planning import classify, plan
from jaxfused.fusion.planning.graph import Kind
from jaxfused.fusion.primitive import fused_p, impose
from jaxfused.fusion.route import Route
from jaxfused.internals import jaxprs, lowering
from jaxfused.pallas import devices, probe

# Writing an update and reading it back adds a quarter to its leaf's traffic. For up to this share
# of the elements, as when one layer's update is logged, that is less than the kernels save.
_EXTRA_PASS_SHARE = 0.1


def _obstacle(ctx: mlir.LoweringRuleContext, route: Route) -> str | None:
    """Why the kernels cannot run."""
    if lowering.platforms(ctx) != ("cuda",) and not route.emulate:
        return routes.NOT_CUDA
    if ctx.module_context.shape_poly_state.dim_vars:
        return routes.SYMBOLIC
    if route.emulate:
        return None
    is_export = lowering.is_for_export(ctx)
    unfit = devices.not_portable() if is_export else devices.too_old(lowering.target_gpus(ctx))
    failure = unfit or probe.failure()
    return failure and f"{failure}. {routes.ACCEPT_IT}"


def _cost_a_pass(avals: Sequence[Any], route: Route) -> bool:
    return sum(aval.size for aval in avals if aval.size > 1) > _EXTRA_PASS_SHARE * route.elements


def _miss(ctx: mlir.LoweringRuleContext, jaxpr: Any, route: Route) -> str | None:
    """Why the kernels would be slower than XLA: they would force an extra pass over memory."""
    if route.miss:
        return route.miss
    if route.updates and not route.pruned:
        return routes.NOT_PRUNED
    if _cost_a_pass(jaxpr.out_avals[: route.updates], route):
        return routes.CONTROL_FLOW if route.in_cond else routes.UPDATES_USED
    if route.elements and _cost_a_pass(donation.selected_against_operands(ctx), route):
        return routes.OLD_OR_NEW
    return None


def _may_write(eqn: Any) -> bool:
    """Whether an equation is a fused function whose kernels are likely to write arrays."""
    if eqn.primitive is not fused_p:
        return False
    route, results = eqn.params["route"], [v.aval for v in eqn.outvars]
    misses = route.miss or _cost_a_pass(results[: route.updates], route)
    return not misses and route.implementation != "xla" and any(x.size > 1 for x in results)


def _would_keep_a_cond(chosen: plan.Plan) -> bool:
    """Whether a plan's reductions would be the only kernels in a branch of a `cond`.

    XLA turns a `cond` into selects only if its branches hold no kernel and no barrier. Otherwise
    all results of the branch go through memory, which makes `optax.apply_if_finite` around the clip
    and AdamW 40% slower than with optax's own.
    """
    if not chosen.launches or any(launch.stores for launch in chosen.launches):
        return False
    branch = donation.innermost_branch()
    return branch is not None and not any(map(_may_write, jaxprs.equations(branch)))


def _holds_a_barrier_in_a_cond(ctx: mlir.LoweringRuleContext, jaxpr: Any) -> bool:
    """Only XLA's GPU back end merges branches, and a plan needs static shapes."""
    if not lowering.is_for_gpu(ctx) or ctx.module_context.shape_poly_state.dim_vars:
        return False
    names = (eqn.primitive.name for eqn in jaxprs.equations(jaxpr))
    return donation.innermost_branch() is not None and "optimization_barrier" in names


def _report(ctx: mlir.LoweringRuleContext, chosen: plan.Plan, route: Route) -> None:
    for_dtype, for_operation = classify.left_to_xla(chosen.graph)
    forced = route.implementation == "pallas"
    for note in for_dtype + for_operation + classify.beside_xla(chosen.graph):
        surprising = note in for_dtype or not chosen.launches
        report.add_note(ctx, f"On plain XLA: {note}.", warning=forced and surprising)
    if route.hidden_cast and chosen.launches:
        report.add_note(ctx, routes.HIDDEN_CAST, warning=True)
    written = (sum(sum(x.sizes) for x in stage.launches if x.stores) for stage in chosen.stages)
    report.add_parameters(ctx, max(written))


def lower(ctx: mlir.LoweringRuleContext, *args: Any, jaxpr: Any, route: Route) -> Any:
    """The lowering rule. It depends on the program around the equation, so it cannot be cached."""
    ctx = ctx.replace(avals_in=jaxpr.in_avals)
    if any(eqn.primitive is watch.watched_p for eqn in jaxprs.equations(jaxpr)):
        watch.check(ctx)  # A plan drops the marks.

    def run(chosen: plan.Plan) -> Any:
        return mlir.lower_fun(functools.partial(execute, chosen, emulate=route.emulate))(ctx, *args)

    def plain(cause: str | None = None) -> Any:
        if cause:
            report.at_lowering(ctx, route, cause)
        # A miss costs a product's kernel nothing. A user's choice reached it when it was bound.
        on_xla = impose(jaxpr, "xla", spared=product_p)
        if _holds_a_barrier_in_a_cond(ctx, on_xla):
            return run(plan.without_barriers(on_xla))
        return mlir.lower_fun(core.jaxpr_as_fun(on_xla))(ctx, *args)

    if route.implementation == "xla":
        if lowering.is_for_gpu(ctx) and not route.imposed:
            report.add_note(ctx, "On plain XLA: implementation='xla' asks for it.", warning=False)
        return plain()
    forced = route.implementation == "pallas"
    if not forced and all(aval.size in (0, 1) for aval in [*jaxpr.in_avals, *jaxpr.out_avals]):
        return plain()
    if cause := _obstacle(ctx, route):
        return plain(cause)
    miss = _miss(ctx, jaxpr, route)
    if miss and not forced:
        return plain(miss)
    chosen = plan.make(jaxpr, donation.buffers(ctx), auto_sharding.find(ctx), always_launch=forced)
    if any(node.kind is Kind.UNPLACED for node in chosen.graph.nodes):
        if forced or not chosen.launches:
            return plain(routes.UNPLACED)
        report.add_note(
            ctx, f"Some leaves are on plain XLA, because {routes.UNPLACED}", warning=True
        )
    if miss:
        report.add_note(ctx, f"The kernels cost an extra pass, because {miss}", warning=False)
    if not forced and _would_keep_a_cond(chosen):
        report.add_note(ctx, routes.SUMS_IN_COND, warning=False)
        return plain()
    _report(ctx, chosen, route)
    return run(chosen)
