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
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jaxfused._types import Aval, Equation, MlirValue
from jaxfused._warnings import warn
from jaxfused.fusion.lowering import auto_sharding
from jaxfused.fusion.lowering.launch import coordinates, on_shards
from jaxfused.fusion.matrices import batches, primitive
from jaxfused.fusion.matrices.exchange import Names, Piece
from jaxfused.fusion.matrices.primitive import BatchFunction, Products, Work, matrices_p
from jaxfused.fusion.planning import shards
from jaxfused.fusion.route import Route
from jaxfused.internals import jaxprs, lowering, surroundings, types
from jaxfused.pallas import devices

_COSTLY_BYTES = 128e6
_Splits = tuple[Names, ...]  # For each axis of an array, the axes of the mesh that split it.
_Places = tuple[_Splits, _Splits]  # Between steps, and while its matrices are shared out.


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


def _splits(ctx: mlir.LoweringRuleContext) -> tuple[AbstractMesh | None, list[_Splits], list[bool]]:
    """The mesh, if it has open axes, how it splits each operand, and whether that is known.

    Any answer gives the right values.
    """
    avals: list[Any] = list(ctx.avals_in)
    mesh, found = auto_sharding.open_mesh(ctx), [aval.sharding for aval in avals]
    is_known = [True] * len(avals)
    if mesh is not None and (mesh.empty or shards.is_left_to_xla(mesh)):
        around, is_known = surroundings.read(ctx), [False] * len(avals)
        if placement := around and auto_sharding.find(ctx, around):
            hints = zip(placement.hints, found, strict=False)
            mesh, found = placement.mesh, [hint.sharding if hint else own for hint, own in hints]
            is_known = list(map(bool, placement.hints[: len(avals)]))
    if mesh is None or mesh.empty:
        return None, [((),) * aval.ndim for aval in avals], is_known
    fitted = (shards.fitted(x, aval, mesh) for x, aval in zip(found, avals, strict=True))
    return (
        mesh,
        [
            shards.dimensions(sharding, aval.ndim) if sharding else ((),) * aval.ndim
            for sharding, aval in zip(fitted, avals, strict=True)
        ],
        is_known,
    )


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


def _specs(places: Sequence[_Places]) -> list[PartitionSpec]:
    return [shards.spec_of(at_work) for _, at_work in places]


def _at_home(mesh: AbstractMesh, x: jax.Array, places: _Places) -> jax.Array:
    """Keeps XLA from storing an array as it is worked on. With Explicit axes its type does that."""
    home, at_work = places
    if mesh.explicit_axes or not any(home) or home == at_work:
        return x
    return lax.with_sharding_constraint(x, NamedSharding(mesh, shards.spec_of(home)))


def _warn_of_copies(
    works: Sequence[Work],
    avals: Sequence[Sequence[Aval]],
    splits: Sequence[Sequence[_Splits]],
    is_known: Sequence[Sequence[bool]],
    mesh: AbstractMesh,
) -> None:
    """Flax's shardings replicate a state that has no names for its axes."""
    size_bytes = 2 * sum(
        aval.size * aval.dtype.itemsize
        for work, (aval, *_), (own, *_), known in zip(works, avals, splits, is_known, strict=True)
        if work.is_spread and known[0] and not any(own)
        if any(shards.refined(own, aval.shape, shards.open_axes(mesh), mesh.shape))
    )
    if size_bytes >= _COSTLY_BYTES:
        warn(
            f"Every device holds all of SOAP's statistics and bases, {size_bytes / 1e6:,.0f} MB. "
            "Keep the shardings that `tx.init(params)` gives them for `params` on the mesh.",
            UserWarning,
        )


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
    products, (open_mesh, splits, is_known) = _products(target, route), _splits(ctx)
    mesh = open_mesh or types.mesh_of(ctx.avals_in)
    sharing = _sharing(mesh, axis_names)
    if target.has_symbolic_shapes:
        plainly = functools.partial(primitive.leaf_by_leaf, works=works, products=products)
        return mlir.lower_fun(plainly)(ctx, *args)
    _, shared, avals = primitive.unpack(ctx.avals_in, works)
    found = primitive.unpack(splits, works).leaves
    if open_mesh is not None:
        _warn_of_copies(works, avals, found, primitive.unpack(is_known, works).leaves, mesh)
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
            places = [list(zip(*pair, strict=True)) for pair in zip(found, agreed, strict=True)]
            of_arrays = list(itertools.chain(*places))
            of_results = [
                x for w, own in zip(works, places, strict=True) for x in own[: len(w.dtypes)]
            ]
            others, arrays = given[: -len(of_arrays)], given[-len(of_arrays) :]
            at_home, whole = functools.partial(_at_home, mesh), PartitionSpec()
            token, *results = on_shards(
                local,
                mesh,
                [*coordinates(mesh, opened), *others, *map(at_home, arrays, of_arrays)],
                [*map(PartitionSpec, opened), *[whole] * len(others), *_specs(of_arrays)],
                [whole, *_specs(of_results)],
            )
            return [token, *map(at_home, results, of_results)]

    return mlir.lower_fun(on_mesh)(ctx, *args)


mlir.register_lowering(matrices_p, _lower, cacheable=False)  # It depends on the program around it.
