"""Programs in which XLA would point a kernel into a larger buffer, at a place that it cannot take.

Each is made for an `implementation`, and comes with its arguments, of which the first is donated.
"""

import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

import jaxfused
from jaxfused.fusion.lowering.symmetric import symmetric_product
from jaxfused.pallas.symmetric import Form
from tests.support import references as ref
from tests.support.backends import optax_step


def _leaves(*shapes):
    return list(ref.draw(shapes).values())


def gradients_cut_from_a_flat_vector(implementation):
    params, options = _leaves((16,), (64, 64), (32,)), {"implementation": implementation}
    flat, unravel = ravel_pytree(params)
    tx = optax.chain(jaxfused.clip_by_global_norm(1.0, **options), jaxfused.adam(0.1, **options))
    return lambda p, s, g: optax_step(tx)(p, s, unravel(g)), (params, tx.init(params), flat)


def a_result_written_into_afterwards(implementation):
    @jaxfused.fuse_fn(implementation=implementation)
    def squares(xs):
        return [jnp.sign(x) ** 2 for x in xs]

    xs = _leaves((3, 1024), (70001,))
    return lambda _, xs: [y.at[0].set(2) for y in squares(xs)], (xs, xs)


def a_result_written_into_a_row(implementation):
    double = jaxfused.fuse_fn(lambda x: 2 * x, implementation=implementation)
    return lambda rows, x: rows.at[1].set(double(x)), _leaves((3, 1024), (1024,))


def a_batch_of_odd_matrices(implementation):
    """Muon's iteration returns slices of its batch. These are 64-byte aligned and no more."""
    params, tx = _leaves(*[(20, 36)] * 3), jaxfused.muon(1e-3, implementation=implementation)
    return optax_step(tx), (params, tx.init(params), params)


def symmetric_operands_and_result(implementation):
    """120 tiles. The numbers are small and whole, so that every sum is exact."""

    def product(x, factors):
        if implementation == "xla":
            return factors[0].astype(x.dtype) * jnp.einsum(Form.ROWS.value, x, x)
        return symmetric_product(Form.ROWS.value, x, x, factors)

    def fn(results, flat, factors):
        return results.at[1].set(product(flat[32:].reshape(120, 128, 64), factors[16:19]))

    flat = np.random.default_rng(0).integers(-1, 2, 32 + 120 * 128 * 64).astype(np.float16)
    factors = np.float32([0] * 16 + [2] + [0] * 15)
    return fn, (np.ones((2, 120, 128, 128), np.float16), flat, factors)


CASES = {
    case.__name__: case
    for case in (
        gradients_cut_from_a_flat_vector,
        a_result_written_into_afterwards,
        a_result_written_into_a_row,
        a_batch_of_odd_matrices,
        symmetric_operands_and_result,
    )
}
