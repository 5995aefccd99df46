"""Factorizations of a batch of matrices that cannot deadlock a CPU."""

from collections.abc import Callable

import jax
from jax import lax


def singly_on_cpu(fn: Callable[..., jax.Array], *batches: jax.Array) -> jax.Array:
    """`fn(*batches)`. On a CPU it gets one matrix of each at a time, without the batch's axis.

    jaxlib hands parts of a batch to XLA's thread pool, and waits for them on a thread of that pool.
    With as many such calls under way as there are threads, none ends. One matrix runs directly.
    """
    return lax.platform_dependent(
        *batches, cpu=lambda *batches: lax.map(lambda one: fn(*one), batches), default=fn
    )
