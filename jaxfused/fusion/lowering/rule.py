"""The lowering rule of a fused function, which chooses between the kernels and plain XLA."""

import functools
import itertools
from collections.abc import Sequence

from jax.extend import core
from jax.interpreters import mlir

from jaxfused._types import Aval, Equation, Jaxpr, MlirValue
from jaxfused.fusion import report, watch
from jaxfused.fusion.lowering import arrivals, auto_sharding, donation, order
from jaxfused.fusion.lowering.execute import execute
from jaxfused.fusion.matrices.primitive import matrices_p
from jaxfused.fusion.planning import census, classify, plan, shards
from jaxfused.fusion.planning.graph import Graph, Kind
from jaxfused.fusion.primitive import fused_p, impose
from jaxfused.fusion.route import Route
from jaxfused.internals import jaxprs, lowering, surroundings
from jaxfused.internals.surroundings import Level, Surroundings
from jaxfused.pallas import devices, probe

# Writing an update and reading it back adds a quarter to its leaf's traffic. For up to this share
# of the elements, as when one layer's update is logged, that is less than the kernels save.
_EXTRA_PASS_SHARE = 0.1


def _obstacle(target: lowering.Target, route: Route) -> str | None:
    """Why the kernels cannot run."""
    if not (target.is_cuda or route.emulate):
        return report.NOT_CUDA
    if target.has_symbolic_shapes:
        return report.SYMBOLIC
    if route.emulate:
        return None
    unfit = devices.not_portable() if target.is_export else devices.too_old(target.gpus)
    failure = unfit or probe.failure()
    return failure and f"{failure}. {report.ACCEPT_IT}"


def _cost_a_pass(avals: Sequence[Aval], route: Route) -> bool:
    return sum(aval.size for aval in avals if aval.size > 1) > _EXTRA_PASS_SHARE * route.elements


def _selected_against_operands(level: Level) -> list[Aval]:
    """The results of an equation that go into a later `where(flag, result, operand)`."""
    operands, results = set(map(id, level.eqn.invars)), set(map(id, level.eqn.outvars))
    return [
        eqn.outvars[0].aval
        for eqn in level.later
        if eqn.primitive.name == "select_n" or eqn.params.get("name") == "_where"
        if not any(side.isdisjoint(map(id, eqn.invars[1:])) for side in (operands, results))
    ]


def _use_of_updates(around: Surroundings, jaxpr: Jaxpr, route: Route) -> str:
    """Why the largest of the updates is needed."""
    *callers, (outer, eqn) = around.levels
    largest = max(range(route.updates), key=lambda i: eqn.outvars[i].aval.size)
    if any(v is eqn.outvars[largest] for v in outer.outvars):
        if not callers:
            return report.UPDATES_RETURNED
        return report.UPDATES_LEAVE.format(callers[-1].eqn.primitive.name)
    # JAX has dropped the sum with the parameter, unless `apply_updates` takes it.
    sums = (x for x in jaxpr.eqns if x.primitive.name == "add")
    is_applied = any(v is jaxpr.jaxpr.outvars[largest] for x in sums for v in x.invars)
    return report.UPDATES_READ if is_applied else report.UPDATES_CHANGED


def _miss(around: Surroundings, jaxpr: Jaxpr, route: Route) -> str | None:
    """Why the kernels would be slower than XLA: they would force an extra pass over memory."""
    if route.miss:
        return route.miss
    if route.updates and not route.pruned:
        return report.NOT_PRUNED
    if _cost_a_pass(jaxpr.out_avals[: route.updates], route):
        return report.CONTROL_FLOW if route.in_cond else _use_of_updates(around, jaxpr, route)
    if route.elements and _cost_a_pass(_selected_against_operands(around.levels[-1]), route):
        return report.OLD_OR_NEW
    return None


def _innermost_branch(around: Surroundings) -> Jaxpr | None:
    """Of a `cond` around the equation. One on a constant does not count, since XLA removes it."""
    for (_, caller), (jaxpr, _) in reversed(list(itertools.pairwise(around.levels))):
        if caller.primitive.name == "cond" and not isinstance(caller.invars[0], core.Literal):
            return jaxpr
    return None


def _may_write(eqn: Equation) -> bool:
    """Whether an equation is a fused function whose kernels are likely to write arrays."""
    if eqn.primitive is not fused_p:
        return False
    route, results = eqn.params["route"], [v.aval for v in eqn.outvars]
    misses = route.miss or _cost_a_pass(results[: route.updates], route)
    return not misses and route.implementation != "xla" and any(x.size > 1 for x in results)


def _only_reduces(branch: Jaxpr, chosen: plan.Plan) -> bool:
    """Whether a plan's reductions would be the only kernels in a branch of a `cond`.

    XLA turns a `cond` into selects only if its branches hold no kernel and no barrier. Otherwise
    all results of the branch go through memory, which makes `optax.apply_if_finite` around the clip
    and AdamW 40% slower than with optax's own.
    """
    if not chosen.launches or any(launch.stores for launch in chosen.launches):
        return False
    return not any(map(_may_write, jaxprs.equations(branch)))


def _warn_if_most_is_missed(
    ctx: mlir.LoweringRuleContext, graph: Graph, counted: census.Census
) -> None:
    if counted.on_xla <= counted.on_kernels:
        return
    if any(map(classify.holds_a_fused_function, graph.nodes)):
        return
    if cause := max(classify.obstacles(graph), key=lambda x: x.size, default=None):
        message = report.mostly_missed_message(counted.on_kernels, sum(counted), *cause[:2])
        report.add_note(ctx, message, warning=True)


def _refuse_split_layers(chosen: plan.Plan, placement: shards.Placement | None) -> None:
    """Only now is that known on an Auto mesh. A small stack costs little to gather."""
    stack = max(chosen.stacks, key=lambda x: x.layer.size, default=None)
    if stack and stack.read and placement and (hint := placement.hints[stack.position]):
        whole, layer = stack.read.inputs[0].aval.shape, stack.layer.aval.shape
        split = shards.dimensions(hint.sharding, len(whole))
        if any(axes and a != b for axes, a, b in zip(split, whole, layer, strict=True)):
            raise ValueError(report.SPLIT_BY_LAYER.format(whole))


def _report(ctx: mlir.LoweringRuleContext, chosen: plan.Plan, route: Route) -> None:
    counted = census.Census._make(n * route.layers for n in census.take(chosen.graph))
    if not route.is_forced:
        _warn_if_most_is_missed(ctx, chosen.graph, counted)
    for_dtype, for_operation = classify.left_to_xla(chosen.graph)
    for note in for_dtype + for_operation:
        surprises = route.is_forced and (note in for_dtype or not chosen.launches)
        report.add_note(ctx, f"On plain XLA: {note}.", warning=surprises)
    if route.hidden_cast and chosen.launches:
        report.add_note(ctx, report.HIDDEN_CAST, warning=True)
    updating = ([x for x in stage.launches if x.stores and x.arrays] for stage in chosen.stages)
    written = (sum(sum(x.sizes) for x in launches) for launches in updating)
    with report.editing(ctx) as record:
        record.parameters += max(written) * route.layers
        record.updated += counted.on_kernels
        record.bytes_copied += chosen.bytes_copied * route.layers


def _lower(
    ctx: mlir.LoweringRuleContext, *args: MlirValue, jaxpr: Jaxpr, route: Route
) -> Sequence[MlirValue]:
    ctx, target = ctx.replace(avals_in=jaxpr.in_avals), lowering.target(ctx)
    primitives = {eqn.primitive for eqn in jaxprs.equations(jaxpr)}
    if watch.watched_p in primitives:
        watch.check(ctx)  # A plan drops the marks.
    around = surroundings.read(ctx) if target.is_gpu or route.emulate else None
    branch = around and _innermost_branch(around)

    def run(chosen: plan.Plan, in_order: order.Order = order.FREE) -> Sequence[MlirValue]:
        fn = functools.partial(execute, chosen, in_order, emulate=route.emulate)
        with report.repeated(ctx, route.layers):
            return mlir.lower_fun(fn)(ctx, *args)

    def plain(cause: str | None = None) -> Sequence[MlirValue]:
        if cause:
            report.missed_at_lowering(ctx, route, cause)
        # A miss costs a product's kernel nothing. A user's choice reached it when it was bound.
        on_xla = impose(jaxpr, "xla", spared=matrices_p)
        # See `_only_reduces`. Only XLA's GPU back end merges branches; a plan needs static shapes.
        may_merge = branch is not None and target.is_gpu and not target.has_symbolic_shapes
        if may_merge and any(p.name == "optimization_barrier" for p in primitives):
            return run(plan.without_barriers(on_xla))
        return mlir.lower_fun(core.jaxpr_as_fun(on_xla))(ctx, *args)

    if route.passes > 1:
        report.add_note(ctx, report.PASSES.format(route.passes), warning=False)
    if route.implementation == "xla":
        if target.is_gpu and not route.imposed:
            report.add_note(ctx, "On plain XLA: implementation='xla' asks for it.", warning=False)
        return plain()
    forced = route.is_forced
    if not forced and all(aval.size in (0, 1) for aval in [*jaxpr.in_avals, *jaxpr.out_avals]):
        return plain()
    if (cause := _obstacle(target, route)) or around is None:
        return plain(cause or report.UNKNOWN_PROGRAM)
    miss = _miss(around, jaxpr, route)
    if miss and not forced:
        return plain(miss)
    arrived, placement = arrivals.find(ctx, around), auto_sharding.find(ctx, around)
    where = donation.find(around), arrived, placement
    chosen = plan.make(jaxpr, *where, always_launch=forced, members=route.members)
    if any(node.kind is Kind.UNPLACED for node in chosen.graph.nodes):
        _refuse_split_layers(chosen, placement)
        if not forced and route.layers > 1 and not any(census.take(chosen.graph)):
            return plain()  # In a pass that only sums, no parameter shows a gradient's sharding.
        if forced or not chosen.launches:
            return plain(report.UNPLACED)
        note = f"Some leaves are on plain XLA, because {report.UNPLACED}"
        report.add_note(ctx, note, warning=True)
    if miss:
        report.add_note(ctx, f"The kernels cost an extra pass, because {miss}", warning=False)
    if not forced and branch is not None and _only_reduces(branch, chosen):
        report.add_note(ctx, report.SUMS_IN_COND, warning=False)
        return plain()
    _report(ctx, chosen, route)
    return run(chosen, order.find(around, chosen, arrived))


mlir.register_lowering(fused_p, _lower, cacheable=False)  # It depends on the program around it.
