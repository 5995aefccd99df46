"""The kernels, behind functions that load Mosaic GPU only when they are called."""

from typing import Any

import jax

from jaxfused.pallas.multi_tensor.program import Columns, Grid, Program, Results, Scalars
from jaxfused.pallas.symmetric import Form


def launch(
    program: Program, grid: Grid, scalars: Scalars, arrays: Columns, **options: Any
) -> Results:
    from jaxfused.pallas.multi_tensor import kernel

    return kernel.run(program, grid, scalars, arrays, **options)


def product(form: Form, *operands: jax.Array) -> list[jax.Array]:
    from jaxfused.pallas.symmetric import kernel

    return kernel.run(form, *operands)
