"""Reductions, conditionals, the order of passes, and the work that is left to XLA."""

import functools

import equinox
import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jaxfused
from tests.support import references as ref
from tests.support.backends import Backend, kernel_aliases, lower_for_cuda, optax_step
from tests.support.fusing import check

pytestmark = pytest.mark.usefixtures("standard_promotion")


def leaves(*shapes, **options):
    return list(ref.draw(shapes, **options).values())


def bytes_moved(kernels):
    return sum(launch.bytes_moved for launch in kernels.launches)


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


@hypothesis.given(st.lists(st.integers(0, 3), min_size=2, max_size=5))
def test_random_scalar_work_for_each_leaf(emulated, choices):
    factors = [
        lambda x, i: 1 / jnp.linalg.norm(x, keepdims=True),
        lambda x, i: jnp.sum(x * x) ** 0.5 + i,
        lambda x, i: jnp.where(jnp.all(x > -1), jnp.max(x), 2.0),
        lambda x, i: 0.5**i,
    ]

    def fn(xs):
        return [x * factors[c](x, i) for i, (x, c) in enumerate(zip(xs, choices, strict=True))]

    check(emulated, fn, leaves(*((3 + 4000 * i,) for i in range(len(choices)))))


@pytest.mark.parametrize("library", [jaxfused, optax])
def test_scalar_work_for_each_leaf_does_not_grow_with_the_tree(library):
    def roots(count):
        params, tx = leaves(*[(5,), (2, 3)] * count), jaxfused.fuse(library.lamb(0.1))
        lowered = lower_for_cuda(jax.jit(optax_step(tx)), params, tx.init(params), params)
        return lowered.as_text().count("stablehlo.sqrt")

    assert roots(2) == roots(15) > 0


def test_a_long_chain_of_scalars_needs_no_deep_stack(emulated):
    def fn(x):
        total = jnp.sum(x)
        return x * functools.reduce(lambda t, _: jnp.sin(t), range(1500), total)

    check(emulated, fn, *leaves((5,)), launches=2)


@pytest.mark.parametrize("index", [-1, 0, 1, 2, 7])
def test_a_switch_between_like_branches_is_one_launch(kernels, index):
    def fn(i, x):
        return lax.switch(i, [lambda: (x + 1, 0), lambda: (x * 2, 1), lambda: (x / 0, 2)])

    got = kernels.run(jaxfused.fuse_fn(fn), index, jnp.ones(5), launches=1)
    ref.assert_same_bits(got, jax.jit(fn)(index, jnp.ones(5)))


@pytest.mark.parametrize("count", [3, False])
def test_a_cond_that_spares_work_on_most_steps_stays(kernels, count):
    def fn(count, params, grads, average):
        params, due = params - grads, count if count.dtype == bool else count % 10 == 0
        return params, lax.cond(due, lambda: (average + params) / 2, lambda: average)

    check(kernels, fn, count, *leaves((9,), (9,), (9,)), launches=1)
    assert bytes_moved(kernels) == 9 * 12
    assert "cond: it spares work" in kernels.not_fused[0]


def test_a_loop_in_a_branch_that_is_not_taken_does_not_run(emulated):
    def fn(x):
        def halve_until_small():
            return lax.while_loop(lambda s: ~(s < 1), lambda s: s / 2, jnp.sum(x))

        return lax.cond(jnp.all(jnp.isfinite(x)), halve_until_small, lambda: 7.0)

    assert emulated.run(jaxfused.fuse_fn(fn), jnp.array([1, jnp.inf])) == 7


def test_a_callback_in_a_branch_that_is_not_taken_does_not_run(emulated):
    def schedule(count):
        return equinox.error_if(0.5 / (count + 1), count > 1000, "past the end")

    new, _ = emulated.train(jaxfused.sgd(schedule), jnp.ones(2), [jnp.ones(2)])
    assert new.tolist() == [0.5, 0.5]


@pytest.mark.parametrize("dtype", ["float32", "complex64", "int8"])
def test_a_matrix_product_in_a_branch_stays_there(emulated, dtype):
    def fn(x, matrix):
        return lax.cond(jnp.sum(x) > 1e9, lambda: matrix @ matrix, lambda: matrix)

    check(emulated, fn, jnp.ones(3), jnp.ones((40, 40), dtype))
    assert [note for note in emulated.not_fused if "cond" in note and "dot" not in note]


@pytest.mark.parametrize(
    "schedule",
    [
        optax.cosine_onecycle_schedule(9, 0.1),
        optax.piecewise_interpolate_schedule("linear", 0.1, {1: 0.5, 5: 3.0}),
        optax.exponential_decay(0.1, 2, 0.5, staircase=True),
        lambda count: jnp.array([0.1, 0.2, 0.3])[count],
    ],
)
def test_a_schedules_table_does_not_keep_a_guard_off_the_kernels(emulated, schedule):
    params, gradients = ref.problem([(2000,)])
    tx = optax.apply_if_finite(optax.adamw(schedule), 3)
    got = emulated.train(jaxfused.fuse(tx), params, gradients)
    ref.assert_close(got, ref.with_optax(tx, params, gradients))
    assert [x.in_place for x in emulated.launches if x.elements == 2000] == [0, 3]


def test_a_stack_of_bfloat16_scalars_is_not_summed_one_by_one(emulated):
    def fn(x):
        return lax.reduce_sum(jnp.stack([jnp.max(x)] * 600), (0,))

    check(emulated, fn, jnp.ones(3, "bfloat16"))


def test_an_optimizer_in_a_cond_that_stays_says_why_it_misses(emulated):
    def wrap(library):
        return optax.conditionally_transform(library.adam(0.1), lambda count: count % 2 == 0)

    params, gradients = ref.problem([(5,), (6,)])
    with pytest.warns(jaxfused.NotFusedWarning, match="leave a `cond`") as caught:
        got = emulated.train(jaxfused.fuse(wrap(jaxfused)), params, gradients, launches=0)
    assert len(caught) == 1
    ref.assert_close(got, ref.with_optax(wrap(optax), params, gradients))


def test_accumulation_outside_jit_takes_the_kernels(kernels):
    tx, (params, grads) = optax.MultiSteps(jaxfused.sgd(0.5), 1), leaves((5,), (5,))
    new, _ = jaxfused.step(tx, grads, tx.init(params), params)  # A miss would warn.
    ref.assert_close(new, params - 0.5 * grads)


def test_xla_keeps_a_leaf_with_work_along_an_axis_and_no_other(kernels):
    params, gradients = ref.problem([(20, 30), (50,)])
    tx = optax.chain(optax.clip_by_global_norm(1.0), optax.centralize(), optax.adam(0.1))
    got = kernels.train(jaxfused.fuse(tx), params, gradients, launches=2)
    ref.assert_close(got, ref.with_optax(tx, params, gradients))
    assert [launch.elements for launch in kernels.launches] == [650, 50]
    assert "would add a pass over memory" in kernels.not_fused[-1]


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, y: jnp.tanh(x * 2).T + y,
        lambda x, y: (x * y - jnp.mean(x * y, 0), x + 1),
        lambda x, y: x + y * jax.random.normal(jax.random.key(0), x.shape),
        lambda x, y: jnp.sum(x * y[0]),
    ],
)
def test_nothing_is_launched_between_operations_that_xla_would_fuse(emulated, fn):
    check(emulated, fn, *leaves((6, 6), (6, 6)), launches=0)


def test_a_matrix_product_is_no_reason_to_leave_its_neighbours(kernels):
    check(kernels, lambda x, y: jnp.tanh((x * 2) @ y) * x, *leaves((6, 6), (6, 6)), launches=2)


@pytest.mark.parametrize(("dtype", "moved"), [("float32", 40), ("bfloat16", 22)])
def test_lamb_stores_its_moments_in_the_last_pass_that_reads_them(kernels, dtype, moved):
    params, gradients = ref.problem([(300,), (20, 30)], dtype, steps=1)
    kernels.train(jaxfused.lamb(0.1, weight_decay=0.1), params, gradients, launches=2)
    assert bytes_moved(kernels) == 900 * moved
    assert all(launch.in_place == len(launch.writes) for launch in kernels.launches)
    assert not kernels.copied_arrays


def test_work_on_the_old_parameters_waits_for_the_pass_that_reads_them(kernels):
    def fn(params, average, grads):
        new = params - grads / jnp.linalg.norm(grads)
        return new, (average + params) / 2, jnp.linalg.norm(params)

    check(kernels, fn, *leaves((99,), (99,), (99,)), launches=2, donate=(0, 1))
    assert bytes_moved(kernels) == 99 * 24


def test_a_result_that_goes_to_two_buffers_is_written_twice_not_copied(kernels):
    def fn(x, y, z, grads):
        new = x + y * z + grads
        return new, new, grads

    check(kernels, fn, *leaves(*[(99,)] * 4), launches=1, donate=(0, 1, 2))
    assert kernels.launches[0].in_place == 3
    assert not kernels.copied_arrays


def test_a_barrier_does_not_hide_where_a_result_belongs(kernels):
    tx, (params, grads) = jaxfused.adan(0.1), leaves((99,), (99,))

    def step(*args):
        return optax_step(tx)(*lax.optimization_barrier(args))

    kernels.compile(step, params, tx.init(params), grads, launches=1, donate=(0, 1))
    assert kernels.launches[0].in_place == 5
