"""The primitive for a matrix product in 16 bits, which takes its kernel where that beats XLA."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir
from jax.typing import ArrayLike

from jaxfused._types import Jaxpr, MlirValue, Operand
from jaxfused.fusion import report
from jaxfused.fusion.lowering import auto_sharding
from jaxfused.fusion.route import Route
from jaxfused.internals import lowering, types
from jaxfused.pallas import devices, executors, probe, symmetric
from jaxfused.pallas.symmetric import Form, reference
from jaxfused.pallas.symmetric import split as split

product_p = core.Primitive("jaxfused_product")
product_p.multiple_results = True


@functools.partial(jax.jit, static_argnums=0)
def _on_xla(
    form: Form, x: jax.Array, y: jax.Array, factors: jax.Array, *addends: jax.Array
) -> list[jax.Array]:
    # A product in float16 may be in range only once it is scaled.
    dtype = factors.dtype if x.dtype == jnp.float16 else x.dtype
    product = jnp.einsum(form.value, x, y, preferred_element_type=dtype)
    return symmetric.parts(form, symmetric.combine(form, product, factors, *addends), x.dtype)


def _product(form: Form, *operands: jax.Array) -> list[jax.Array]:
    if not symmetric.suits_kernel(form, *operands[:2]):
        return _on_xla(form, *operands)
    jaxpr = jax.make_jaxpr(functools.partial(_on_xla, form))(*operands)
    # The lowering of `each_matrix` passes on the route of the step around it.
    return product_p.bind(*operands, jaxpr=jaxpr, form=form, route=Route(None))


def suits_symmetric_kernel(formula: str, x: jax.Array) -> bool:
    """For the product of `x` with itself."""
    return symmetric.suits_kernel(Form(formula), x, x)


def symmetric_product(
    formula: str, x: jax.Array, y: jax.Array, factors: jax.Array, *addends: jax.Array
) -> jax.Array:
    """`p * einsum(formula, x, y) + q * I + r * sum(addends)`, where `factors` is `(p, q, r)`.

    The product and the addends must be symmetric, so that half of the result need not be computed.
    `formula` is the value of a `Form`.
    """
    return _product(Form(formula), x, y, factors, *addends)[0]


def split_product(
    x: jax.Array, y: jax.Array, scale: ArrayLike, weight: ArrayLike, addends: Sequence[jax.Array]
) -> list[jax.Array]:
    """`scale * x @ y + weight * sum(addends)` in two parts: as it is rounded, and the rest."""
    return _product(Form.SPLIT, x, y, jnp.array([scale, 0, weight], jnp.float32), *addends)


def _evaluate(*operands: Operand, jaxpr: Jaxpr, **_: object) -> list[jax.Array]:
    return core.jaxpr_as_fun(jaxpr)(*operands)


def _jvp(primals: Sequence[Operand], tangents: Sequence[Operand], **params: Any) -> Any:
    dense = tuple(map(ad.instantiate_zeros, tangents))
    return jax.jvp(functools.partial(_evaluate, **params), tuple(primals), dense)


def _batch(operands: Sequence[Operand], dims: Sequence[int | None], **params: Any) -> Any:
    results = jax.vmap(functools.partial(_evaluate, **params), tuple(dims))(*operands)
    return results, [0] * len(results)


def _executor(ctx: mlir.LoweringRuleContext, route: Route) -> symmetric.Executor | None:
    def on_xla(cause: str, warning: bool) -> None:
        report.add_note(ctx, f"Matrix products are on XLA, because {cause}.", warning=warning)

    target = lowering.target(ctx)
    if route.implementation == "xla" or target.has_symbolic_shapes:
        return None
    if not route.emulate:
        if not (target.is_cuda and devices.is_hopper(target.gpus)):
            return None
        if target.is_export:
            on_xla("an export may be loaded on a card that is not a Hopper", warning=False)
            return None
    if auto_sharding.open_mesh(ctx) is not None:  # XLA cannot share a kernel among devices.
        on_xla("the devices are not those of a mesh with named axes", warning=False)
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
            return executor(form, *map(types.as_bare, operands))

    with report.editing(ctx) as record:
        record.symmetric_products += 1
    return mlir.lower_fun(local)(ctx, *args)


product_p.def_impl(_evaluate)
product_p.def_abstract_eval(lambda *_, jaxpr, **__: list(jaxpr.out_avals))
ad.primitive_jvps[product_p] = _jvp
batching.primitive_batchers[product_p] = _batch
mlir.register_lowering(product_p, _lower, cacheable=False)
