"""The lowering rule of `each_matrix`, which finds where the leaves lie and runs their rounds."""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend import core
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, PartitionSpec

from jaxfused._types import Aval, Equation, MlirValue
from jaxfused.fusion.lowering import auto_sharding
from jaxfused.fusion.lowering.launch import coordinates, on_shards
from jaxfused.fusion.matrices import batches, primitive
from jaxfused.fusion.matrices.exchange import Names, Piece
from jaxfused.fusion.matrices.primitive import BatchFunction, Products, Work, matrices_p
from jaxfused.fusion.planning import shards
from jaxfused.fusion.route import Route
from jaxfused.internals import jaxprs, lowering, surroundings, types
from jaxfused.pallas import devices

_Splits = tuple[Names, ...]  # For each axis of an array, the axes of the mesh that split it.


def _products(target: lowering.Target, route: Route) -> Products:
    if route.emulate or (target.is_cuda and devices.has_tf32(target.gpus)):
        return Products.TF32
    return Products.UNKNOWN if "tpu" in target.platforms else Products.EXACT


class _Compiled(dict[tuple[BatchFunction, Products, Route], Callable[..., Any]]):
    """Each function of a module under `jit`, so that equal batches are traced and lowered once."""

    def __missing__(self, key: tuple[BatchFunction, Products, Route]) -> Callable[..., Any]:
        fn, products, route = key

        def change(eqn: Equation) -> dict[str, Any]:
            return {"route": route} if eqn.params.get("route", route) != route else {}

        def matrix_batch(arrays: list[jax.Array], shared: list[jax.Array]) -> list[jax.Array]:
            jaxpr = jax.make_jaxpr(lambda x, y: fn(x, y, products))(arrays, shared)
            return core.jaxpr_as_fun(jaxprs.map_params(jaxpr, change))(*arrays, *shared)

        self[key] = jax.jit(matrix_batch)
        return self[key]


def _splits(ctx: mlir.LoweringRuleContext) -> tuple[AbstractMesh | None, list[_Splits]]:
    """The mesh, if it has open axes, and how it splits each operand. Any answer is right."""
    avals: list[Any] = list(ctx.avals_in)
    mesh, found = auto_sharding.open_mesh(ctx), [aval.sharding for aval in avals]
    if mesh is not None and (mesh.empty or shards.is_left_to_xla(mesh)):
        around = surroundings.read(ctx)
        if placement := around and auto_sharding.find(ctx, around):
            hints = zip(placement.hints, found, strict=False)
            mesh, found = placement.mesh, [hint.sharding if hint else own for hint, own in hints]
    if mesh is None or mesh.empty:
        return None, [((),) * aval.ndim for aval in avals]
    fitted = (shards.fitted(x, aval, mesh) for x, aval in zip(found, avals, strict=True))
    return mesh, [
        shards.dimensions(sharding, aval.ndim) if sharding else ((),) * aval.ndim
        for sharding, aval in zip(fitted, avals, strict=True)
    ]


def _agreed(
    work: Work, avals: Sequence[Aval], splits: Sequence[_Splits], sizes: Mapping[Hashable, int]
) -> list[_Splits]:
    """All follow the array with most shards, or the largest of those, which then stays in place.

    Their stacks are split as its stack is, and their matrices over the same axes or none.
    """

    def weight(i: int) -> tuple[int, int]:
        return math.prod(sizes[x] for x in itertools.chain(*splits[i])), avals[i].size

    lead = max(range(len(avals)), key=weight)
    stack = [splits[lead][i] for i in work.batch_axes[lead]]
    names = [x for x in itertools.chain(*splits[lead]) if x not in itertools.chain(*stack)]
    agreed = []
    for aval, own, axes in zip(avals, splits, work.batch_axes, strict=True):
        rest = primitive.other_axes(aval.ndim, axes)
        within = [tuple(x for x in own[i] if x in names) for i in rest]
        if any(own):
            within = shards.refined(within, [aval.shape[i] for i in rest], names, sizes)
        if sum(map(len, within)) < len(names):
            within = [()] * len(rest)
        by_axis = dict(zip(axes + rest, stack + within, strict=True))
        agreed.append(tuple(by_axis[i] for i in range(aval.ndim)))
    return agreed


def _sharing(mesh: AbstractMesh, axis_names: Names | None) -> Names:
    for name in axis_names or ():
        if name not in mesh.axis_names:
            raise ValueError(
                f"`axis_name` holds {name!r}, but the step runs on no mesh with such an axis, and "
                "in no `shard_map` or `pmap` that has one."
            )
    wanted = shards.open_axes(mesh) if axis_names is None else axis_names
    return tuple(name for name, size in mesh.shape.items() if name in wanted and size > 1)


def _leaf(
    work: Work,
    avals: Sequence[Aval],
    splits: Sequence[_Splits],
    sharing: Names,
    sizes: Mapping[Hashable, int],
    dtypes: tuple[Any, ...],
) -> batches.Leaf:
    pieces, shapes = [], []
    for aval, own, axes in zip(avals, splits, work.batch_axes, strict=True):
        ways = (math.prod(sizes[name] for name in names) for names in own)
        shapes.append(tuple(n // way for n, way in zip(aval.shape, ways, strict=True)))
        within = tuple(own[i] for i in primitive.other_axes(aval.ndim, axes))
        pieces.append(Piece(primitive.batch_shape(shapes[-1], axes)[1:], within))
    taken = {*jax.tree.leaves(splits), *work.varying}
    splitting = jax.tree.leaves([x.splits for x in pieces])
    team = batches.TeamAxes(
        copying=tuple(name for name in sharing if name not in taken),
        splitting=tuple(name for name in sizes if name in splitting),
    )
    return batches.Leaf(
        work, team, tuple(shapes), tuple(pieces), tuple(x.dtype for x in avals), dtypes
    )


def _lower(
    ctx: mlir.LoweringRuleContext,
    *args: MlirValue,
    works: Sequence[Work],
    axis_names: Names | None,
    route: Route,
    in_order: bool,
) -> Sequence[MlirValue]:
    target = lowering.target(ctx)
    products, (open_mesh, splits) = _products(target, route), _splits(ctx)
    mesh = open_mesh or types.mesh_of(ctx.avals_in)
    sharing = _sharing(mesh, axis_names)
    if target.has_symbolic_shapes:
        plainly = functools.partial(primitive.leaf_by_leaf, works=works, products=products)
        return mlir.lower_fun(plainly)(ctx, *args)
    _, shared, avals = primitive.unpack(ctx.avals_in, works)
    found = primitive.unpack(splits, works).leaves
    agreed = list(map(functools.partial(_agreed, sizes=mesh.shape), works, avals, found))
    leaves = [
        _leaf(work, x, own, sharing, mesh.shape, primitive.result_dtypes(work, x, shared, products))
        for work, x, own in zip(works, avals, agreed, strict=True)
    ]
    compiled = lowering.per_module(ctx, _Compiled)
    used = {name for leaf in leaves for name in itertools.chain(*leaf.team)}
    opened = [name for name in shards.open_axes(mesh) if name in used]
    names = [*opened, *(name for name in mesh.manual_axes if name in used)]

    def local(*operands: jax.Array) -> list[jax.Array]:
        where = {name: x.reshape(()) for name, x in zip(names, operands, strict=False)}
        token, shared, arrays = primitive.unpack(operands[len(names) :], works)

        def call(fn: BatchFunction, batch: list[jax.Array]) -> list[jax.Array]:
            return compiled[fn, products, route](batch, shared)

        return batches.run(leaves, arrays, token, call, mesh.shape, where, in_order=in_order)

    def on_mesh(*operands: jax.Array) -> Sequence[jax.Array]:
        with types.unchecked():
            given = [*map(lax.axis_index, names[len(opened) :]), *map(types.as_bare, operands)]
            if open_mesh is None:
                return local(*given)
            specs = [[PartitionSpec(*(x or None for x in own)) for own in leaf] for leaf in agreed]
            in_specs = [*map(PartitionSpec, opened)]
            in_specs += [PartitionSpec()] * (len(given) - sum(map(len, specs)))
            of_results = (own[: len(work.dtypes)] for work, own in zip(works, specs, strict=True))
            out_specs = [PartitionSpec(), *itertools.chain(*of_results)]
            given = [*coordinates(mesh, opened), *given]
            return on_shards(local, mesh, given, [*in_specs, *itertools.chain(*specs)], out_specs)

    return mlir.lower_fun(on_mesh)(ctx, *args)


mlir.register_lowering(matrices_p, _lower, cacheable=False)  # It depends on the program around it.
