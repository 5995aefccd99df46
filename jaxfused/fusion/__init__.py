"""Runs a JAX function on the kernels, in phases: `tracing`, `finding`, `planning`, `lowering`.

The rest of the package uses only the names below.
"""

# ruff: noqa: F401
from jaxfused.fusion import report, watch
from jaxfused.fusion.finding.search import count_parameters
from jaxfused.fusion.lowering import matrices as _matrices
from jaxfused.fusion.lowering import rule  # These two register the primitives' lowerings.
from jaxfused.fusion.lowering.symmetric import (
    split,
    split_product,
    suits_symmetric_kernel,
    symmetric_product,
)
from jaxfused.fusion.matrices.primitive import Products, Work, each_matrix
from jaxfused.fusion.route import Implementation, check_implementation
from jaxfused.fusion.tracing import batching  # It registers the primitive's rule for `vmap`.
from jaxfused.fusion.tracing.function import fuse_fn, memoized
from jaxfused.fusion.tracing.initial_state import as_one_program
from jaxfused.fusion.tracing.matrix_state import for_each_matrix
from jaxfused.fusion.tracing.transformation import checked, fit_for_cond, fuse, optimizer, step
