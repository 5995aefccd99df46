"""The primitive for a symmetric matrix product, which takes its kernel where that beats XLA."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir
from jax.sharding import AbstractMesh, PartitionSpec

from jaxfused._types import Jaxpr, MlirValue, Operand
from jaxfused.fusion import report
from jaxfused.fusion.lowering import auto_sharding
from jaxfused.fusion.lowering.launch import on_shards
from jaxfused.fusion.planning import shards
from jaxfused.fusion.route import Route
from jaxfused.internals import lowering, types
from jaxfused.pallas import devices, executors, probe, symmetric
from jaxfused.pallas.symmetric import Form, reference

product_p = core.Primitive("jaxfused_symmetric_product")


@functools.partial(jax.jit, static_argnums=0)
def _on_xla(
    form: Form, x: jax.Array, y: jax.Array, factors: jax.Array, *addend: jax.Array
) -> jax.Array:
    return symmetric.combine(jnp.einsum(form.value, x, y), factors, *addend).astype(x.dtype)


def symmetric_product(
    formula: str, x: jax.Array, y: jax.Array, factors: jax.Array, *addend: jax.Array
) -> jax.Array:
    """`p * einsum(formula, x, y) + q * I + r * addend`, where `factors` is `(p, q, r)`.

    The product and the optional addend must be symmetric, so that half of the result need not be
    computed. `formula` is the value of a `Form`.
    """
    form, operands = Form(formula), (x, y, factors, *addend)
    if not symmetric.suits_kernel(form, x):
        return _on_xla(form, *operands)
    jaxpr = jax.make_jaxpr(functools.partial(_on_xla, form))(*operands)
    # A fused function around it passes on the `implementation` that the user chose.
    return product_p.bind(*operands, jaxpr=jaxpr, form=form, route=Route(None))


def _evaluate(*operands: Operand, jaxpr: Jaxpr, **_: object) -> jax.Array:
    return core.jaxpr_as_fun(jaxpr)(*operands)[0]


def _jvp(primals: Sequence[Operand], tangents: Sequence[Operand], **params: Any) -> Any:
    dense = tuple(map(ad.instantiate_zeros, tangents))
    return jax.jvp(functools.partial(_evaluate, **params), tuple(primals), dense)


def _batch(operands: Sequence[Operand], dims: Sequence[int | None], **params: Any) -> Any:
    return jax.vmap(functools.partial(_evaluate, **params), tuple(dims))(*operands), 0


def _may_be_split(mesh: AbstractMesh | None) -> bool:
    """Whether XLA could share the product among devices, which it cannot do with a kernel."""
    if mesh is None:
        return False
    return mesh.empty or any(mesh.shape[axis] > 1 for axis in shards.open_axes(mesh))


def _executor(ctx: mlir.LoweringRuleContext, route: Route) -> symmetric.Executor | None:
    def on_xla(cause: str, warning: bool) -> None:
        report.add_note(ctx, f"Symmetric products are on XLA, because {cause}.", warning=warning)

    target = lowering.target(ctx)
    if route.implementation == "xla" or target.has_symbolic_shapes:
        return None
    if not route.emulate:
        if not (target.is_cuda and devices.is_hopper(target.gpus)):
            return None
        if target.is_export:
            on_xla("an export may be loaded on a card that is not a Hopper", warning=False)
            return None
    if _may_be_split(auto_sharding.open_mesh(ctx)):
        on_xla("it may share them among devices", warning=False)
        return None
    if route.emulate:
        return reference.run
    if failure := probe.product_failure():
        on_xla(failure, warning=True)
        return None
    return executors.product


def _lower(
    ctx: mlir.LoweringRuleContext, *args: MlirValue, jaxpr: Jaxpr, form: Form, route: Route
) -> Sequence[MlirValue]:
    ctx = ctx.replace(avals_in=jaxpr.in_avals)
    executor = _executor(ctx, route)
    if executor is None:
        return mlir.lower_fun(core.jaxpr_as_fun(jaxpr))(ctx, *args)

    def local(*operands: jax.Array) -> Sequence[jax.Array]:
        with types.unchecked():
            return [executor(form, *map(types.as_bare, operands))]

    def on_mesh(*operands: jax.Array) -> Sequence[jax.Array]:
        return on_shards(local, mesh, operands, [PartitionSpec()] * len(args), [PartitionSpec()])

    with report.editing(ctx) as record:
        record.symmetric_products += 1
    mesh: Any = auto_sharding.open_mesh(ctx)
    return mlir.lower_fun(local if mesh is None else on_mesh)(ctx, *args)


product_p.def_impl(_evaluate)
product_p.def_abstract_eval(lambda *_, jaxpr, **__: jaxpr.out_avals[0])
ad.primitive_jvps[product_p] = _jvp
batching.primitive_batchers[product_p] = _batch
mlir.register_lowering(product_p, _lower, cacheable=False)
