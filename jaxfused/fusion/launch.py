"""The primitive for one launch. It exists only while a plan is lowered."""

import itertools
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import mlir

from jaxfused.fusion import report
from jaxfused.fusion.internals import lowering
from jaxfused.pallas import emulation, tiling
from jaxfused.pallas.spec import Columns, Program, Results, Scalars

launch_p = core.Primitive("jaxfused_launch")
launch_p.multiple_results = True


def run(program: Program, scalars: Scalars, arrays: Columns, *, emulate: bool) -> Results:
    """See `pallas.spec.Executor`."""
    operands, tree = jax.tree.flatten((scalars, arrays))
    results = iter(launch_p.bind(*operands, program=program, tree=tree, emulate=emulate))
    stored = [list(itertools.islice(results, len(arrays[0]))) for _ in program.stores]
    return stored, list(results)


@launch_p.def_abstract_eval
def _types(*avals: Any, program: Program, tree: Any, emulate: bool) -> list[Any]:
    leaves = tree.unflatten(avals)[1][0]
    blocks = tiling.first_blocks([x.size for x in leaves], tiling.choose(program))[-1]
    types = [x.update(dtype=d, weak_type=False) for d in program.stored_dtypes for x in leaves]
    return types + [
        jax.core.ShapedArray((len(rows), blocks), accumulator.dtype)
        for accumulator, rows in program.partials_rows.items()
    ]


class _Reductions(dict):
    """The results of the read-only launches that a module has so far."""


def _lower(
    ctx: mlir.LoweringRuleContext, *args: Any, program: Program, tree: Any, emulate: bool
) -> Any:
    # A logged norm and a clip's norm are traced apart, and meet here as the same launch.
    earlier = {} if program.stores else lowering.per_module(ctx, _Reductions)
    key = program, lowering.current_block(), args
    if key not in earlier:
        if emulate:
            executor = emulation.run
        else:
            from jaxfused.pallas.kernel import run as executor  # Loads Mosaic GPU.

        def launch(*operands: jax.Array) -> list[jax.Array]:
            return jax.tree.leaves(executor(program, *tree.unflatten(operands)))

        earlier[key] = mlir.lower_fun(launch)(ctx, *args)
        report.add_launch(ctx, program, [x.size for x in tree.unflatten(ctx.avals_in)[1][0]])
    return earlier[key]


mlir.register_lowering(launch_p, _lower, cacheable=False)
