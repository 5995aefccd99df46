"""Muon's arguments, state and leaves. The iteration itself is in `test_newton_schulz.py`."""

import inspect
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization
from jax.flatten_util import ravel_pytree
from optax.contrib import MuonDimensionNumbers as Numbers

import jaxfused
from tests.support import references as ref
from tests.support.backends import optax_step

SHAPES = [(8, 24), (8, 24), (20, 6), (7, 7), (1, 5), (3, 4, 5), (9,), ()]
FEW = [(6, 16), (7, 5), (3,)]
SCHEDULE = optax.linear_schedule(0.1, 0.02, 3)
VARIANTS = {
    "decay": {
        "learning_rate": SCHEDULE,
        "weight_decay": 0.3,
        "weight_decay_mask": lambda tree: jax.tree.map(lambda x: x.shape[0] == 6, tree),
        "consistent_rms": 0.2,
    },
    "adam": {"adam_b1": 0.5, "adam_b2": 0.7, "adam_weight_decay": 0.2, "adam_learning_rate": 0.3},
    "plain momentum": {"nesterov": False, "beta": 0.6, "eps": 0.5, "ns_steps": 2},
    "adaptive": {"adaptive": True, "ns_coeffs": "dion"},
    "own coefficients": {"ns_coeffs": (2, -1.5, 0.5), "ns_steps": 6, "adam_eps_root": 0.1},
    "spectral": {"preconditioning": "spectral", "eps": 0.5},
    "aol": {"preconditioning": "aol"},
    "schatten": {"preconditioning": "schatten"},
}


pytestmark = pytest.mark.usefixtures("exact_products")


def optaxs(params, gradients, learning_rate=0.1, **options):
    with jax.numpy_rank_promotion("allow"):
        return ref.with_optax(optax.contrib.muon(learning_rate, **options), params, gradients)


@pytest.mark.parametrize("name", ["muon", "scale_by_muon"])
def test_has_optaxs_arguments(name):
    ours, theirs = (
        [(p.name, p.kind, p.default) for p in inspect.signature(fn).parameters.values()]
        for fn in (getattr(jaxfused, name), getattr(optax.contrib, name))
    )
    assert ours[: len(theirs)] == theirs


def test_has_optaxs_numbers_and_state_in_three_launches(backend):
    params, gradients = ref.problem(SHAPES)
    tx = jaxfused.muon(0.1, implementation=backend.implementation)
    got, expected = backend.train(tx, params, gradients, launches=3), optaxs(params, gradients)
    ref.assert_close(got, expected)
    assert ref.types(got) == ref.types(expected)
    assert not backend.planned or not backend.not_fused


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_argument_does_as_in_optax(kernels, variant):
    params, gradients = ref.problem(FEW)
    options = {"learning_rate": 0.1} | VARIANTS[variant]
    got = kernels.train(jaxfused.muon(**options), params, gradients)
    ref.assert_close(got, optaxs(params, gradients, **options), 1e-4)


@pytest.mark.parametrize("preconditioning", ["aol", "schatten"])
def test_a_tiny_gradient_meets_optaxs_floor(preconditioning):
    params, grads = ref.draw(FEW, scale=0), ref.draw(FEW, scale=1e-6)
    got = ref.with_optax(jaxfused.muon(0.1, preconditioning=preconditioning), params, [grads])
    ref.assert_close(got, optaxs(params, [grads], preconditioning=preconditioning), 1e-4)


def test_dimension_numbers_make_matrices_of_kernels_and_stacks(kernels):
    params, gradients = ref.problem([(3, 3, 2, 5), (3, 3, 2, 5), (4, 3, 9), (4, 8), (4, 8)])
    entries = [*[Numbers((0, 1, 2), -1)] * 2, Numbers(2, 0), Numbers(1, 0), None]
    options = {"muon_weight_dimension_numbers": dict(zip(params, entries, strict=True))}
    got = kernels.train(jaxfused.muon(0.1, **options), params, gradients)
    ref.assert_close(got, optaxs(params, gradients, **options))


def test_each_matrix_of_a_stack_has_a_norm_of_its_own():
    x = ref.draw([(4, 9)])["leaf0000"]
    grads = jnp.stack([x, 1e30 * x])
    tx = jaxfused.muon(1.0, muon_weight_dimension_numbers=lambda _: Numbers(2, 1))
    got, _ = ref.with_optax(tx, jnp.zeros_like(grads), [grads])
    ref.assert_close(got, -np.stack([ref.numpy_newton_schulz(x)] * 2))


def test_a_tree_of_dimension_numbers_works_under_a_mask():
    params, gradients = ref.problem(FEW, steps=1)
    numbers = dict(zip(params, [Numbers(1, 0), Numbers(), None], strict=True))
    mask = dict(zip(params, [True, False, True], strict=True))
    with jax.numpy_rank_promotion("allow"):
        got, expected = (
            ref.with_optax(
                optax.masked(muon(0.1, muon_weight_dimension_numbers=numbers), mask),
                params,
                gradients,
            )
            for muon in (jaxfused.muon, optax.contrib.muon)
        )
    ref.assert_close(got, expected)


def test_explain_says_which_leaf_went_where():
    params, tx = {"dense": jnp.ones((4, 4)), "conv": jnp.ones((3, 3, 2, 2))}, jaxfused.muon(0.1)
    whole = jaxfused.explain(jax.jit(optax_step(tx)), params, tx.init(params), params)
    for plan in jaxfused.explain(optax.chain(optax.clip(1), tx), params), whole:
        assert plan.groups == {"muon": ("['dense']",), "adam": ("['conv']",)}
        assert "Adam takes params['conv']." in repr(plan)
    assert not jaxfused.explain(
        optax.partition({"muon": jaxfused.adam(0.1)}, "muon"), params
    ).groups


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64"])
def test_other_dtypes_follow_optax_in_float64(kernels, dtype):
    with jax.enable_x64(dtype == "float64"):
        params, gradients = ref.problem(FEW, dtype, steps=2)
        tx = jaxfused.muon(0.1)
        got = kernels.train(tx, params, gradients)
        assert ref.types(got) == ref.types((params, tx.init(params)))
    with jax.enable_x64():
        expected = optaxs(*optax.tree.cast((params, gradients), "float64"))
        ref.assert_close(got, expected, ref.TOLERANCE[dtype])


def test_a_float16_gradient_whose_norm_overflows(kernels):
    grads = 100 * jnp.eye(64, dtype="float16")
    got, _ = kernels.train(jaxfused.muon(0.1), jnp.zeros_like(grads), [grads])
    np.testing.assert_allclose(np.float32(got), -0.0688 * np.eye(64), atol=1e-4)


def test_complex_matrices_have_optaxs_numbers():
    real, imaginary = (ref.draw(FEW, seed=seed) for seed in (0, 1))
    params = jax.tree.map(jax.lax.complex, real, imaginary)
    got = ref.with_optax(jaxfused.muon(0.1, ns_dtype="bfloat16"), params, [params])
    ref.assert_close(got, optaxs(params, [params]), 1e-4)


def test_leaves_that_cannot_be_trained_stay(kernels):
    ones = jnp.ones((2, 3))
    params = {"w": ones, "i": ones.astype(int), "frozen": -0.0 * ones, "none": ones}
    params["empty"] = jnp.ones((0, 3))
    grads = params | {"frozen": np.zeros((2, 3), jax.dtypes.float0), "none": None}
    tx = jaxfused.muon(0.1, weight_decay=0.1)
    new, state = kernels.run(lambda p, s: jaxfused.step(tx, grads, s, p), params, tx.init(params))
    ref.assert_close(new.pop("w"), optaxs(ones, [ones], weight_decay=0.1)[0], 1e-4)
    ref.assert_same_bits(new, {k: params[k] for k in new})
    assert ref.types(state) == ref.types(tx.init(params))


@pytest.mark.parametrize("shapes", [[], [(3,)]])
def test_a_tree_without_matrices(shapes):
    problem = ref.problem(shapes, steps=1)
    ref.assert_close(ref.with_optax(jaxfused.muon(0.1), *problem), optaxs(*problem))


def test_a_clip_and_the_guard_go_around_it(kernels):
    params, (first, second) = ref.problem(FEW, steps=2)
    tx = jaxfused.skip_nonfinite(optax.chain(jaxfused.clip_by_global_norm(1.0), jaxfused.muon(0.1)))
    got, _ = kernels.train(tx, params, [first, optax.tree.scale(jnp.nan, first), second])
    clipped = [optax.tree.scale(1 / optax.tree.norm(g), g) for g in (first, second)]
    ref.assert_close(got, optaxs(params, clipped)[0])


def test_injected_hyperparameters_count_the_steps_too(kernels, standard_promotion):
    params, gradients = ref.problem(FEW)
    tx = optax.inject_hyperparams(jaxfused.muon)(SCHEDULE, ns_steps=3, consistent_rms=0.2)
    expected, _ = optaxs(params, gradients, SCHEDULE, ns_steps=3, consistent_rms=0.2)
    ref.assert_close(kernels.train(tx, params, gradients)[0], expected, 1e-4)


def test_derivatives_under_vmap_are_optaxs(standard_promotion):
    params, (fixed,) = ref.problem(FEW[:2], steps=1)
    grads = {"leaf0000": fixed["leaf0000"]}

    def derivative(muon):
        def after(rate, grads):
            return jnp.sum(ref.with_optax(muon(rate), params, [fixed | grads])[0]["leaf0000"] ** 2)

        return jax.vmap(jax.grad(after, (0, 1)), (0, None))(jnp.array([0.1, 0.2]), grads)

    got, expected = (ravel_pytree(derivative(x))[0] for x in (jaxfused.muon, optax.contrib.muon))
    ref.assert_close(got, expected, 1e-3)


def test_a_checkpoint_of_optax_opens():
    params, gradients = ref.problem(FEW, steps=2)
    halfway, state = optaxs(params, gradients[:1])
    tx = jaxfused.muon(0.1)
    state = serialization.from_bytes(tx.init(params), serialization.to_bytes(state))
    ref.assert_close(optax_step(tx)(halfway, state, gradients[1]), optaxs(params, gradients))


@pytest.mark.parametrize(
    "options",
    [{}, {"ns_coeffs": ((3, -3.2, 1.2), (2, -1.5, 0.5)), "nesterov": False, "adaptive": True}],
)
def test_scale_by_muon_has_optaxs_numbers_and_state(kernels, options):
    params, gradients = ref.problem([*FEW[:2], (3, 4, 5)])
    numbers = dict(zip(params, [Numbers(), None, Numbers(2, 0)], strict=True))

    def chain(library):
        first = library.scale_by_muon(weight_dimension_numbers=numbers, **options)
        return optax.chain(first, optax.scale(-0.1))

    got = kernels.train(jaxfused.fuse(chain(jaxfused)), params, gradients)
    with jax.numpy_rank_promotion("allow"):
        expected = ref.with_optax(chain(optax.contrib), params, gradients)
    ref.assert_close(got, expected, 1e-4)
    assert ref.types(got) == ref.types(expected)


def test_scale_by_muon_names_a_leaf_that_is_no_matrix():
    tx, grads = jaxfused.scale_by_muon(), {"bias": jnp.ones(3)}
    with pytest.raises(ValueError, match=r"`grads\['bias'\]`.*`weight_dimension_numbers`"):
        tx.update(grads, tx.init(grads), grads)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("ns_coeffs", "fast"),
        ("ns_coeffs", (1, 2)),
        ("ns_coeffs", ((1, 2, 3), (1, 2))),
        ("ns_coeffs", ((1, 2, 3),) * 6),
        ("ns_coeffs", (np.nan, 2, 3)),
        ("ns_steps", 0),
        ("ns_steps", 2.5),
        ("ns_dtype", "float16"),
        ("beta", 1.0),
        ("adam_b2", 1.0),
        ("adam_learning_rate", np.nan),
        ("weight_decay", np.inf),
        ("consistent_rms", -1),
        ("preconditioning", "none"),
        ("muon_weight_dimension_numbers", "torch"),
    ],
)
def test_a_bad_argument_is_named(name, value):
    with pytest.raises(ValueError, match=f"`{name}`"):
        jaxfused.muon(0.1, **{name: value})


@pytest.mark.parametrize(
    "numbers",
    [
        *({"w": x} for x in (Numbers(0, 2), Numbers(1, -1), Numbers(0.0, 1), True, [Numbers()])),
        {"v": None},
        "flax",
        "equinox",
    ],
)
def test_bad_dimension_numbers_name_the_leaf(numbers):
    tx = jaxfused.muon(0.1, muon_weight_dimension_numbers=numbers)
    with pytest.raises((ValueError, TypeError), match=re.escape("`params['w']")):
        tx.init({"w": jnp.ones((2, 3))})
