"""The primitive for one launch, which each device runs on its own shards.

It exists only while a plan is lowered.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jaxfused.fusion import report, shards
from jaxfused.fusion.internals import lowering, types
from jaxfused.fusion.plan import Launch
from jaxfused.pallas import emulation, tiling
from jaxfused.pallas.spec import Columns, Program, Results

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


def partials_spec(mesh: AbstractMesh) -> PartitionSpec:
    """The blocks of all devices lie side by side."""
    return PartitionSpec(None, shards.open_axes(mesh))


def run(launch: Launch, scalars: Sequence[jax.Array], arrays: Columns, *, emulate: bool) -> Results:
    """See `pallas.spec.Executor`."""
    operands, tree = jax.tree.flatten((scalars, arrays))
    results = iter(
        launch_p.bind(
            *operands,
            program=launch.program,
            tree=tree,
            sizes=tuple(launch.sizes),
            shardings=tuple(launch.shardings),
            emulate=emulate,
        )
    )
    stored = [list(itertools.islice(results, len(arrays[0]))) for _ in launch.program.stores]
    return stored, list(results)


@launch_p.def_abstract_eval
def _types(
    *avals: Any, program: Program, tree: Any, sizes: Any, shardings: Any, emulate: bool
) -> list[Any]:
    leaves, where = tree.unflatten(avals)[1][0], dict[str, Any]()
    blocks = tiling.first_blocks(sizes, tiling.choose(program))[-1]
    if shardings[0] is not None:
        mesh = shardings[0].mesh
        leaves = [x.update(sharding=s) for x, s in zip(leaves, shardings, strict=True)]
        blocks *= math.prod(mesh.shape[name] for name in shards.open_axes(mesh))
        where = {"sharding": NamedSharding(mesh, partials_spec(mesh))}
    stored = [x.update(dtype=d, weak_type=False) for d in program.stored_dtypes for x in leaves]
    return stored + [
        jax.core.ShapedArray((len(rows), blocks), accumulator.dtype, **where)
        for accumulator, rows in program.partials_rows.items()
    ]


class _Reductions(dict):
    """The results of the read-only launches that a module has so far."""


def _lower(
    ctx: mlir.LoweringRuleContext,
    *args: Any,
    program: Program,
    tree: Any,
    sizes: Any,
    shardings: Any,
    emulate: bool,
) -> Any:
    if emulate:
        executor = emulation.run
    else:
        from jaxfused.pallas.kernel import run as executor  # Loads Mosaic GPU.

    def local(*operands: jax.Array) -> Sequence[jax.Array]:
        with types.unchecked():
            return jax.tree.leaves(executor(program, *tree.unflatten(operands)))

    def sharded(*operands: jax.Array) -> Sequence[jax.Array]:
        mesh, specs = shardings[0].mesh, [sharding.spec for sharding in shardings]
        scalars, columns = tree.unflatten(operands)
        in_specs = [PartitionSpec()] * len(scalars) + specs * len(columns)
        out_specs = specs * len(program.stores) + [partials_spec(mesh)] * len(program.partials_rows)
        return on_shards(local, mesh, operands, in_specs, out_specs)

    # A logged norm and a clip's norm are traced apart, and meet here as the same launch.
    earlier = {} if program.stores else lowering.per_module(ctx, _Reductions)
    key = program, shardings, lowering.current_block(), args
    if key not in earlier:
        earlier[key] = mlir.lower_fun(local if shardings[0] is None else sharded)(ctx, *args)
        report.add_launch(ctx, program, sizes)
    return earlier[key]


mlir.register_lowering(launch_p, _lower, cacheable=False)
