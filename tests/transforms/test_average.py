import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxfused
from tests.support import layered
from tests.support import references as ref
from tests.support.backends import optax_step

pytestmark = pytest.mark.usefixtures("standard_promotion")

INNER = {
    "plain": lambda tx: tx,
    "master weights": jaxfused.master_weights,
    "rounded": lambda tx: jaxfused.stochastic_rounding(jaxfused.compact(tx)),
}


@pytest.mark.parametrize("name", INNER)
def test_it_averages_the_parameters_as_they_are_stored_in_the_same_launch(backend, name):
    params, gradients = ref.problem([(64, 64)], "bfloat16", steps=5)
    inner = INNER[name](jaxfused.adamw(0.05))
    tx = jaxfused.average_weights(inner, 0.9, implementation=backend.implementation)
    state, expected = tx.init(params), jax.tree.map(np.float64, params)
    step = backend.compile(optax_step(tx), params, state, gradients[0], launches=1)
    for grads in gradients:
        params, state = step(params, state, grads)
        expected = jax.tree.map(lambda a, p: 0.9 * a + 0.1 * np.float64(p), expected, params)
    ref.assert_close(optax.tree.get(state, "average"), jax.tree.map(np.float32, expected), 1e-6)


def test_it_does_not_stick_and_inside_a_format_it_averages_the_master_weights():
    """The weight falls by 2^-13 a step, which bfloat16 could follow neither in it nor in this."""
    tx = jaxfused.master_weights(jaxfused.average_weights(jaxfused.sgd(2**-13), 0.999))
    params, expected = jnp.ones(4, "bfloat16"), 1.0

    def step(_, carry):
        return optax_step(tx)(*carry, jnp.ones_like(params))

    _, state = jax.lax.fori_loop(0, 2000, step, (params, tx.init(params)))
    for count in range(1, 2001):
        expected = 0.999 * expected + 0.001 * (1 - count * 2**-13)
    np.testing.assert_allclose(optax.tree.get(state, "average"), expected, rtol=1e-5)


def test_frozen_and_integer_leaves_keep_their_values_and_both_trees_can_be_donated():
    params = {"w": jnp.ones(3), "frozen": jnp.full(3, 2.0), "count": jnp.arange(3)}
    tx = jaxfused.average_weights(optax.sgd(0.5), 0.5)
    grads = {"w": jnp.ones(3), "frozen": None, "count": None}
    step = jax.jit(lambda p, s: jaxfused.step(tx, grads, s, p), donate_argnums=(0, 1))
    _, state = step(params, tx.init(params))
    expected = {"w": jnp.full(3, 0.75), "frozen": jnp.full(3, 2.0), "count": jnp.arange(3)}
    ref.assert_same_bits(state.average, expected)


def test_it_runs_in_the_backward_pass():
    tx, params = jaxfused.average_weights(jaxfused.sgd(0.1), 0.9), layered.parameters()
    step, args = layered.train_step(tx), (params, tx.init(params), layered.TOKENS)
    assert layered.backward_scans(layered.in_backward(step), *args) == [0]
    ref.assert_close(jax.jit(layered.in_backward(step))(*args), jax.jit(step)(*args), 1e-5)


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="`decay` must be from 0 to 1"):
        jaxfused.average_weights(optax.sgd(0.1), 1.5)
    tx, params = jaxfused.average_weights(optax.sgd(0.1), 0.9), jnp.ones(2)
    with pytest.raises(ValueError, match="needs the parameters"):
        tx.update(params, tx.init(params))
    with pytest.raises(TypeError, match="`average_weights`"):
        tx.update(params, optax.adam(0.1).init(params), params)
