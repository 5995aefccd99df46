"""The kernels, behind functions that load Mosaic GPU only when they are called."""

from typing import Any

import jax

from jaxfused.pallas.spec import Columns, Program, Results, Scalars


def launch(
    program: Program, scalars: Scalars, arrays: Columns, *, for_export: bool = False
) -> Results:
    """See `spec.Executor`. A kernel for export is written so that an older JAX can load it."""
    from jaxfused.pallas import kernel

    return kernel.run(program, scalars, arrays, for_export=for_export)


def product(*args: Any) -> jax.Array:
    """See `symmetric.Executor`."""
    from jaxfused.pallas import symmetric_kernel

    return symmetric_kernel.run(*args)
