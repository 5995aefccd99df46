"""The symmetric kernel's result in `jnp`, for tests without a GPU."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxfused.pallas.symmetric import TILE, Form, combine, count_tiles, place


def run(
    form: Form, x: jax.Array, y: jax.Array, factors: jax.Array, *addend: jax.Array
) -> jax.Array:
    """Rounds once, and puts each computed tile in place of its mirror image, as the kernel does."""
    side = form.sizes(x)[1]
    product = jnp.einsum(form.value, x.astype(jnp.float32), y.astype(jnp.float32))
    whole = combine(product, factors, *addend).astype(x.dtype)
    computed = np.zeros((side // TILE,) * 2, bool)
    computed[place(np.arange(count_tiles(side)), side)] = True
    return jnp.where(jnp.asarray(computed).repeat(TILE, 0).repeat(TILE, 1)[None], whole, whole.mT)
