"""Products of batches in forms that are quick to compile.

XLA times dozens of GPU kernels for each product that differs from the others, in its shapes or in
the work that it fuses with it. That is most of SOAP's time to compile.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import layout

from jaxfused.transforms.common.precision import arithmetic_dtype

_FEW_TERMS = 2**20  # A loop over so many takes no longer than a launch.


def _apart(x: jax.Array) -> jax.Array:
    """This also keeps XLA from dropping a cast to 16 bits, which another reader would see."""
    return layout.with_layout_constraint(lax.optimization_barrier(x), layout.Layout((0, 1, 2)))


def product(
    x: jax.Array,
    y: jax.Array,
    precision: lax.Precision,
    dtype: np.dtype | None = None,
    *,
    adjoint_x: bool = False,
    adjoint_y: bool = False,
) -> jax.Array:
    """`x @ y`, in `dtype` or else the operands'."""
    dtype = dtype or x.dtype
    terms = x.size * y.shape[1 if adjoint_y else 2]
    is_small = isinstance(terms, int) and terms <= _FEW_TERMS
    x, y = jnp.conj(x) if adjoint_x else x, jnp.conj(y) if adjoint_y else y
    x, y = _apart(x), _apart(y)
    x, y = x.mT if adjoint_x else x, y.mT if adjoint_y else y
    if is_small:
        wide = arithmetic_dtype(dtype)
        return (x[..., None].astype(wide) * y[:, None].astype(wide)).sum(2).astype(dtype)
    result = jnp.matmul(x, y, precision=precision, preferred_element_type=dtype)
    return _apart(result)
