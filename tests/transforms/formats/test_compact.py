"""`compact`: moments in 8 or 16 bits."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax

import jaxfused
from jaxfused import compact, from_compact, to_compact
from jaxfused.bench import trees
from tests.support import references as ref
from tests.support.backends import optax_step
from tests.support.formats import distance, numpy_moments, smallest

pytestmark = pytest.mark.usefixtures("standard_promotion")


def test_each_leaf_gets_the_documented_layout():
    shapes = [(64, 96), (2, 256, 16), (512, 8), (1024, 12), (1024, 6), (4095,), (), (0, 32)]
    params = [jnp.ones(shape, "bfloat16") for shape in shapes]
    params += [jnp.ones(4096, dtype) for dtype in ("complex64", "int8")]
    state = compact(jaxfused.adam(0.1)).init(params)
    _, mu, nu = state.inner_state[0]
    rest = ["bfloat16", *["float32"] * 3, "complex64", "int8"]
    assert [x.dtype for x in mu] == ["int8"] * 4 + rest
    assert [x.dtype for x in nu] == ["uint8"] * 4 + rest
    for scales in state.scales:
        assert [x.shape for x in scales[:4]] == [(64, 3), (2, 256, 1), (512, 1), (1024, 3)]
        assert {x.dtype.name for x in scales[:4]} == {"uint8"} and scales[4:] == [None] * 6
    state = compact(optax.adam(0.1), group_size=8).init(params[:4])
    assert [x.shape[-1] for x in state.scales[0]] == [12, 2, 1, 3]
    state = compact(optax.adam(0.1), moments=jnp.bfloat16).init(params[:8])
    assert {x.dtype.name for x in state.inner_state[0].nu} == {"bfloat16"}


def test_llama_takes_under_5_2_bytes_a_parameter_and_one_pass_in_place():
    params = [jax.ShapeDtypeStruct(shape, "bfloat16") for shape in trees.llama()[:10]]
    tx = optax.chain(jaxfused.clip_by_global_norm(1.0), smallest(jaxfused.adamw(1e-3)))
    stored = jax.tree.leaves((params, jax.eval_shape(tx.init, params)))
    assert sum(x.size * x.dtype.itemsize for x in stored) < 5.07 * optax.tree.size(params)
    plan = jaxfused.explain(tx, params)
    assert plan.bytes_per_parameter == pytest.approx(14.125, abs=0.001) and not plan.not_fused
    assert (
        [x.in_place for x in plan.launches] == [len(x.writes) for x in plan.launches] == [0, 6, 4]
    )


def test_init_makes_no_float32_moment(kernels):
    params, tx = [jnp.ones((512, 1024), "bfloat16")] * 4, smallest(jaxfused.adagrad(0.1))
    assert jax.make_jaxpr(tx.init)(params).eqns[0].primitive.name == "jit"  # Also outside one.
    compiled = jax.jit(tx.init).lower(params).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * optax.tree.size(params) / 2
    assert " reduce(" in compiled.as_text()  # Otherwise XLA took the maxima as it compiled.


ADAM = compact(optax.scale_by_adam())


def converted(mu, nu):
    return to_compact(ADAM, mu, optax.ScaleByAdamState(jnp.int32(0), mu, nu))


@given(st.integers(-15, 15), st.floats(0, 6), st.integers(0, 99))
def test_random_moments_keep_their_relative_precision_and_no_second_one_vanishes(
    power, spread, seed
):
    rng = np.random.default_rng(seed)
    mu = np.float32(rng.normal(size=(64, 64)) * 10 ** (power + rng.uniform(-spread, 0, (64, 64))))
    nu = np.maximum(mu**2, np.float32(2.0**-126))
    params, state = converted(mu, nu)
    _, got_mu, got_nu = from_compact(params, state)[1]
    for got, codes, scales, x, reach in zip(
        (got_mu, got_nu), state.inner_state[1:], state.scales, (mu, nu), (17, 30), strict=True
    ):
        np.testing.assert_array_equal(got, numpy_moments(codes, scales))
        least = 2.0**-reach * np.abs(x).reshape(-1, 32).max(1).repeat(32).reshape(x.shape)
        assert (np.abs(got - x) <= np.maximum(np.abs(x) / 16, least)).all()
    assert (got_nu > 0).all() and (np.abs(got_mu) <= 1.2 * np.sqrt(got_nu)).all()


def test_nan_infinity_and_signed_zeros_survive(backend):
    bits = [0x7FFFFFFF, 0xFFFFFFFF, 0x7F800000, 0xFF800000, 0, 0x80000000]
    grads = jnp.asarray(np.array(bits, np.uint32).view(np.float32)[:, None].repeat(1024, 1))
    keep = optax.GradientTransformation(
        optax.scale_by_adam().init, lambda g, state, _: (g, state._replace(mu=g, nu=g * g))
    )
    tx = compact(keep, implementation=backend.implementation)
    _, mu, nu = from_compact(*backend.train(tx, jnp.ones((6, 1024)), [grads]))[1]
    np.testing.assert_array_equal((mu, nu), (grads, grads * grads))
    assert np.signbit(mu[4:, 0]).tolist() == [False, True]


@pytest.mark.parametrize(("moments", "error"), [("int8", 0.06), ("bfloat16", 0.005)])
def test_adamw_stays_near_float64_over_uneven_gradients(backend, moments, error):
    shapes = [(33, 160), (300, 16), (515, 8), (1027, 4), (1001, 5)]
    params, gradients = ref.problem(shapes, steps=4)
    sizes = jax.tree.map(lambda x: 10 ** jnp.clip(x, -1.5, 1.5), params)
    gradients = [optax.tree.mul(grads, sizes) for grads in gradients]
    tx = compact(jaxfused.adamw(0.1), moments=moments, implementation=backend.implementation)
    new, state = backend.train(tx, params, gradients, launches=5 if moments == "int8" else 1)
    assert not backend.copied_arrays and not (backend.planned and backend.not_fused)
    expected, *expected_moments = ref.numpy_adamw(params, gradients, 0.1)
    for key, start in params.items():
        assert distance(new[key], expected[key], start) < error
        for got, want in zip(from_compact(new, state)[1][0][1:], expected_moments, strict=True):
            assert distance(got[key] / sizes[key], want[key] / sizes[key]) < 2 * error


def test_the_kernels_write_the_codes_that_plain_xla_does(kernels):
    params, gradients = ref.problem([(3301, 160), (300, 16), (515, 8), (1027, 4)], "bfloat16")
    exact = optax.chain(optax.trace(0.5), optax.scale(2**-4))  # No product rounds.
    expected = ref.with_optax(smallest(exact, implementation="xla"), params, gradients)
    ref.assert_same_bits(kernels.train(smallest(exact), params, gradients, launches=4), expected)
    fresh = kernels.run(optax_step(smallest(exact)), *expected, gradients[0])
    assert not any(launch.in_place for launch in kernels.launches)
    plain = jax.jit(optax_step(smallest(exact, implementation="xla")))
    ref.assert_same_bits(fresh, plain(*expected, gradients[0]))


@pytest.mark.parametrize(("moments", "spread"), [("int8", 0.25), ("bfloat16", 0.05)])
def test_a_slow_moment_neither_sticks_nor_drifts(backend, moments, spread):
    tx = compact(jaxfused.adam(0.1), moments=moments, implementation=backend.implementation)
    ones = jnp.ones((64, 64))

    def run(state, grads, steps):
        return lax.fori_loop(0, steps, lambda _, x: optax_step(tx)(*x, grads), (ones, state))

    grown = backend.run(lambda state: run(state, ones, 3000), tx.init(ones))
    decayed = backend.run(lambda state: run(state, 0 * ones, 1000), grown[1])
    for carry, expected in (grown, 1 - 0.999**3000), (decayed, 0.999**1000 - 0.999**4000):
        nu = optax.tree.get(from_compact(*carry)[1], "nu")
        assert nu.mean() == pytest.approx(expected, rel=0.02)
        assert nu.std() < 2 * spread * expected


@pytest.mark.parametrize("ratio", [1e-3, 1e-5])
def test_a_small_first_moment_builds_up_beside_a_large_one(backend, ratio):
    tx = compact(optax.sgd(1.0, momentum=0.99), implementation=backend.implementation)
    zeros = jnp.zeros((512, 32))
    grads, step = (zeros + ratio).at[:, 0].set(1), optax_step(tx)
    start = to_compact(tx, zeros, (optax.TraceState(zeros.at[:, 0].set(100)), optax.EmptyState()))
    new, _ = backend.run(lambda x: lax.fori_loop(0, 200, lambda _, x: step(*x, grads), x), start)
    expected = -ratio * np.sum((1 - 0.99 ** np.arange(1, 201)) / 0.01)
    assert new[:, 1:].mean() == pytest.approx(expected, rel=0.03)


def moved(backend, tx, grads, steps):
    """The weights after these steps from zero, where `grads` is a function of the step."""

    def run(zeros):
        body = lambda i, carry: optax_step(tx)(*carry, grads(i))  # noqa: E731
        return lax.fori_loop(0, steps, body, (zeros, tx.init(zeros)))[0]

    return backend.run(run, jnp.zeros((64, 64))) if backend else jax.jit(run)(jnp.zeros((64, 64)))


@pytest.mark.parametrize(
    "make",
    [
        lambda lib: lib.adam(1e-3),
        lambda lib: lib.adam(1e-3, b2=0.95),
        lambda lib: lib.rmsprop(1e-3, 0.999, eps=1e-16),
    ],
    ids=["adam", "fast adam", "rmsprop"],
)
def test_a_spike_leaves_its_neighbours_their_speed(backend, make):
    # A row for each size of spike and each step that it comes in, the first included.
    sizes, when = np.meshgrid(np.float32([1, 1e2, 1e4, 1e8, 1e14, 1e18, 1e20, 1e30]), [0, 10])
    sizes, when = np.tile(sizes.ravel(), 4), np.tile(when.ravel(), 4)

    def grads(i):
        return jnp.full((64, 64), 1e-3).at[:, 0].set(jnp.where(i == when, sizes, 1e-3))

    tx = compact(make(jaxfused), implementation=backend.implementation)
    got, expected = moved(backend, tx, grads, 300), moved(None, make(optax), grads, 300)
    np.testing.assert_allclose(got[:, 1:32].mean(1), expected[:, 1], rtol=0.15)
    assert (abs(got[:, 0]) < 1.2 * abs(expected[:, :2]).max(1)).all()  # The moments agree.


def test_three_spikes_in_a_row_leave_the_neighbours_their_speed():
    def grads(i):
        return jnp.full((64, 64), 1e-3).at[:, 0].set(jnp.where(abs(i - 21) <= 1, 1e4, 1e-3))

    got = moved(None, compact(jaxfused.adam(1e-3)), grads, 300)
    assert got[:, 1:32].mean() == pytest.approx(-0.3, rel=0.15)


def test_a_group_that_rises_as_a_whole_is_not_held_back(backend):
    def grads(i):
        return jnp.where(i == 5, 1e3, 1e-6) * jnp.linspace(1, 2, 64) * jnp.ones((64, 1))

    tx = compact(jaxfused.adam(1e-3), implementation=backend.implementation)
    assert distance(moved(backend, tx, grads, 50), moved(None, optax.adam(1e-3), grads, 50)) < 0.15


@pytest.mark.parametrize(("ratio", "share"), [(1e4, 1), (1e5, 0.44), (1e6, 0.06)])
def test_steadily_smaller_neighbours_move_as_the_docs_say(ratio, share):
    grads = jnp.ones((64, 64)).at[:, ::32].set(ratio)
    got = moved(None, compact(jaxfused.adam(1e-3)), lambda _: grads, 300)
    assert got[:, 1:32].mean() / -0.3 == pytest.approx(share, rel=0.25)


def test_a_trace_that_rounds_to_zero_is_still_dampened(backend):
    grads = jnp.full((64, 64), 1e-7).at[:, ::32].set(1.0)
    tx = compact(jaxfused.sgd(1.0, 0.9, dampening=0.9), implementation=backend.implementation)
    got = moved(backend, tx, lambda _: grads, 100)
    assert got[:, 1:32].mean() == pytest.approx(-100 * 1e-7, rel=0.3)  # The trace is the gradient.


OPTIMIZERS = {
    "adan": lambda lib: lib.adan(0.1),
    "lion": lambda lib: lib.lion(0.1),
    "lamb": lambda lib: lib.lamb(0.1),
    "adagrad": lambda lib: lib.adagrad(0.1),
    "rmsprop": lambda lib: lib.rmsprop(0.1, momentum=0.9),
    "corrected rmsprop": lambda lib: lib.rmsprop(0.1, bias_correction=True),
    "muon": lambda lib: getattr(lib, "contrib", lib).muon(0.1),
    "normuon": lambda _: jaxfused.normuon(0.1),
    "adabelief": lambda _: optax.adabelief(0.1),
    "injected": lambda _: optax.inject_hyperparams(optax.adamw)(0.1),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_known_state_is_compacted_and_follows_optax(kernels, name):
    params, gradients = ref.problem([(64, 64)])
    new, state = kernels.train(compact(OPTIMIZERS[name](jaxfused)), params, gradients)
    expected, _ = ref.with_optax(OPTIMIZERS[name](optax), params, gradients)
    assert distance(*jax.tree.leaves((new, expected, params))) < (0.2 if name == "lion" else 0.08)
    wide = [x for x in jax.tree.leaves(state) if x.size == 4096 and x.dtype.itemsize > 1]
    assert len(wide) == (name == "adan")  # Its last gradient is no moment.


def test_soap_beside_a_known_optimizer_keeps_its_whole_state():
    params = dict.fromkeys("ab", jnp.ones((64, 64)))
    tx = optax.partition({"a": optax.adam(0.1), "b": jaxfused.soap()}, {"a": "a", "b": "b"})
    parts = compact(tx).init(params).inner_state.inner_states
    assert parts["a"].inner_state[0].mu["a"].dtype == jnp.int8
    ref.assert_same_bits(parts["b"], tx.init(params).inner_states["b"])


def test_updates_have_the_parameters_dtypes_or_else_the_gradients():
    tx, params = compact(optax.adam(0.1)), [jnp.ones(4096, "bfloat16"), jnp.ones(2, "float16")]
    for given_params in params, None:
        updates, _ = tx.update(params, tx.init(params), given_params)
        ref.assert_close(updates, optax.tree.scale(-0.1, params))
        assert ref.types(updates) == ref.types(params)


X = {"w": jnp.ones(2)}
INJECTED = optax.inject_hyperparams(lambda b2, wrap: wrap(optax.adam(0.1, b2=b2)), "wrap")
STATE = optax.scale_by_adam().init(X)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: compact(ADAM, moments="int4"), ValueError, "`moments`.*'int4'"),
        (lambda: compact(ADAM, group_size=64), ValueError, "`group_size`.*64"),
        (
            lambda: to_compact(INJECTED(0.999, smallest), X, INJECTED(0.999, lambda x: x).init(X)),
            ValueError,
            r"round `state.hyperparams\['b2'\]` to bfloat16.*hyperparam_dtype",
        ),
        (lambda: compact(optax.sgd(0.1)).init(X), ValueError, "finds no moments"),
        (lambda: compact(jaxfused.amsgrad(0.1)).init(X), ValueError, "ScaleByAdamState"),
        (lambda: compact(jaxfused.soap()).init(X), ValueError, "is SOAP.*`one_sided`"),
        (lambda: ADAM.update(X, STATE, X), TypeError, "to_compact"),
        (lambda: to_compact(optax.adam(0.1), X, STATE), ValueError, "`tx` holds no"),
        (lambda: to_compact(ADAM, X, (STATE,)), ValueError, r"`state.count` is missing"),
        (lambda: to_compact(ADAM, {"w": jnp.ones(3)}, STATE), ValueError, r"mu\['w'\]` has shape"),
        (lambda: to_compact(ADAM, X, STATE, dtype="int8"), ValueError, "`dtype`.*int8"),
        (lambda: to_compact(ADAM, X, STATE, dtype={"v": "float16"}), TypeError, "`dtype`"),
        (lambda: from_compact(ADAM.init(X), X), ValueError, r"from_compact\(params, state\)"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_compact_state_without_its_wrapper_names_the_conversion():
    tx, params = jaxfused.adamw(0.1), jnp.ones(8)
    with pytest.raises(TypeError, match=r"has an array in its place.*from_compact"):
        tx.update(params, compact(tx).init(params), params)
