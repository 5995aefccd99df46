"""The planner on random trees and chains, and on functions that probe each of its passes."""

import functools

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxfused
from jaxfused.fusion.planning import plan
from tests.support import fusing
from tests.support import references as ref
from tests.support.backends import optax_step
from tests.support.optimizers import clip_adamw

SHAPE = st.sampled_from([(), (0,), (1,), (3,), (127,), (1025,), (5, 7), (2, 1, 9), (17000,)])
SHAPES = st.lists(SHAPE, max_size=4).map(lambda shapes: [(6, 4), *shapes])

# Each makes a link from jaxfused or from optax.
LINKS = {
    "clip": lambda library: library.clip_by_global_norm(0.7),
    "adam": lambda library: library.scale_by_adam(b2=0.9, eps=1e-3),
    "adamw": lambda library: library.adamw(optax.linear_schedule(0.1, 0.01, 3), b2=0.9, eps=1e-3),
    "optax's clip": lambda _: optax.clip_by_global_norm(0.5),
    "clamp": lambda _: optax.clip(0.3),
    "decay": lambda _: optax.add_decayed_weights(0.1),
    "trust ratio": lambda _: optax.scale_by_trust_ratio(),
    "momentum": lambda _: optax.trace(0.5),
    "axis": lambda _: optax.centralize(),
    "ema": lambda _: optax.ema(0.5),
}
CHAINS = st.lists(st.sampled_from(list(LINKS)), min_size=1, max_size=4)


def chain(library, names):
    return optax.chain(*(LINKS[name](library) for name in names), optax.scale(-0.1))


@hypothesis.given(SHAPES, CHAINS)
def test_a_random_chain_has_optaxs_numbers(kernels, standard_promotion, shapes, names):
    params, gradients = ref.problem(shapes)
    got = kernels.train(
        jaxfused.fuse(chain(jaxfused, names), implementation="pallas"), params, gradients
    )
    ref.assert_close(got, ref.with_optax(chain(optax, names), params, gradients), 2e-4)


@hypothesis.given(st.data(), SHAPES, st.booleans())
def test_a_random_tree_of_mixed_dtypes_matches_numpy(kernels, data, shapes, float32_grads):
    dtypes = [data.draw(st.sampled_from(["float32", "bfloat16", "float16"])) for _ in shapes]
    params, gradients = ref.problem(shapes, dtypes, grad_dtype="float32" if float32_grads else None)
    new, _ = kernels.train(clip_adamw("pallas", rate=0.2), params, gradients)
    ref.assert_close(new, ref.numpy_adamw(params, gradients, 0.2, 1.0)[0])
    assert ref.types(new) == ref.types(params)


@hypothesis.settings(max_examples=60)
@hypothesis.given(
    SHAPES, CHAINS, st.sampled_from(["float32", "bfloat16"]), st.randoms(use_true_random=False)
)
def test_a_buffer_is_overwritten_only_by_its_last_reader(shapes, names, dtype, random):
    params, tx = ref.draw(shapes, dtype), chain(jaxfused, names)
    with jax.numpy_dtype_promotion("standard"):
        jaxpr = jax.make_jaxpr(lambda p, s, g: jaxfused.step(tx, g, s, p))(
            params, tx.init(params), params
        )
    free = frozenset(i for i in range(len(jaxpr.in_avals)) if random.random() < 0.8)
    made = plan.make(jaxpr, plan.Donation(free, {}))
    gone = set()
    for stage in made.stages:
        assert gone.isdisjoint(v for n in stage.nodes for v in n.inputs)
        for launch in stage.launches:
            for leaf in zip(*launch.arrays, strict=True):
                assert gone.isdisjoint(leaf)
                written = [
                    leaf[s.overwrites] for s in launch.program.stores if s.overwrites is not None
                ]
                assert len(set(written)) == len(written)
                gone.update(written)
    assert gone.isdisjoint(made.graph.outputs)
    assert gone.isdisjoint(v for i, v in enumerate(made.graph.inputs) if i not in free)


check = functools.partial(fusing.check, implementation="pallas")


def test_lanes_past_a_leafs_end_stay_out_of_a_sum(kernels):
    leaves = list(ref.draw([(3,), (2049,), (40000,)]).values())
    check(kernels, lambda xs: [jnp.sum(jnp.exp(x) + 1) for x in xs], leaves, launches=1)


def test_a_sum_that_is_also_used_alone_is_not_folded_away(kernels):
    def fn(xs):
        first, second, third = (jnp.sum(x * x) for x in xs)
        return first, first + second + 2.0 + third

    check(kernels, fn, list(ref.draw([(5,), (6,), (7,)]).values()), launches=1)


def test_sums_of_two_dtypes_beside_a_store(kernels, x64):
    def fn(x):
        wide = x.astype("float64")
        return jnp.sum(x * x), jnp.sum(wide * wide), x + 1

    check(kernels, fn, *ref.draw([(20000,)]).values(), launches=1)


def test_equal_expressions_share_a_pass(kernels):
    def fn(xs):
        return optax.tree.norm(xs), optax.tree.scale(1 / optax.tree.norm(xs), xs)

    check(kernels, fn, ref.draw([(50,), (60,)]), launches=2)
    assert kernels.launches[0].sums == 1


def test_scalars_that_differ_by_leaf_share_a_launch(kernels):
    def fn(xs, flag, count):
        scaled = [x * 0.5**i + jnp.sum(x * x, keepdims=True) for i, x in enumerate(xs)]
        return [jnp.where(flag, x, 0) * count.astype("float32") for x in scaled]

    leaves = list(ref.draw([(50,), (60,), (70,)]).values())
    check(kernels, fn, leaves, jnp.array(True), jnp.int32(3), launches=2)


def test_other_work_stays_on_xla_between_launches(kernels):
    check(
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
    check(kernels, fn, x, jnp.arange(40) % 2 == 0)


def test_constants_inputs_and_repeats_can_be_results(kernels):
    table = np.arange(6, dtype="float32")

    def fn(x):
        y = x * table
        return x, y, y, jnp.ones_like(x) * 3, jnp.sum(jnp.ones_like(x)), table

    check(kernels, fn, jnp.ones(6), launches=1)


def test_one_array_in_the_work_of_many_leaves(kernels):
    common, *leaves = ref.draw([(30,)] * 61).values()
    check(kernels, lambda c, xs: [x * c for x in xs], common, leaves)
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
