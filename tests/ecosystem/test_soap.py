"""SOAP under JAX's transformations, inside wrappers, and with Flax and Equinox."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import jaxfused
from jaxfused.internals import jaxprs
from tests.support import references as ref
from tests.support import soap
from tests.support.backends import optax_step

pytestmark = pytest.mark.usefixtures("standard_promotion")

SQUARE = 6, 6
EXACT = soap.OPTIONS | {"precision": "highest"}


def test_each_member_of_a_vmap_refreshes_on_its_own_steps(kernels):
    """The guard holds the second member back by a step."""
    params, gradients, expected = soap.problem([(2, *SQUARE)])
    grads = np.stack([x["w0"] for x in gradients])
    lost = np.full((1, *SQUARE), np.nan, np.float32)
    members = np.concatenate([grads[:, 0], lost]), np.insert(grads[:, 1], 1, lost, 0)
    tx = jaxfused.skip_nonfinite(jaxfused.soap(1.0, **EXACT))
    carry = params["w0"], jax.vmap(tx.init)(params["w0"])
    step = kernels.compile(jax.vmap(optax_step(tx)), *carry, grads[0])
    for x in np.stack(members, 1):
        carry = step(*carry, x)
    ref.assert_close(carry[0], expected["w0"], 2e-3)


def test_a_step_without_a_refresh_runs_none_under_vmap():
    tx, params = jaxfused.soap(), jnp.ones((2, *SQUARE))
    state = jax.vmap(tx.init)(params)
    jaxpr = jax.make_jaxpr(jax.vmap(optax_step(tx)))(params, state, params)
    (loop,) = (x for x in jaxprs.equations(jaxpr) if x.primitive.name == "while")
    assert str(jaxpr).count("_Refresh") == str(loop).count("_Refresh") > 0


@pytest.mark.parametrize("guard", ["ours", "optax's"])
def test_a_skipped_step_keeps_all_state_and_puts_off_the_refresh(backend, guard):
    params, gradients, expected = soap.problem([SQUARE])
    route = {"implementation": backend.implementation}
    tx = jaxfused.soap(1.0, **EXACT | route)
    tx = jaxfused.skip_nonfinite(tx, **route) if guard == "ours" else optax.apply_if_finite(tx, 9)
    carry, lost = (params, tx.init(params)), optax.tree.scale(np.inf, gradients[0])
    step = backend.compile(optax_step(tx), *carry, lost)
    for grads in gradients:
        skipped = step(*carry, lost)
        ref.assert_same_bits(*((x[0], x[1].inner_state) for x in (skipped, carry)))
        carry = step(*skipped, grads)
    ref.assert_close(carry[0], expected, 2e-3)


def test_a_guard_that_still_logs_the_new_state_gets_the_refresh(kernels):
    (params, gradients, _), tx = soap.problem([SQUARE]), jaxfused.soap(1.0, **EXACT)

    def step(params, state, grads, is_taken):
        new = optax_step(tx)(params, state, grads)
        return optax.tree.where(is_taken, new, (params, state)), new[1][0].sides["w0"].rows.basis

    args = *ref.with_optax(tx, params, gradients[:1]), gradients[1], False
    kept, basis = kernels.run(jaxfused.fuse_fn(step), *args)
    ref.assert_same_bits(kept, args[:2])
    assert abs(basis - np.eye(6)).max() > 0.1


def test_master_weights_keep_bfloat16_parameters_on_course(kernels):
    _, gradients, expected = soap.problem([SQUARE])
    tx = jaxfused.master_weights(jaxfused.soap(1e-3, **EXACT))
    carry = kernels.train(tx, {"w0": jnp.ones(SQUARE, "bfloat16")}, gradients)
    weights = jaxfused.from_compact(*carry)[0]
    ref.assert_close({"w0": (weights["w0"] - 1) * 1e3}, expected, 3e-3)


def test_bfloat16_parameters_get_float32_sides(emulated):
    params, gradients, expected = soap.problem([SQUARE])
    params = optax.tree.cast(params, "bfloat16")
    got, state = emulated.train(tx := jaxfused.soap(1.0, **EXACT), params, gradients)
    ref.assert_close(got, expected, 5e-2)
    assert ref.types(state) == ref.types(tx.init(params))
    assert state[0].sides["w0"].rows.basis.dtype == jnp.float32


def test_injected_hyperparameters_can_be_changed(kernels):
    params, gradients, expected = soap.problem([SQUARE])
    tx = optax.inject_hyperparams(jaxfused.soap)(0.0, 0.5, shampoo_beta=0.1, precision="highest")
    state = tx.init(params)
    for name, value in (
        soap.OPTIONS | {"learning_rate": 1, "b1": 0.95, "shampoo_beta": -1}
    ).items():
        state.hyperparams[name] = jnp.asarray(value, state.hyperparams[name].dtype)
    step = kernels.compile(optax_step(tx), params, state, gradients[0])
    for grads in gradients:
        params, state = step(params, state, grads)
    ref.assert_close(params, expected, 2e-3)


def test_injected_hyperparameters_start_under_jit():
    tx, params = optax.inject_hyperparams(jaxfused.soap)(0.1), jnp.ones(SQUARE)
    assert ref.types(jax.jit(tx.init)(params)) == ref.types(tx.init(params))
    with pytest.raises(ValueError, match="static_args='max_precond_dim'"):
        jax.jit(optax.inject_hyperparams(jaxfused.soap)(0.1, max_precond_dim=4).init)(params)


def test_works_without_jit_and_with_frozen_leaves():
    params, gradients, expected = soap.problem([SQUARE])
    labels = {"w0": "soap", "w1": "frozen", "steps": "soap"}
    both = {"soap": jaxfused.soap(1.0, **soap.OPTIONS), "frozen": optax.set_to_zero()}
    tx = optax.partition(both, labels)
    params |= (rest := {"w1": np.ones(SQUARE, np.float32), "steps": np.ones((2, 2), np.int32)})
    state = tx.init(params)
    for grads in gradients:
        params, state = optax_step(tx)(params, state, grads | rest)
    ref.assert_close(params, expected | rest, 2e-3)


def test_the_learning_rate_and_b2_have_derivatives():
    _, gradients, _ = soap.problem([SQUARE])
    stack = jax.tree.map(lambda *x: np.stack(x), *gradients)

    def loss(rate, b2):
        return soap.run(jaxfused.soap(rate, b2=b2, shampoo_beta=0.95, **soap.OPTIONS), stack)[0][
            "w0"
        ].sum(0)[0, 0]

    def expected(b2):
        return -sum(soap.updates(stack["w0"], b2=b2, eps=1e-4, period=3))[0, 0]

    slopes = expected(0.9), (expected(0.9001) - expected(0.8999)) / 2e-4
    np.testing.assert_allclose(jax.grad(loss, (0, 1))(1.0, 0.9), slopes, rtol=2e-2)


def sides_of(state):
    found = jax.tree.leaves(optax.tree.get(state, "sides"))
    return sorted(x.shape for x in found)[::2]


def data():
    x = np.random.default_rng(0).normal(size=(32, 4)).astype(np.float32)
    return x, np.tanh(x[:, ::-1])


def falls(step, carry):
    """`step` gives the next carry and the loss."""
    losses = []
    for _ in range(30):
        carry, loss = step(carry)
        losses.append(loss)
    assert losses[-1] < 0.3 * losses[0]
    return carry


def test_trains_linen_with_partitioned_stacks(emulated):
    class Layer(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            boxed = nn.with_partitioning(nn.initializers.lecun_normal(), (None, "model"))
            return x + nn.Dense(4, kernel_init=boxed)(x), None

    options = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}, "length": 2}
    model = nn.scan(Layer, **options, metadata_params={nn.PARTITION_NAME: None})()
    (x, y), tx = data(), jaxfused.soap(0.05, weight_dimension_numbers="flax")
    params = model.init(jax.random.key(0), x, None)

    @jax.jit
    def step(state):
        loss, grads = jax.value_and_grad(lambda p: ((model.apply(p, x, None)[0] - y) ** 2).mean())(
            state.params
        )
        return state.apply_gradients(grads=grads), loss

    state = falls(step, TrainState.create(apply_fn=None, params=params, tx=tx))
    assert sides_of(state.opt_state) == [(2, 4, 4)] * 2


def test_trains_nnx(emulated):
    (x, y), model = data(), nnx.Linear(4, 4, rngs=nnx.Rngs(0))
    tx = jaxfused.soap(0.05, weight_dimension_numbers="flax")
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        loss, grads = nnx.value_and_grad(lambda model: ((model(x) - y) ** 2).mean())(model)
        optimizer.update(model, grads)
        return loss

    falls(lambda _: (None, step(model, optimizer)), None)
    assert sides_of(optimizer.opt_state) == [(4, 4)] * 2


def test_trains_equinox_with_a_convolution(emulated):
    (x, y), model = data(), eqx.nn.Conv1d(2, 4, 2, key=jax.random.key(0))
    tx = jaxfused.soap(0.05, weight_dimension_numbers="equinox")

    def loss_of(model):
        return ((jax.vmap(model)(x.reshape(-1, 2, 2))[..., 0] - y) ** 2).mean()

    @eqx.filter_jit
    def step(carry):
        model, state = carry
        loss, grads = eqx.filter_value_and_grad(loss_of)(model)
        updates, state = tx.update(grads, state, eqx.filter(model, eqx.is_array))
        return (eqx.apply_updates(model, updates), state), loss

    _, state = falls(step, (model, tx.init(eqx.filter(model, eqx.is_array))))
    assert sides_of(state) == [(4, 4)] * 2
