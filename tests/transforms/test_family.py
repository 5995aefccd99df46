"""What holds for every optimizer. Adam's own details are in `test_adam.py`."""

import inspect
import re

import chex
import jax
import jax.flatten_util
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxfused
from tests.support import references as ref
from tests.support.backends import optax_step
from tests.support.optimizers import OPTIMIZERS, matrices

SHAPES = [(), (0,), (1,), (3,), (127,), (1025,), (33, 7, 5)]
SCHEDULE = optax.linear_schedule(0.1, 0.02, 3)


DECAY = {"learning_rate": SCHEDULE, "weight_decay": SCHEDULE, "mask": matrices}
MAIN = {
    "sgd": ("sgd", {}),
    "momentum": ("sgd", {"momentum": 0.9}),
    "adagrad": ("adagrad", {}),
    "lamb": ("lamb", {"weight_decay": 0.1}),
    "amsgrad": ("amsgrad", {}),
    "rmsprop": ("rmsprop", {}),
    "adan": ("adan", {}),
    "lion": ("lion", {}),
}
VARIANTS = MAIN | {
    "nesterov": ("sgd", {"learning_rate": SCHEDULE, "momentum": 0.5, "nesterov": True}),
    "adagrad from 0": ("adagrad", {"initial_accumulator_value": 0.0, "eps": 1e-2}),
    "lamb with decay": ("lamb", DECAY | {"b1": 0.5, "b2": 0.8, "eps_root": 1e-2}),
    "amsgrad, mu biased": ("amsgrad", {"b2": 0.5, "bias_correction_mu": False, "eps": 0.1}),
    "amsgrad, nu biased": ("amsgrad", {"b2": 0.5, "bias_correction_nu": False, "eps_root": 0.1}),
    "rmsprop as in torch": ("rmsprop", {"eps_in_sqrt": False, "eps": 0.1, "momentum": 0.8}),
    "rmsprop, corrected": ("rmsprop", {"bias_correction": True, "initial_scale": 0.5}),
    "centered": ("rmsprop", {"centered": True, "momentum": 0.5, "nesterov": True, "decay": 0.7}),
    "centered, corrected": ("rmsprop", {"centered": True, "bias_correction": True, "eps": 0.1}),
    "adan with decay": ("adan", DECAY | {"b1": 0.5, "b2": 0.6, "b3": 0.7, "eps": 0.1}),
    "lion with decay": ("lion", DECAY | {"b1": 0.3, "b2": 0.6}),
}
NAMES = list(dict.fromkeys(name for name, _ in MAIN.values()))
each = pytest.mark.parametrize("variant", MAIN)


def make(variant, library=jaxfused, **more):
    name, options = VARIANTS[variant]
    return getattr(library, name)(**{"learning_rate": 0.1} | options | more)


def test_every_optimizer_is_tested_here_or_in_a_file_of_its_own():
    missing = set(OPTIMIZERS) - {*NAMES, "adam", "adamw", "muon", "normuon", "soap"}
    assert not missing, f"Add {missing} to MAIN."


@pytest.mark.parametrize("variant", VARIANTS)
def test_has_optaxs_numbers_and_state(backend, variant, standard_promotion):
    params, gradients = ref.problem(SHAPES, steps=4)
    got = backend.train(make(variant, implementation=backend.implementation), params, gradients)
    expected = ref.with_optax(make(variant, optax), params, gradients)
    ref.assert_close(got, expected, 1e-4)
    assert ref.types(got) == ref.types(expected)
    assert not backend.planned or not (backend.not_fused or backend.copied_arrays)


@pytest.mark.parametrize(
    "name", [*NAMES, "adam", "adamw", "scale_by_adam", "clip_by_global_norm", "set_to_zero"]
)
def test_has_optaxs_arguments_and_adds_only_keywords_without_a_numeric_default(name):
    ours, theirs = (
        list(inspect.signature(getattr(x, name)).parameters.values()) for x in (jaxfused, optax)
    )
    facts = [(p.name, p.kind, p.default) for p in ours]
    assert facts[: len(theirs)] == [(p.name, p.kind, p.default) for p in theirs]
    for _, kind, default in facts[len(theirs) :]:
        assert kind is inspect.Parameter.KEYWORD_ONLY
        assert default is None or default is True


@each
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64"])
def test_other_dtypes_follow_optax_in_float64(kernels, variant, dtype):
    with jax.enable_x64(dtype == "float64"):
        params, gradients = ref.problem([(127,), (33, 7, 5)], dtype, steps=2)
        tx = make(variant, implementation="pallas")
        got = kernels.train(tx, params, gradients)
        assert ref.types(got) == ref.types((params, tx.init(params)))
    assert not kernels.not_fused
    stored = {x.dtype.name for x in jax.tree.leaves(got[1])} - {"int32"}
    widened = dtype == "float16" or (variant, dtype) == ("adagrad", "bfloat16")
    assert stored <= {"float32" if widened else dtype}
    with jax.enable_x64():
        wide = optax.tree.cast((params, gradients), "float64")
        ref.assert_close(got, ref.with_optax(make(variant, optax), *wide), ref.TOLERANCE[dtype])


@each
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_no_type_drifts_whatever_the_gradients_dtype(variant, dtype):
    params, tx = jnp.ones(3, dtype), make(variant)
    state = tx.init(params)
    for grad_dtype in "float32", "bfloat16", "float16":
        updates, new_state = jax.eval_shape(tx.update, jnp.ones(3, grad_dtype), state, params)
        assert updates.dtype == dtype
        assert ref.types(new_state) == ref.types(state)


@pytest.mark.parametrize(
    ("variant", "argument"),
    [("momentum", "accumulator_dtype"), ("amsgrad", "mu_dtype"), ("lion", "mu_dtype")],
)
def test_a_chosen_dtype_of_state_follows_optax(variant, argument):
    params, gradients = ref.problem([(30,)])
    got, expected = (
        ref.with_optax(make(variant, x, **{argument: jnp.bfloat16}), params, gradients)
        for x in (jaxfused, optax)
    )
    ref.assert_close(got, expected, 2e-2)
    assert ref.types(got) == ref.types(expected)


@each
def test_a_small_float16_gradient_moves_a_float32_parameter_as_in_float32(kernels, variant):
    params, grads = jnp.zeros(3), jnp.full(3, 1e-4, "float16")
    got = kernels.train(make(variant, implementation="pallas"), params, [grads])
    ref.assert_close(got, ref.with_optax(make(variant, optax), params, [grads.astype("float32")]))


@each
def test_leaves_that_cannot_be_trained_stay(kernels, variant):
    params = {"w": jnp.ones(2), "i": jnp.array([5, 6]), "b": jnp.array([True, False])}
    params |= {"frozen": jnp.array([-0.0, 2]), "none": jnp.ones(2), "key": jax.random.key(1)}
    nothing = np.zeros(2, jax.dtypes.float0)
    grads = {"i": params["i"], "b": nothing, "frozen": nothing, "none": None, "key": None}
    tx = make(variant, implementation="pallas")

    def step(params, state):
        return jaxfused.step(tx, grads | {"w": params["w"]}, state, params)

    new, state = kernels.run(step, params, tx.init(params))
    alone, _ = ref.with_optax(make(variant, optax), params["w"], [params["w"]])
    ref.assert_close(new.pop("w"), alone)
    assert new.pop("key") == params["key"]
    ref.assert_same_bits(new, {k: params[k] for k in new})
    assert ref.types(state) == ref.types(tx.init(params))


@each
def test_disable_jit_has_the_same_numbers(variant):
    params, gradients = ref.problem([(3,)], steps=2)
    with jax.disable_jit():
        got = ref.with_optax(make(variant), params, gradients)
    ref.assert_close(got, ref.with_optax(make(variant, optax), params, gradients), 1e-4)


@each
def test_a_tree_with_no_leaves(variant):
    tx = make(variant)
    assert jax.jit(optax_step(tx))({}, tx.init({}), {})[0] == {}


@pytest.mark.parametrize("variant", [*MAIN, "centered"])
def test_complex_leaves_have_optaxs_numbers(variant, standard_promotion):
    params = jnp.array([1 - 1j, 2j])
    gradients = [jnp.array([3 + 4j, -1j]), jnp.array([1j, 0.5])]
    got = ref.with_optax(make(variant), params, gradients)
    ref.assert_close(got, ref.with_optax(make(variant, optax), params, gradients), 1e-4)


@each
def test_the_derivative_through_a_step_is_optaxs(variant, standard_promotion):
    params, gradients = ref.problem([(5,)], steps=2)

    def derivative(library):
        def after(rate, gradients):
            tx = make(variant, library, learning_rate=rate)
            return jnp.sum(ref.with_optax(tx, params, gradients)[0]["leaf0000"] ** 2)

        return jax.grad(after, (0, 1))(0.1, gradients)

    got, expected = (jax.flatten_util.ravel_pytree(derivative(x))[0] for x in (jaxfused, optax))
    ref.assert_close(got, expected, 1e-3)


@pytest.mark.parametrize("name", NAMES)
def test_inject_hyperparams_has_optaxs_state(name, standard_promotion):
    params, gradients = ref.problem([(5,)])
    got, expected = (
        ref.with_optax(optax.inject_hyperparams(getattr(x, name))(SCHEDULE), params, gradients)
        for x in (jaxfused, optax)
    )
    ref.assert_close(got, expected, 1e-4)


@pytest.mark.parametrize("variant", sorted(MAIN.keys() - {"sgd", "adagrad"}))
def test_inject_hyperparams_in_bfloat16_warns(variant):
    name, options = MAIN[variant]
    with pytest.warns(UserWarning, match="hyperparam_dtype"):
        optax.inject_hyperparams(getattr(jaxfused, name))(0.1, **options).init(
            jnp.ones(2, "bfloat16")
        )


@each
def test_a_gradient_of_another_shape_is_named(variant):
    tx, params = make(variant), {"w": jnp.ones((2, 3))}
    message = "`grads['w']` has shape (3,), but `params['w']` has shape (2, 3)"
    with pytest.raises(ValueError, match=re.escape(message)):
        tx.update({"w": jnp.ones(3)}, tx.init(params), params)


@each
def test_a_call_without_params_works_or_fails_as_optaxs_does(variant):
    params = jnp.ones(3, "bfloat16")
    tx = make(variant)
    if variant in ("lamb", "adan", "lion"):
        with pytest.raises(ValueError, match="params"):
            tx.update(params, tx.init(params))
    else:
        ref.assert_same_bits(*(tx.update(params, tx.init(params), p) for p in (None, params)))


@pytest.mark.parametrize(
    ("variant", "options", "field", "spread"),
    [
        ("amsgrad", {}, "nu", 0),
        ("lion", {"b2": 0.999}, "mu", 0),
        ("adan", {"b1": 0.999}, "m", 0),
        ("rmsprop", {"decay": 0.999, "bias_correction": True}, "nu", 0),
        # Without a step count the state is float32, unless the user chooses otherwise.
        ("rmsprop", {"decay": 0.999}, "nu", 0),
        ("momentum", {"momentum": 0.999}, "trace", 0),
        ("adagrad", {}, "sum_of_squares", 0),
        ("momentum", {"momentum": 0.999, "accumulator_dtype": "bfloat16"}, "trace", 1),
    ],
)
def test_slow_bfloat16_state_does_not_stick(kernels, variant, options, field, spread):
    def mean_after(tx, grads):
        params, step = jnp.ones_like(grads[0]), optax_step(tx)
        carry, _ = jax.lax.scan(lambda c, g: (step(*c, g), None), (params, tx.init(params)), grads)
        return optax.tree.get(carry[1], field).astype("float32").mean()

    grads = 1 + ref.draw([(3000, 64)], scale=spread)["leaf0000"]
    tx = make(variant, implementation="pallas", **options)
    got = kernels.run(lambda grads: mean_after(tx, grads), grads.astype("bfloat16"))
    with jax.numpy_dtype_promotion("standard"):
        wide = {name: x for name, x in options.items() if name != "accumulator_dtype"}
        right = mean_after(make(variant, optax, **wide), grads)
    np.testing.assert_allclose(got, right, rtol=0.06)


@pytest.mark.parametrize(("decay", "dtype"), [(0.999, None), (0.99, "bfloat16")])
def test_bfloat16_momentum_decays_without_gradients(backend, decay, dtype):
    tx = jaxfused.sgd(1e-3, decay, accumulator_dtype=dtype, implementation=backend.implementation)
    grads, step = ref.draw([(256,)], "bfloat16")["leaf0000"], optax_step(tx)

    def run(grads):
        carry = step(grads, tx.init(grads), grads)
        return jax.lax.fori_loop(0, 1000, lambda _, x: step(*x, 0 * grads), carry)[1][0].trace

    ratios = backend.run(run, grads).astype("float32") / grads.astype("float32")
    np.testing.assert_allclose(ratios, decay**1000, rtol=0.9 if dtype else 1e-3)


def test_the_dtype_of_state_is_the_same_for_a_traced_decay_rate():
    tx = optax.inject_hyperparams(jaxfused.sgd, hyperparam_dtype=jnp.float32)(0.1, 0.5)
    params = jnp.ones(2, "bfloat16")
    assert ref.types(tx.init(params)) == ref.types(jax.jit(tx.init)(params))


def test_a_centered_variance_that_rounds_below_zero_gives_no_nan(kernels):
    tx = jaxfused.rmsprop(1e-3, decay=0.5, centered=True, implementation="pallas")
    grads = jnp.linspace(1, 9, 200).astype("bfloat16")
    chex.assert_tree_all_finite(kernels.train(tx, grads, [grads] * 30)[0])


def test_set_to_zero_keeps_every_bit_and_launches_nothing(backend):
    params = {"w": jnp.array([1.5, 2], "bfloat16"), "i": jnp.array([5])}
    grads = {"w": jnp.array([jnp.nan, 1]), "i": np.zeros(1, jax.dtypes.float0)}
    tx = jaxfused.set_to_zero(implementation=backend.implementation)
    assert tx.init(params) == optax.set_to_zero().init(params)
    assert tx.update(grads, tx.init(params), params)[0]["w"].dtype == "bfloat16"
    new, _ = backend.run(lambda p: jaxfused.step(tx, grads, tx.init(p), p), params, launches=0)
    ref.assert_same_bits(new, params)
