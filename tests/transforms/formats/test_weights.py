"""`master_weights` and `stochastic_rounding`."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax

import jaxfused
from jaxfused import compact, from_compact, master_weights, stochastic_rounding
from tests.support import references as ref
from tests.support.backends import optax_step
from tests.support.formats import numpy_weights, rounded_int8, smallest

pytestmark = pytest.mark.usefixtures("standard_promotion")

WRAPPERS = pytest.mark.parametrize("wrap", [master_weights, smallest, stochastic_rounding])


def repeated(backend, tx, params, grads, steps):
    def run(params):
        step = optax_step(tx)
        return lax.fori_loop(0, steps, lambda _, x: step(*x, grads), (params, tx.init(params)))

    return backend.run(run, params)


@pytest.mark.parametrize(
    ("dtype", "bits", "error"),
    [("bfloat16", 32, 2e-6), ("bfloat16", 24, 2e-4), ("float16", 32, 2e-6)],
)
def test_master_weights_follow_the_float32_run(backend, dtype, bits, error):
    params, gradients = ref.problem([(300, 1001), (1025,), (1,), (), (0, 3)], dtype, steps=5)
    tx = master_weights(optax.adamw(1e-3), bits=bits, implementation=backend.implementation)
    new, state = backend.train(tx, params, gradients, launches=1)
    wide = optax.tree.cast((params, gradients), jnp.float32)
    expected, (weights, full) = ref.with_optax(optax.adamw(1e-3), *wide), from_compact(new, state)
    ref.assert_close(full, expected[1])
    assert ref.types((new, state)) == ref.types((params, tx.init(params)))
    assert not backend.copied_arrays
    for key, weight in weights.items():
        np.testing.assert_allclose(weight, expected[0][key], error, 1e-3 * error * 50)
        last_place = float(jnp.finfo(dtype).eps)
        np.testing.assert_allclose(new[key].astype("float32"), weight, last_place / 2, 2.0**-25)
        if dtype == "bfloat16":
            ref.assert_same_bits(numpy_weights(new[key], state.remainders[key]), weight)


@pytest.mark.parametrize("bits", [32, 24])
def test_500_steps_that_bfloat16_would_lose_add_up(backend, bits):
    tx = master_weights(jaxfused.sgd(1e-3), bits=bits, implementation=backend.implementation)
    ones = jnp.ones(3, "bfloat16")
    new, state = repeated(backend, tx, ones, ones, 500)
    np.testing.assert_allclose(new.astype("float32"), 0.5, atol=2**-9)
    np.testing.assert_allclose(from_compact(new, state)[0], 0.5, atol=5e-4)


@pytest.mark.parametrize(
    ("wrap", "change"),
    [(functools.partial(master_weights, bits=24), 2e-4), (stochastic_rounding, 2e-2)],
)
def test_updates_far_below_the_last_place_arrive_on_average(backend, wrap, change):
    tx = wrap(optax.sgd(change / 200), implementation=backend.implementation)
    params = jnp.array([[0.75], [-0.75]], "bfloat16").repeat(20_000, 1)
    weights, _ = from_compact(*repeated(backend, tx, params, jnp.ones_like(params), 200))
    moved = np.asarray(params - weights, np.float64)
    np.testing.assert_allclose(moved.mean(1), change, rtol=0.015)
    # The variance of independent steps, each of which takes one last place or none.
    place = 2.0**-8 if change > 1e-3 else 2.0**-16
    np.testing.assert_allclose(moved.var(1), change * (place - change / 200), rtol=0.05)


def halfway(backend, seed):
    """For three steps from the same start: which elements of two leaves were rounded up."""
    tx = stochastic_rounding(optax.sgd(-1.0), seed=seed, implementation=backend.implementation)
    params, ups = [jnp.ones((128, 256), "bfloat16")] * 2, []
    state, grads = tx.init(params), optax.tree.scale(2.0**-8, params)
    step = backend.compile(optax_step(tx), params, state, grads)
    for _ in range(3):
        new, state = step(params, state, grads)
        ups += [np.asarray(x) > 1 for x in new]
    return np.array(ups)


def test_the_noise_is_independent_across_seeds_steps_leaves_and_positions(backend):
    ups = np.concatenate([halfway(backend, 0), halfway(backend, jnp.int32(1))])
    np.testing.assert_allclose(ups.mean((1, 2)), 0.5, atol=0.015)
    shifted = [np.roll(ups[0], lag) for lag in (1, 2, 3, 4, 8, 32, 256, 1024)]
    correlations = np.corrcoef(np.reshape([*ups, *shifted], (20, -1)))
    assert np.abs(correlations - np.eye(20)).max() < 0.03


def test_the_kernels_draw_the_noise_that_plain_xla_does(kernels):
    params, gradients = ref.problem([(70, 999), (3, 5, 7), (2,)], "bfloat16")
    ours, plain = (stochastic_rounding(optax.sgd(2**-6), implementation=x) for x in (None, "xla"))
    expected = ref.with_optax(plain, params, gradients)
    ref.assert_same_bits(kernels.train(ours, params, gradients, launches=1), expected)


SPECIAL = jnp.array([0.0, -0.0, 1.0, -3e38, 1e-30, jnp.inf, -jnp.inf], "bfloat16")


@pytest.mark.parametrize("wrap", [master_weights, stochastic_rounding])
def test_no_update_keeps_every_bit_and_nan_gets_through(backend, wrap):
    tx = wrap(optax.identity(), implementation=backend.implementation)
    nans = np.array([0x7FFFFFFF, 0xFFFFFFFF, 0x7FC00000, 0x7F800001], np.uint32).view(np.float32)
    params = {"still": SPECIAL, "nan": jnp.ones(4, "bfloat16"), "inf": jnp.ones(2, "bfloat16")}
    grads = {"still": jnp.full(7, -0.0), "nan": nans, "inf": jnp.array([jnp.inf, -jnp.inf])}
    new, _ = backend.train(tx, params, [grads])
    ref.assert_same_bits(new["still"], SPECIAL)
    assert jnp.isnan(new["nan"]).all() and new["inf"].tolist() == [np.inf, -np.inf]


NUMBERS = st.floats(2.0**-40, 2.0**40, width=32) | st.floats(-(2.0**40), -(2.0**-40), width=32)
ADD = master_weights(optax.identity())
ADD_STEP = jax.jit(optax_step(ADD))


@given(st.lists(NUMBERS, min_size=8, max_size=8), st.lists(NUMBERS, min_size=8, max_size=8))
def test_random_weights_and_updates_add_as_in_float32(weights, updates):
    weights, updates = np.float32(weights * 2), np.float32(updates + weights)
    updates[8:] *= np.float32(-1) + np.float32(2.0) ** -np.arange(16, 24, dtype=np.float32)
    carry = jaxfused.to_compact(ADD, weights, optax.EmptyState())
    ref.assert_same_bits(from_compact(*carry)[0], weights)
    got, expected = from_compact(*ADD_STEP(*carry, updates))[0], weights + updates
    assert (np.abs(got - expected) <= 2.0**-23 * np.abs(weights)).all()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_parameter_that_the_user_sets_wins_over_its_master(dtype):
    tx = master_weights(optax.sgd(1.0))
    weights = jnp.array([0.9999, -0.9999, 0.9999, 0.9999])  # Their low bits are negative.
    params, state = jaxfused.to_compact(tx, weights, optax.sgd(1.0).init(weights), dtype=dtype)
    params = params.at[:3].set(jnp.array([0, 0, 5], dtype))
    new, state = jaxfused.step(tx, jnp.zeros_like(params), state, params)
    assert new.tolist() == [0, 0, 5, 1]
    assert from_compact(new, state)[0][3] == weights[3]


@WRAPPERS
def test_other_leaves_pass_and_strict_promotion_works_through_step(kernels, wrap):
    params = {"wide": jnp.ones(3), "int": jnp.array([5, 6]), "narrow": jnp.ones(3, "bfloat16")}
    params |= {"frozen": jnp.ones(3, "bfloat16"), "none": None, "complex": jnp.ones(2, "complex64")}
    grads = params | {"int": np.zeros(2, jax.dtypes.float0), "frozen": None}
    tx = wrap(jaxfused.sgd(0.25, momentum=0.5))
    with jax.numpy_dtype_promotion("strict"):
        state = tx.init(params)
        new, after = kernels.run(lambda p, s: jaxfused.step(tx, grads, s, p), params, state)
    moved = {key: params[key] * 0.75 for key in ("wide", "narrow", "complex")}
    ref.assert_same_bits(new, params | moved)
    assert ref.types(after) == ref.types(state)


@pytest.mark.parametrize("wrap", [smallest, rounded_int8])
def test_under_the_guard_a_skipped_step_keeps_every_bit_and_the_rest_are_unchanged(backend, wrap):
    params, gradients = ref.problem([(64, 64), (5,)], "bfloat16", steps=2)
    inner = optax.chain(jaxfused.clip_by_global_norm(1.0), jaxfused.adamw(1e-4))
    inner = wrap(inner, implementation=backend.implementation)
    tx = jaxfused.skip_nonfinite(inner, loss_scale=4.0, implementation=backend.implementation)
    scaled = [optax.tree.scale(x, g) for x, g in zip((4, jnp.nan), gradients, strict=True)]
    once, twice = (backend.train(tx, params, scaled[:n], launches=3) for n in (1, 2))
    assert all(x.in_place == len(x.writes) for x in backend.launches) and not backend.copied_arrays
    ref.assert_same_bits((twice[0], twice[1].inner_state), (once[0], once[1].inner_state))
    got, unguarded = from_compact(*once)[0], backend.train(inner, params, gradients[:1])
    for key, expected in from_compact(*unguarded)[0].items():
        assert np.mean(got[key] == expected) > 0.99


def test_multi_steps_and_partition_go_outside(emulated):
    inner = optax.partition(
        {0: smallest(jaxfused.sgd(2**-12, 0.0)), 1: optax.set_to_zero()}, [0, 1]
    )
    tx, params = jaxfused.fuse(optax.MultiSteps(inner, 2)), [jnp.ones((64, 64), "bfloat16")] * 2
    weights, _ = from_compact(*emulated.train(tx, params, [params] * 5))
    assert [np.unique(x).tolist() for x in weights] == [[1 - 2**-11], [1]]
    assert not emulated.not_fused


@WRAPPERS
def test_a_derivative_passes_straight_through_the_rounding(wrap):
    def total(rate):
        tx, ones = wrap(jaxfused.sgd(rate, 0.9)), jnp.ones(3, "bfloat16")
        return jaxfused.step(tx, ones, tx.init(ones), ones)[0].sum(dtype="float32")

    assert jax.grad(total)(0.25) == -3


BRAIN = {"w": jnp.ones(2, "bfloat16")}
SGD = optax.sgd(0.1, 0.9)


@WRAPPERS
def test_a_parameter_that_comes_back_widened_is_named(wrap):
    tx = wrap(SGD)
    updates, state = tx.update(BRAIN, tx.init(BRAIN), BRAIN)
    with pytest.raises(TypeError, match=r"`params\['w'\]` had 16 bits.*widened.*jaxfused.step"):
        tx.update(BRAIN, state, {"w": BRAIN["w"] + updates["w"]})


def first_update(tx, params=BRAIN, made_for=BRAIN):
    return tx.update(BRAIN, tx.init(made_for), params)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: master_weights(SGD, bits=16), ValueError, "`bits` must be 32 or 24, but is 16"),
        (lambda: master_weights(optax.sgd), TypeError, "`inner`"),
        (lambda: stochastic_rounding(SGD, seed=-1), ValueError, "`seed`"),
        (lambda: stochastic_rounding(SGD, seed=jax.random.key(0)), TypeError, "`seed`"),
        (
            lambda: stochastic_rounding(SGD).init([np.ones(2, "f2")]),
            TypeError,
            r"\[0\]` is float16",
        ),
        (lambda: master_weights(SGD).init([jnp.ones(2, "float8_e5m2")]), TypeError, "is float8"),
        (lambda: first_update(master_weights(SGD), None), ValueError, "params=None"),
        (lambda: first_update(stochastic_rounding(SGD), None), ValueError, "params=None"),
        (
            lambda: master_weights(SGD).update(BRAIN, SGD.init(BRAIN), BRAIN),
            TypeError,
            "to_compact",
        ),
        (
            lambda: first_update(master_weights(SGD), made_for={"w": jnp.ones(2)}),
            ValueError,
            r"no master weight for `params\['w'\]`",
        ),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    "tx",
    [
        compact(master_weights(SGD)),
        compact(stochastic_rounding(SGD)),
        compact(compact(SGD)),
        master_weights(jaxfused.skip_nonfinite(stochastic_rounding(SGD))),
        stochastic_rounding(master_weights(SGD)),
    ],
)
def test_a_wrong_order_is_refused(tx):
    with pytest.raises(ValueError, match="The order is"):
        first_update(tx)


def test_the_parts_of_a_partition_get_different_noise(backend):
    parts = {name: stochastic_rounding(jaxfused.sgd(1.0)) for name in "ab"}
    params = {name: [jnp.ones((64, 64), "bfloat16")] * 2 for name in "ab"}
    tx = jaxfused.fuse(
        optax.partition(parts, {"a": "a", "b": "b"}), implementation=backend.implementation
    )
    new, _ = backend.train(tx, params, [optax.tree.scale(-(2.0**-8), params)])  # Half a place.
    for x, y in itertools.combinations(jax.tree.leaves(new), 2):
        assert np.mean(x == y) == pytest.approx(0.5, abs=0.05)


def test_a_later_link_for_other_leaves_is_allowed():
    tx = optax.chain(
        optax.masked(master_weights(SGD), [True, False]), optax.masked(SGD, [False, True])
    )
    params = [BRAIN["w"], jnp.ones(2)]
    weights, _ = from_compact(*jaxfused.step(tx, params, tx.init(params), params))
    np.testing.assert_allclose(weights, 0.9)
