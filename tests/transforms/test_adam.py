import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxfused
from tests.support import references as ref
from tests.support.backends import optax_step
from tests.support.optimizers import clip_adamw, matrices

SHAPES = [(), (0,), (1,), (3,), (127,), (1025,), (0, 4), (33, 7, 5)]


VARIANTS = {
    "scale_by_adam": ("scale_by_adam", {"b1": 0.5, "eps_root": 1e-3}),
    "adam": ("adam", {"learning_rate": 0.1}),
    "nesterov": ("adam", {"learning_rate": 0.1, "nesterov": True, "b2": 0.9, "eps": 1e-2}),
    "adamw": ("adamw", {"learning_rate": 0.1, "weight_decay": 0.3}),
    "no decay": ("adamw", {"learning_rate": jnp.float32(0.1), "weight_decay": 0}),
    "schedules and mask": (
        "adamw",
        {
            "learning_rate": optax.warmup_cosine_decay_schedule(0.01, 0.1, 2, 9),
            "weight_decay": optax.linear_schedule(0.5, 0.1, 3),
            "mask": matrices,
        },
    ),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_has_optaxs_numbers_and_state(backend, variant, standard_promotion):
    name, options = VARIANTS[variant]
    params, gradients = ref.problem(SHAPES, steps=4)
    tx = getattr(jaxfused, name)(**options, implementation=backend.implementation)
    got = backend.train(tx, params, gradients)
    expected = ref.with_optax(getattr(optax, name)(**options), params, gradients)
    ref.assert_close(got, expected)
    assert ref.types(got) == ref.types(expected)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "float64"])
def test_matches_float64_numpy(backend, dtype):
    with jax.enable_x64(dtype == "float64"):
        params, gradients = ref.problem(SHAPES[3:], dtype)
        tx = clip_adamw(backend.implementation, weight_decay=0.2)
        new, state = backend.train(tx, params, gradients, launches=2)
    got = new, state[1][0].mu, state[1][0].nu
    ref.assert_close(got, ref.numpy_adamw(params, gradients, 0.1, 1.0, 0.2), ref.TOLERANCE[dtype])
    assert ref.types(new) == ref.types(params)


def test_mixed_dtypes_in_x64_mode_all_stay(backend, x64):
    params, gradients = ref.problem([(70, 3)] * 4, ["float32", "bfloat16", "float16", "float64"])
    new, state = backend.train(clip_adamw(backend.implementation), params, gradients, launches=8)
    ref.assert_close(new, ref.numpy_adamw(params, gradients, 0.1, 1.0)[0])
    assert ref.types(new) == ref.types(params)
    assert [x.dtype.name for x in state[1][0].nu.values()] == [
        "float32",
        "bfloat16",
        "float32",
        "float64",
    ]


def test_mu_dtype_follows_optax(backend):
    params, gradients = ref.problem([(300,)])
    tx = jaxfused.adam(0.1, mu_dtype=jnp.bfloat16, implementation=backend.implementation)
    got = backend.train(tx, params, gradients)
    expected = ref.with_optax(optax.adam(0.1, mu_dtype=jnp.bfloat16), params, gradients)
    ref.assert_close(got, expected, 1e-2)
    assert ref.types(got) == ref.types(expected)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_small_float16_gradient_does_not_underflow(backend, dtype):
    tx = jaxfused.adam(1e-3, implementation=backend.implementation)
    new, state = backend.train(tx, jnp.zeros(3, dtype), [jnp.full(3, 1e-3, "float16")])
    np.testing.assert_allclose(new, -1e-3, rtol=1e-3)
    assert (new.dtype, state[0].mu.dtype, state[0].nu.dtype) == (dtype, "float32", "float32")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("grad_dtype", ["float32", "bfloat16", "float16"])
def test_no_type_drifts_even_under_a_plain_sum(dtype, grad_dtype):
    params, grads, tx = jnp.ones(3, dtype), jnp.ones(3, grad_dtype), clip_adamw()
    state = tx.init(params)
    updates, new_state = jax.eval_shape(tx.update, grads, state, params)
    assert updates.dtype == dtype
    assert ref.types(new_state) == ref.types(state)


@pytest.mark.parametrize(
    ("dtype", "grad_dtype", "options"),
    [
        ("bfloat16", "float32", {}),
        ("float32", "bfloat16", {}),
        ("float16", "float16", {}),
        ("bfloat16", "float32", {"nu_dtype": "float32"}),
        ("float32", "bfloat16", {"mu_dtype": "bfloat16"}),
        ("float32", "float32", {"mu_dtype": "bfloat16", "nu_dtype": "bfloat16"}),
        ("bfloat16", "bfloat16", {"mu_dtype": "float32", "nu_dtype": "float32"}),
        ("int32", "float32", {}),
    ],
)
def test_without_params_the_state_gives_the_dtype_of_the_updates(dtype, grad_dtype, options):
    tx = jaxfused.adam(0.1, **options)
    assert tx.update(jnp.ones(3, grad_dtype), tx.init(jnp.ones(3, dtype)))[0].dtype == dtype


@pytest.mark.parametrize("library", [jaxfused, optax])
def test_weak_types_of_the_state_stay(backend, library):
    params = {"scalar": jnp.asarray(1.0), "array": jnp.full(5, 1.0)}
    state = library.adam(0.1).init(params)
    step = optax_step(jaxfused.adam(0.1, implementation=backend.implementation))
    assert ref.types(backend.run(step, params, state, params)[1]) == ref.types(state)


def after_3000_steps_of_gradient_one(backend, **options):
    tx = jaxfused.adam(0.0, implementation=backend.implementation, **options)
    params, step = jnp.ones(8, "bfloat16"), optax_step(tx)

    def loop(params, grads):
        return jax.lax.fori_loop(0, 3000, lambda _, c: step(*c, grads), (params, tx.init(params)))

    return backend.run(loop, params, params)[1][0]


def test_slow_bfloat16_averages_do_not_stick(backend):
    state = after_3000_steps_of_gradient_one(backend, b1=0.999, b2=0.999)
    for moment in state.mu, state.nu:
        assert moment.dtype == "bfloat16"
        np.testing.assert_allclose(moment.astype("float32"), 0.95, atol=0.06)


def test_nu_dtype_float32_is_exact(backend):
    state = after_3000_steps_of_gradient_one(backend, nu_dtype="float32")
    assert (state.mu.dtype, state.nu.dtype) == ("bfloat16", "float32")
    np.testing.assert_allclose(state.nu, 1 - 0.999**3000, rtol=1e-4)


def test_unbiased_rounding_passes_nan_and_infinity_on(backend):
    tx = jaxfused.adam(0.1, implementation=backend.implementation)
    _, state = backend.train(tx, jnp.ones(3, "bfloat16"), [jnp.array([np.nan, np.inf, 0])])
    np.testing.assert_array_equal(state[0].nu.astype("float32"), [np.nan, np.inf, 0])


def test_integers_booleans_and_float0_gradients_stay(backend):
    params = {"w": jnp.ones(2), "i": jnp.array([5, 6]), "b": jnp.array([True, False])}
    params |= {"one": jnp.array([5]), "bytes": jnp.array([3, -3], "int8")}
    tx = clip_adamw(backend.implementation, weight_decay=0.5)

    def step(params, state, given):
        grads = jax.grad(lambda p: p["w"].sum(), allow_int=True)(params)
        return optax_step(tx)(params, state, grads | given)

    for given in {}, params:  # float0 gradients, then ones that look like the leaves
        state = tx.init(params)
        new, new_state = backend.run(step, params, state, given)
        np.testing.assert_allclose(new.pop("w"), 0.85, rtol=1e-5)
        ref.assert_same_bits(new, {k: x for k, x in params.items() if k != "w"})
        assert ref.types(new_state) == ref.types(state)


def test_a_float_leaf_with_a_float0_gradient_keeps_its_bits_and_moments():
    params, tx = jnp.array([-0.0, 2.0]), jaxfused.adamw(0.1, weight_decay=0.5)
    _, state = tx.update(jnp.ones(2), tx.init(params), params)
    new, new_state = jax.jit(optax_step(tx))(params, state, np.zeros(2, jax.dtypes.float0))
    ref.assert_same_bits((new, new_state[0][1:]), (params, state[0][1:]))


@pytest.mark.parametrize("params", [{}, None, [None, {}], {"empty": jnp.zeros((0, 2))}], ids=str)
def test_a_tree_with_no_elements(backend, params):
    tx = optax.chain(
        jaxfused.clip_by_global_norm(1.0), jaxfused.adam(0.1, implementation=backend.implementation)
    )
    new, state = backend.train(tx, params, [params], launches=0)
    ref.assert_same_bits(new, params)
    assert state[1][0].count == 1


@pytest.mark.filterwarnings("ignore:On plain XLA.*complex64")
def test_a_complex_leaf_runs_on_xla_beside_the_others(backend):
    params = {"z": jnp.zeros(2, "complex64"), "x": jnp.zeros(2)}
    grads = {"z": jnp.full(2, 3 + 4j, "complex64"), "x": jnp.ones(2)}
    new, _ = backend.train(
        jaxfused.adam(0.1, implementation=backend.implementation), params, [grads]
    )
    np.testing.assert_allclose(new["z"], -0.06 - 0.08j, rtol=1e-4)
    got = backend.train(clip_adamw(backend.implementation), params, [grads] * 2)
    ref.assert_close(got, ref.with_optax(ref.optax_clip_adamw(), params, [grads] * 2))


def test_python_numbers_and_numpy_arrays_are_leaves_too():
    params, grads = {"a": 1.0, "b": np.ones(3)}, {"a": 0.5, "b": np.arange(3.0)}
    got = optax_step(clip_adamw())(params, clip_adamw().init(params), grads)
    ref.assert_close(got, ref.with_optax(ref.optax_clip_adamw(), params, [grads]))


def test_inject_hyperparams_has_optaxs_state(backend):
    params, gradients = ref.problem(SHAPES)
    options = {"learning_rate": optax.linear_schedule(0.1, 0.0, 5), "weight_decay": 0.1}
    tx = optax.inject_hyperparams(jaxfused.adamw)(**options, implementation=backend.implementation)
    expected = ref.with_optax(optax.inject_hyperparams(optax.adamw)(**options), params, gradients)
    ref.assert_close(backend.train(tx, params, gradients), expected)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.filterwarnings("ignore:.*hyperparam_dtype")
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_injected_rates_and_eps_in_16_bits_mean_what_was_given(wrap, dtype, standard_promotion):
    params, tx = jnp.ones(3, dtype), optax.inject_hyperparams(jaxfused.adam)(0.125, b1=0.95)
    carry, grads = (params, tx.init(params)), jnp.array([1, 2, 0], dtype)
    for _ in range(2):
        carry = wrap(optax_step(tx))(*carry, grads)
    np.testing.assert_allclose(carry[0].astype(float), [0.75, 0.75, 1], rtol=1e-2)
    _, mu, nu = carry[1].inner_state[0]
    expected = [1 - 0.95**2, 1 - 0.999**2]
    np.testing.assert_allclose([float(mu[0]), float(nu[0])], expected, rtol=1e-2)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_inject_hyperparams_in_bfloat16_warns_and_the_cure_works(wrap):
    params, make = jnp.ones(3, "bfloat16"), optax.inject_hyperparams
    with pytest.warns(UserWarning, match="hyperparam_dtype"):
        wrap(make(jaxfused.adamw)(0.25).init)(params)
    tx = make(jaxfused.adamw, hyperparam_dtype=jnp.float32)(0.25)
    new, _ = wrap(optax_step(tx))(params, tx.init(params), params)
    ref.assert_same_bits(new, jnp.full(3, 0.75, "bfloat16"))


def test_a_mask_sees_the_parameters_own_dtypes(backend):
    def narrow(tree):
        return jax.tree.map(lambda x: x.dtype == jnp.bfloat16, tree)

    params = [jnp.ones(2, "bfloat16"), jnp.ones(2, "float32")]
    tx = jaxfused.adamw(0.5, weight_decay=1.0, mask=narrow, implementation=backend.implementation)
    new, _ = backend.train(tx, params, [optax.tree.zeros_like(params)])
    assert [x.tolist() for x in new] == [[0.5, 0.5], [1, 1]]


@pytest.mark.parametrize("grad", [None, np.zeros((), jax.dtypes.float0)], ids=["None", "float0"])
def test_a_random_key_among_the_parameters_stays(backend, grad):
    params = {"key": jax.random.key(7), "w": jnp.ones(2)}
    tx = clip_adamw(backend.implementation, weight_decay=0.0, mu_dtype="bfloat16")

    def step(params, state):
        return jaxfused.step(tx, {"key": grad, "w": params["w"]}, state, params)

    new, _ = backend.run(step, params, tx.init(params=params))
    assert new["key"] == params["key"]
    np.testing.assert_allclose(new["w"], 0.9, rtol=1e-5)
