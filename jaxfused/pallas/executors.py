"""The kernels, behind functions that load Mosaic GPU only when they are called."""

from typing import Any

import jax

from jaxfused.pallas.multi_tensor.program import Columns, Places, Program, Results, Scalars


def launch(
    program: Program,
    scalars: Scalars,
    arrays: Columns,
    *,
    for_export: bool = False,
    padding: int = 0,
    aligned: Places = frozenset(),
) -> Results:
    """See `spec.Executor`. A kernel for export is written so that an older JAX can load it.

    `padding` is a number of further buffers, which the kernel is passed and never reads. XLA
    copies an array that is a slice of a larger buffer, unless it is only read and is in `aligned`.
    """
    from jaxfused.pallas.multi_tensor import kernel

    return kernel.run(
        program, scalars, arrays, for_export=for_export, padding=padding, aligned=aligned
    )


def product(*args: Any) -> jax.Array:
    """See `symmetric.Executor`."""
    from jaxfused.pallas.symmetric import kernel

    return kernel.run(*args)
