"""The kernels, behind functions that load Mosaic GPU only when they are called."""

from typing import Any

import jax

from jaxfused.pallas.spec import Columns, Program, Results, Scalars


def launch(program: Program, scalars: Scalars, arrays: Columns) -> Results:
    """See `spec.Executor`."""
    from jaxfused.pallas import kernel

    return kernel.run(program, scalars, arrays)


def product(*args: Any) -> jax.Array:
    """See `symmetric.Executor`."""
    from jaxfused.pallas import symmetric_kernel

    return symmetric_kernel.run(*args)
