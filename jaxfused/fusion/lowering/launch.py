"""The primitive for one launch, which each device runs on its own shards.

It exists only while a plan is lowered.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jaxfused._types import Aval, MlirValue
from jaxfused.fusion import report
from jaxfused.fusion.lowering import tables
from jaxfused.fusion.planning import matrices, shards
from jaxfused.fusion.planning.plan import Launch
from jaxfused.fusion.planning.views import Layout, Shape
from jaxfused.internals import lowering, types
from jaxfused.pallas import executors
from jaxfused.pallas.multi_tensor import ops, reference, tiling
from jaxfused.pallas.multi_tensor.program import (
    Columns,
    Executor,
    Grid,
    Places,
    Program,
    Results,
)

# For each scalar that a launch is passed: stacks of its leaves' values. See `tables`.
Stacks = Sequence[Sequence[tuple[jax.Array, Layout]]]

launch_p = core.Primitive("jaxfused_launch")
launch_p.multiple_results = True


def on_shards(
    fn: Callable[..., Sequence[jax.Array]],
    mesh: AbstractMesh,
    operands: Sequence[jax.Array],
    in_specs: Sequence[PartitionSpec],
    out_specs: Sequence[PartitionSpec],
) -> Sequence[jax.Array]:
    """`fn(*operands)` on each device's shards."""
    typed = [
        types.placed_as(x, types.bare(jax.typeof(x).update(sharding=NamedSharding(mesh, spec))))
        for x, spec in zip(operands, in_specs, strict=True)
    ]
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.shard_map(
            lambda *operands: tuple(fn(*operands)),
            in_specs=tuple(in_specs),
            out_specs=tuple(out_specs),
            axis_names=set(shards.open_axes(mesh)),
            check_vma=False,
        )(*typed)


def coordinates(mesh: AbstractMesh, names: Sequence[Hashable]) -> list[jax.Array]:
    """Operands that tell a device where it is, once each is sharded along its axis.

    XLA refuses `axis_index` in a `shard_map` within another.
    """
    return [jnp.arange(mesh.shape[name], dtype=jnp.uint32) for name in names]


def partials_spec(mesh: AbstractMesh) -> PartitionSpec:
    """The blocks of all devices lie side by side."""
    return PartitionSpec(None, None, shards.open_axes(mesh))


@dataclasses.dataclass(frozen=True)
class _Call:
    """A launch without its values."""

    program: Program
    grid: Grid
    tree: Any  # The structure of `(stacks, arrays)`.
    layouts: tuple[tuple[Layout, ...], ...]  # Of the stacks.
    shapes: tuple[Shape, ...]  # Of the leaves.
    stored: tuple[tuple[Shape, ...], ...]
    shardings: tuple[Any, ...]  # All None without a mesh.
    executor: Executor
    aligned: Places


def run(launch: Launch, scalars: Stacks, arrays: Columns, *, emulate: bool) -> Results:
    """See `program.Executor`. What is stored has the shapes of the launch's values, or stacks."""
    operands, tree = jax.tree.flatten(([[x for x, _ in column] for column in scalars], arrays))
    aligned = frozenset(
        (i, leaf)
        for i, column in enumerate(launch.arrays)
        for leaf, value in enumerate(column)
        if value.sharding is None and matrices.is_aligned(value)
    )
    stored = (
        [x.shape for x in arrays[i]] if i in launch.program.stacked else [v.aval.shape for v in own]
        for (_, i), own in zip(launch.program.stores, launch.stores, strict=True)
    )
    call = _Call(
        launch.program,
        launch.grid,
        tree,
        tuple(tuple(layout for _, layout in column) for column in scalars),
        tuple(launch.shapes),
        tuple(map(tuple, stored)),
        tuple(launch.shardings),
        reference.run if emulate else executors.launch,
        aligned,
    )
    results = iter(launch_p.bind(*operands, call=call))
    return [list(itertools.islice(results, len(x))) for x in launch.stores], list(results)


@launch_p.def_abstract_eval
def _types(*_: Aval, call: _Call) -> list[Aval]:
    program, grid, devices, where = call.program, call.grid, 1, None
    if call.shardings[0] is not None:
        mesh = call.shardings[0].mesh
        devices = math.prod(mesh.shape[name] for name in shards.open_axes(mesh))
        where = NamedSharding(mesh, partials_spec(mesh))
    stored = [
        jax.core.ShapedArray(shape, dtype, sharding=sharding)
        for shapes, dtype in zip(call.stored, program.stored_dtypes, strict=True)
        for shape, sharding in zip(shapes, call.shardings, strict=True)
    ]
    return stored + [
        jax.core.ShapedArray((*shape[:2], shape[2] * devices), dtype, sharding=where)
        for shape, dtype in tiling.partials_types(program, grid)
    ]


class _Reductions(dict):
    """The results of the read-only launches that a module has so far."""


def _lower(ctx: mlir.LoweringRuleContext, *args: MlirValue, call: _Call) -> Sequence[MlirValue]:
    program, executor = call.program, call.executor
    if executor is executors.launch:
        for_export = lowering.target(ctx).is_forward_compatible
        executor = functools.partial(executors.launch, for_export=for_export, aligned=call.aligned)

    def local(*operands: jax.Array, positions: Sequence[jax.Array] = ()) -> Sequence[jax.Array]:
        stacks, arrays = call.tree.unflatten(operands)
        with types.unchecked():
            pairs = zip(stacks, call.layouts, strict=True)
            scalars = [jnp.concatenate(list(map(tables.entries, *pair)), 1) for pair in pairs]
            scalars += (jnp.broadcast_to(x, (call.grid.segments, *x.shape)) for x in positions)
            stored, partials = executor(program, call.grid, scalars, arrays)
            return [
                x.reshape(shards.local_shape(shape, sharding))
                for column, shapes in zip(stored, call.stored, strict=True)
                for x, shape, sharding in zip(column, shapes, call.shardings, strict=True)
            ] + partials

    def sharded(*operands: jax.Array) -> Sequence[jax.Array]:
        mesh, specs = call.shardings[0].mesh, [sharding.spec for sharding in call.shardings]
        in_specs = [tables.spec(layout) for layouts in call.layouts for layout in layouts]
        in_specs += specs * len(program.arrays)
        out_specs = specs * len(program.stores) + [partials_spec(mesh)] * len(program.partials_rows)
        if not any(x.operation is ops.POSITION and x.args for x in program.instructions):
            return on_shards(local, mesh, operands, in_specs, out_specs)
        names = shards.open_axes(mesh)

        def located(*operands: jax.Array) -> Sequence[jax.Array]:
            device = dict(zip(names, operands, strict=False))
            more = shards.position_scalars(call.shapes, call.shardings, device)
            return local(*operands[len(names) :], positions=more)

        in_specs = [*map(PartitionSpec, names), *in_specs]
        return on_shards(located, mesh, [*coordinates(mesh, names), *operands], in_specs, out_specs)

    # A logged norm and a clip's norm are traced apart, and meet here as the same launch.
    earlier = {} if program.stores else lowering.per_module(ctx, _Reductions)
    key = call, lowering.current_block(), args
    if key not in earlier:
        earlier[key] = mlir.lower_fun(local if call.shardings[0] is None else sharded)(ctx, *args)
        report.add_launch(ctx, program, call.grid.sizes)
    return earlier[key]


mlir.register_lowering(launch_p, _lower, cacheable=False)
