"""Plans that are compiled and run: conditionals, several stages, and work that is left to XLA."""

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
from tests.support.backends import lower_for_cuda, optax_step
from tests.support.fusing import check, check_forced
from tests.support.optimizers import clip_adamw


def leaves(*shapes, **options):
    return list(ref.draw(shapes, **options).values())


def bytes_moved(kernels):
    return sum(launch.bytes_moved for launch in kernels.launches)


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
@pytest.mark.usefixtures("standard_promotion")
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


@pytest.mark.usefixtures("standard_promotion")
def test_a_callback_in_a_branch_that_is_not_taken_does_not_run(emulated):
    def schedule(count):
        return equinox.error_if(0.5 / (count + 1), count > 1000, "past the end")

    new, _ = emulated.train(jaxfused.sgd(schedule), jnp.ones(2), [jnp.ones(2)])
    assert new.tolist() == [0.5, 0.5]


@pytest.mark.parametrize("dtype", ["float32", "complex64", "int8"])
@pytest.mark.filterwarnings("ignore:On plain XLA")
def test_a_matrix_product_in_a_branch_stays_there(emulated, dtype):
    def fn(x, matrix):
        return lax.cond(jnp.sum(x) > 1e9, lambda: matrix @ matrix, lambda: matrix)

    check_forced(emulated, fn, jnp.ones(3), jnp.ones((40, 40), dtype))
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
@pytest.mark.usefixtures("standard_promotion")
def test_a_schedules_table_does_not_keep_a_guard_off_the_kernels(emulated, schedule):
    params, gradients = ref.problem([(2000,)])
    tx = optax.apply_if_finite(optax.adamw(schedule), 3)
    got = emulated.train(jaxfused.fuse(tx), params, gradients)
    ref.assert_close(got, ref.with_optax(tx, params, gradients))
    assert [x.in_place for x in emulated.launches if x.elements == 2000] == [0, 3]


def test_an_optimizer_in_a_cond_that_stays_says_why_it_misses(emulated):
    def wrap(library):
        return optax.conditionally_transform(library.adam(0.1), lambda count: count % 2 == 0)

    params, gradients = ref.problem([(5,), (6,)])
    with pytest.warns(jaxfused.NotFusedWarning, match="leave a `cond`") as caught:
        got = emulated.train(jaxfused.fuse(wrap(jaxfused)), params, gradients, launches=0)
    assert len(caught) == 1
    ref.assert_close(got, ref.with_optax(wrap(optax), params, gradients))


@pytest.mark.usefixtures("standard_promotion")
def test_accumulation_outside_jit_takes_the_kernels(kernels):
    tx, (params, grads) = optax.MultiSteps(jaxfused.sgd(0.5), 1), leaves((5,), (5,))
    new, _ = jaxfused.step(tx, grads, tx.init(params), params)  # A miss would warn.
    ref.assert_close(new, params - 0.5 * grads)


@pytest.mark.usefixtures("standard_promotion")
def test_xla_keeps_a_leaf_with_a_transpose_and_no_other(kernels):
    params, gradients = ref.problem([(25, 25), (50,)])
    turn = optax.stateless_with_tree_map(lambda g, _: g + g.T)
    tx = optax.chain(optax.clip_by_global_norm(1.0), turn, optax.adam(0.1))
    with pytest.warns(jaxfused.NotFusedWarning, match="only 50 of 675 .* `transpose`"):
        got = kernels.train(jaxfused.fuse(tx), params, gradients, launches=2)
    ref.assert_close(got, ref.with_optax(tx, params, gradients))
    assert [launch.elements for launch in kernels.launches] == [675, 50]
    assert "would add a pass over memory" in kernels.not_fused[-1]


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, y: jnp.tanh(x * 2).T + y,
        lambda x, y: (x * y - jnp.flip(x * y, 0), x + 1),
        lambda x, y: x + y * jax.random.normal(jax.random.key(0), x.shape),
        lambda x, y: jnp.sum(x * y.T),
    ],
)
@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.filterwarnings("ignore:The optimizer updates only 0 of 36")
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


def test_scalars_that_differ_by_leaf_share_a_launch(kernels):
    def fn(xs, flag, count):
        scaled = [x * 0.5**i + jnp.sum(x * x, keepdims=True) for i, x in enumerate(xs)]
        return [jnp.where(flag, x, 0) * count.astype("float32") for x in scaled]

    leaves = list(ref.draw([(50,), (60,), (70,)]).values())
    check_forced(kernels, fn, leaves, jnp.array(True), jnp.int32(3), launches=2)


def test_other_work_stays_on_xla_between_launches(kernels):
    check_forced(
        kernels,
        lambda x: jnp.tanh(jnp.cumsum(x * 2, axis=0)) + x,
        *ref.draw([(9, 9)]).values(),
        launches=2,
    )


@pytest.mark.filterwarnings("ignore:On plain XLA.*bool")
def test_boolean_arrays_that_reach_memory_stay_on_xla(kernels):
    def fn(x, mask):
        positive = x > 0
        return positive, jnp.where(positive & mask, x, 2 * x), jnp.where(x < 1, x, 0)

    (x,) = ref.draw([(40,)]).values()
    check_forced(kernels, fn, x, jnp.arange(40) % 2 == 0)


def test_constants_inputs_and_repeats_can_be_results(kernels):
    table = np.arange(6, dtype="float32")

    def fn(x):
        y = x * table
        return x, y, y, jnp.ones_like(x) * 3, jnp.sum(jnp.ones_like(x)), table

    check_forced(kernels, fn, jnp.ones(6), launches=1)


def test_one_array_in_the_work_of_many_leaves(kernels):
    common, *leaves = ref.draw([(30,)] * 61).values()
    check_forced(kernels, lambda c, xs: [x * c for x in xs], common, leaves)
    assert max(len(launch.reads) for launch in kernels.launches) <= 24


def test_frozen_leaves_cost_no_pass(kernels):
    params, gradients = ref.problem([(40,), (50,)])
    tx = optax.partition(
        {0: optax.set_to_zero(), 1: optax.sgd(0.1)}, dict(zip(params, (0, 1), strict=True))
    )
    got = kernels.train(jaxfused.fuse(tx, implementation="pallas"), params, gradients, launches=1)
    ref.assert_close(got, ref.with_optax(tx, params, gradients))
    assert kernels.launches[0].elements == 50


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_state_that_a_later_stage_reads_again(kernels, dtype):
    params, gradients = ref.problem([(300,), (20, 30)], grad_dtype="float32")
    tx = optax.chain(jaxfused.scale_by_adam(mu_dtype=dtype), optax.clip_by_global_norm(1.0))
    theirs = optax.chain(optax.scale_by_adam(mu_dtype=dtype), optax.clip_by_global_norm(1.0))
    got = kernels.train(jaxfused.fuse(tx, implementation="pallas"), params, gradients, launches=2)
    ref.assert_close(got, ref.with_optax(theirs, params, gradients), ref.TOLERANCE[dtype])


def test_the_callers_arrays_never_change(backend):
    (shared,) = ref.draw([(3000,)]).values()
    params, tx = {"a": shared, "b": shared}, clip_adamw(backend.implementation)
    state, before = tx.init(params), np.array(shared)

    def step_and_read_again(params, state, grads):
        return optax_step(tx)(params, state, grads), params["a"] + 1

    def tied(x, state):
        return optax_step(tx)({"a": x, "b": x}, state, {"a": x, "b": x})

    expected = ref.with_optax(ref.optax_clip_adamw(), params, [params])
    ref.assert_close(
        backend.run(step_and_read_again, params, state, params), (expected, before + 1)
    )
    ref.assert_close(
        backend.run(step_and_read_again, jax.tree.map(jnp.copy, params), state, params, donate=0),
        (expected, before + 1),
    )
    ref.assert_close(backend.run(tied, shared, state), expected)
    ref.assert_same_bits((shared, state), (before, tx.init(params)))
