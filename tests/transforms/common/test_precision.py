"""Dtypes that differ from the parameters': inside optax's conditional wrappers, and integers."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxfused
from jaxfused import master_weights, skip_nonfinite, stochastic_rounding
from tests.support import references as ref

pytestmark = pytest.mark.usefixtures("standard_promotion")

BRAIN = {"w": jnp.ones(4, "bfloat16")}
SGD = optax.sgd(0.25, 0.9)
MASTER = master_weights(SGD)


CONDITIONALS = {
    "apply_if_finite": lambda tx: optax.apply_if_finite(tx, 3),
    "conditionally_mask": lambda tx: optax.conditionally_mask(tx, lambda step: step < 5),
}


@pytest.mark.filterwarnings("ignore::jaxfused.NotFusedWarning")
@pytest.mark.parametrize("wrapper", CONDITIONALS)
@pytest.mark.parametrize(
    "dtypes", [("float32", "bfloat16"), ("float32", "float16"), ("bfloat16", "float32")], ids=str
)
@pytest.mark.parametrize(
    "make",
    [
        lambda lib: lib.sgd(0.125),
        lambda lib: lib.set_to_zero(),
        lambda lib: optax.chain(lib.clip_by_global_norm(1.0), lib.sgd(0.125)),
    ],
)
def test_a_conditional_wrapper_works_where_it_does_with_optax(emulated, wrapper, dtypes, make):
    params, grads = (jnp.ones(4, dtype) for dtype in dtypes)
    got, expected = (
        ref.with_optax(CONDITIONALS[wrapper](make(lib)), params, [grads])
        for lib in (jaxfused, optax)
    )
    ref.assert_same_bits(got, expected)


@pytest.mark.parametrize("wrapper", CONDITIONALS)
@pytest.mark.parametrize(
    ("inner", "dtypes"),
    [
        (MASTER, ("bfloat16", "bfloat16")),
        (stochastic_rounding(SGD), ("bfloat16", "bfloat16")),
        (jaxfused.adam(1e-3), ("float32", "float16")),
    ],
)
def test_a_conditional_wrapper_that_would_lose_updates_names_the_guard(wrapper, inner, dtypes):
    params, grads = (jnp.ones(4, dtype) for dtype in dtypes)
    with pytest.raises(TypeError, match="skip_nonfinite"):
        ref.with_optax(CONDITIONALS[wrapper](inner), params, [grads])


@pytest.mark.parametrize(
    "first",
    [
        optax.stateless(lambda grads, _: optax.tree.cast(grads, "float32")),
        optax.add_decayed_weights(optax.linear_schedule(0.1, 0.0, 5)),
        optax.trace(0.5, accumulator_dtype="float32"),
    ],
)
def test_a_conditional_wrapper_works_after_a_link_that_widens(first):
    tx = optax.apply_if_finite(optax.chain(first, jaxfused.adam(0.25)), 3)
    assert ref.with_optax(tx, BRAIN, [BRAIN])[0]["w"].tolist() == [0.75] * 4


@pytest.mark.parametrize(
    "tx",
    [
        jaxfused.adam(0.1),
        jaxfused.adam(0.1, mu_dtype="bfloat16"),
        jaxfused.sgd(0.1, 0.9),
        jaxfused.adagrad(0.1),
        jaxfused.lion(0.1),
        jaxfused.muon(0.1),
    ],
)
def test_the_state_of_integers_is_refused_for_floats(tx):
    floats, state = {"w": jnp.ones((2, 2))}, tx.init({"w": jnp.ones((2, 2), int)})
    with pytest.raises(TypeError, match=r"params\['w'\]` is float32, but `state` was made for int"):
        tx.update(floats, state, floats)


def test_integer_gradients_of_floats_are_clipped_and_unscaled(backend):
    params = {"w": jnp.zeros(2), "i": jnp.array([7, 7])}
    grads = {"w": jnp.array([30, 40]), "i": jnp.array([900, 900])}
    clipped = optax.chain(jaxfused.clip_by_global_norm(1.0), jaxfused.sgd(1.0))
    for tx in clipped, skip_nonfinite(jaxfused.sgd(1.0), loss_scale=50):
        tx = jaxfused.fuse(tx, implementation=backend.implementation)
        new, _ = backend.train(tx, params, [grads])
        np.testing.assert_allclose(new["w"], [-0.6, -0.8], rtol=1e-6)
        assert new["i"].tolist() == [7, 7]


@pytest.mark.parametrize("dtypes", [("float32", "bfloat16"), ("bfloat16", "float32")], ids=str)
def test_a_conditional_wrapper_works_around_muon(dtypes):
    params, grads = (jnp.eye(4, dtype=dtype) for dtype in dtypes)
    tx = jaxfused.muon(0.25)
    got, expected = (
        ref.with_optax(x, params, [grads])[0] for x in (optax.apply_if_finite(tx, 3), tx)
    )
    ref.assert_close(got, expected, ref.TOLERANCE["bfloat16"])
