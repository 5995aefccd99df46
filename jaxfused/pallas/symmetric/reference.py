"""The symmetric kernel's result in `jnp`, for tests without a GPU."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxfused.pallas.symmetric import TILE, Form, combine, count_tiles, parts, place


def run(
    form: Form, x: jax.Array, y: jax.Array, factors: jax.Array, *addends: jax.Array
) -> list[jax.Array]:
    """Rounds once, and puts each computed tile in place of its mirror image, as the kernel does."""
    side = form.sizes(x, y)[1]
    product = jnp.einsum(form.value, x.astype(jnp.float32), y.astype(jnp.float32))
    results = parts(form, combine(form, product, factors, *addends), x.dtype)
    if form is Form.SPLIT:
        return results
    computed = np.zeros((side // TILE,) * 2, bool)
    computed[place(np.arange(count_tiles(side)), side)] = True
    is_computed = jnp.asarray(computed).repeat(TILE, 0).repeat(TILE, 1)[None]
    return [jnp.where(is_computed, whole, whole.mT) for whole in results]
