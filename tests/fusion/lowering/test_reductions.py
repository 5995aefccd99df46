"""Reductions over whole leaves, from a launch's partial results to their values."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jaxfused
from tests.support import references as ref
from tests.support.backends import Backend, kernel_aliases, lower_for_cuda
from tests.support.fusing import check, check_forced


def leaves(*shapes, **options):
    return list(ref.draw(shapes, **options).values())


def reductions(xs):
    """The identity of each matters: every element is far from zero, on one side."""
    return [
        (jnp.max(-x), jnp.min(x), jnp.sum(x > 3), jnp.all(x > 0), jnp.any(x < 0), jnp.any(x > 6))
        for x in xs
    ], jnp.min(jnp.stack([jnp.min(x + x) for x in xs]))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "float64", "int32", "uint32"])
def test_every_reduction_is_exact_on_ragged_leaves(kernels, dtype):
    with jax.enable_x64(dtype == "float64"):
        xs = [jnp.asarray(np.arange(n) % 5 + 2, dtype).at[-1].set(1 + n % 7) for n in (3, 20000)]

        def fn(xs):
            if dtype == "uint32":
                return [(jnp.max(x), jnp.min(x), jnp.sum(x)) for x in xs]
            if dtype == "int32":
                return [(jnp.max(0 - x), jnp.min(x), jnp.sum(x), jnp.all(x > 0)) for x in xs]
            return reductions(xs)

        ref.assert_same_bits(kernels.run(jaxfused.fuse_fn(fn), xs, launches=1), fn(xs))
        assert dtype == "float64" or not kernels.not_fused  # There, booleans are counted in int64.


def test_every_reduction_lowers_for_cuda():
    lowered = lower_for_cuda(jax.jit(jaxfused.fuse_fn(reductions)), leaves((3,), (4,)))
    assert kernel_aliases(lowered) == [0]


@pytest.mark.gpu  # On a CPU, XLA's own maximum loses a NaN.
def test_a_nan_anywhere_reaches_a_maximum_and_a_minimum():
    fn = jaxfused.fuse_fn(lambda x: (jnp.max(x), jnp.min(x), jnp.all(jnp.isfinite(x))))
    x = jnp.ones(20000)
    run = Backend("gpu").compile(fn, x, launches=1)
    for position in 0, 1, 130, 8191, 8192, 19999:
        np.testing.assert_array_equal(run(x.at[position].set(jnp.nan)), [np.nan, np.nan, False])


@pytest.mark.usefixtures("standard_promotion")
def test_reductions_of_different_kinds_are_not_merged(kernels):
    def fn(x, y, z):
        bits = jnp.min(x.astype(bool) * 6) & jnp.min(y.astype(bool) * 3)
        return jnp.maximum(jnp.sum(x), jnp.max(y)) + jnp.min(z), bits

    check(kernels, fn, *leaves((5,), (6,), (7,)))


def test_an_inner_product_is_a_sum_over_the_leaf(kernels):
    def fn(xs, ys):
        return optax.tree.vdot(xs, ys), optax.tree.norm(xs, jnp.inf), jnp.sum(xs[0].ravel())

    check(kernels, fn, leaves((5, 6), (7,)), leaves((5, 6), (7,), seed=1))
    assert not kernels.not_fused


def test_an_inner_product_keeps_the_order_of_its_elements(kernels):
    def fn(x, y):
        crossed = jnp.tensordot(x, y, ((0, 1), (1, 0)))
        return (
            crossed,
            jnp.vdot(x.T, y),
            jnp.vdot(x.ravel("F"), y),
            jnp.vdot(x.reshape(4, 9), y),
            x + y,
        )

    expected = fn(*leaves((6, 6), (6, 6)))
    forced = jaxfused.fuse_fn(fn, implementation="pallas")
    ref.assert_close(kernels.run(forced, *leaves((6, 6), (6, 6))), expected)


def test_a_stack_of_bfloat16_scalars_is_not_summed_one_by_one(emulated):
    def fn(x):
        return lax.reduce_sum(jnp.stack([jnp.max(x)] * 600), (0,))

    check(emulated, fn, jnp.ones(3, "bfloat16"))


def test_lanes_past_a_leafs_end_stay_out_of_a_sum(kernels):
    ragged = leaves((3,), (2049,), (40000,))
    check_forced(kernels, lambda xs: [jnp.sum(jnp.exp(x) + 1) for x in xs], ragged, launches=1)


def test_a_sum_that_is_also_used_alone_is_not_folded_away(kernels):
    def fn(xs):
        first, second, third = (jnp.sum(x * x) for x in xs)
        return first, first + second + 2.0 + third

    check_forced(kernels, fn, leaves((5,), (6,), (7,)), launches=1)


def test_sums_of_two_dtypes_beside_a_store(kernels, x64):
    def fn(x):
        wide = x.astype("float64")
        return jnp.sum(x * x), jnp.sum(wide * wide), x + 1

    check_forced(kernels, fn, *ref.draw([(20000,)]).values(), launches=1)


def test_equal_expressions_share_a_pass(kernels):
    def fn(xs):
        return optax.tree.norm(xs), optax.tree.scale(1 / optax.tree.norm(xs), xs)

    check_forced(kernels, fn, ref.draw([(50,), (60,)]), launches=2)
    assert kernels.launches[0].sums == 1
