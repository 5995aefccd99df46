"""Train steps as each framework's users write them, with bfloat16 arithmetic."""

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
from tests.support import references as ref
from tests.support.backends import kernel_aliases, lower_for_cuda
from tests.support.optimizers import matrices

pytestmark = pytest.mark.usefixtures("standard_promotion")

X = np.random.default_rng(0).normal(size=(16, 8)).astype("float32")


def optimizer(library):
    rate = optax.cosine_decay_schedule(0.01, 10)
    return optax.chain(
        library.clip_by_global_norm(0.1),
        library.adamw(rate, eps=1e-4, weight_decay=0.5, mask=matrices),
    )


def error(outputs):
    return jnp.mean((outputs.astype("float32") - X) ** 2)


def linen(tx):
    model = nn.Sequential([nn.Dense(32, dtype="bfloat16"), nn.relu, nn.Dense(8, dtype="bfloat16")])

    def step(state):
        return state.apply_gradients(
            grads=jax.grad(lambda p: error(model.apply(p, X)))(state.params)
        )

    state = TrainState.create(apply_fn=None, params=model.init(jax.random.key(0), X), tx=tx)
    return step, state.replace(step=jnp.int32(0))


def nnx_model(tx):
    first, second = (
        nnx.Linear(*n, dtype=jnp.bfloat16, rngs=nnx.Rngs(0)) for n in [(8, 32), (32, 8)]
    )
    model = nnx.Sequential(first, nnx.relu, second)
    return model, nnx.Optimizer(model, tx, wrt=nnx.Param)


def nnx_step(model, optimizer):
    optimizer.update(model, nnx.grad(lambda m: error(m(X)))(model))


def flax_nnx(tx):
    graph, state = nnx.split(nnx_model(tx))

    def step(state):
        objects = nnx.merge(graph, state)
        nnx_step(*objects)
        return nnx.state(objects)

    return step, state


def equinox_model(tx):
    model = eqx.nn.MLP(8, 8, 32, 1, key=jax.random.key(0))

    def loss(model):
        narrow = jax.tree.map(lambda x: x.astype("bfloat16") if eqx.is_array(x) else x, model)
        return error(jax.vmap(narrow)(X.astype(jnp.bfloat16)))

    def step(model, state):
        updates, state = tx.update(
            eqx.filter_grad(loss)(model), state, eqx.filter(model, eqx.is_array)
        )
        return eqx.apply_updates(model, updates), state

    return step, (model, tx.init(eqx.filter(model, eqx.is_array)))


def equinox(tx):
    step, carry = equinox_model(tx)
    arrays, static = eqx.partition(carry, eqx.is_array)
    return lambda arrays: eqx.filter(step(*eqx.combine(arrays, static)), eqx.is_array), arrays


FRAMEWORKS = [linen, flax_nnx, equinox]


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_lowers_to_a_norm_launch_and_in_place_updates(framework):
    step, state = framework(optimizer(jaxfused))
    jitted = jax.jit(step, donate_argnums=0)
    # Two matrices that decay and two biases that do not, each with two moments.
    assert kernel_aliases(lower_for_cuda(jitted, state)) == [0, 6, 6]
    plan = jaxfused.explain(jitted, state)
    assert (plan.bytes_per_parameter, plan.not_fused) == (28, ())  # Gradients are read as bfloat16.


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_trains_as_with_optax(kernels, framework):
    (step, ours), (reference, theirs) = (framework(optimizer(x)) for x in (jaxfused, optax))
    step, reference = kernels.compile(step, ours, launches=3, donate=0), jax.jit(reference)
    for _ in range(3):
        ours, theirs = step(ours), reference(theirs)
    ref.assert_close(jax.tree.leaves(ours), jax.tree.leaves(theirs), ref.TOLERANCE["bfloat16"])


@pytest.mark.parametrize("donate", [True, False])
def test_the_frameworks_own_jit_is_explained(donate):
    step, carry = equinox_model(optimizer(jaxfused))
    for plan in (
        jaxfused.explain(eqx.filter_jit(step, donate="all" if donate else "none"), *carry),
        jaxfused.explain(
            nnx.jit(nnx_step, donate_argnums=(0, 1) if donate else ()),
            *nnx_model(optimizer(jaxfused)),
        ),
    ):
        assert [launch.in_place for launch in plan.launches] == [0, 3 * donate, 3 * donate]


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_stock_optax_under_fuse_fn_has_the_same_launches_and_numbers(kernels, framework):
    (step, ours), (_, theirs) = (framework(optimizer(optax)) for _ in range(2))
    fused = kernels.compile(jaxfused.fuse_fn(step), ours, launches=3, donate=0)
    assert [x.in_place for x in kernels.launches] == [0, 3, 3]
    assert sum(x.bytes_moved for x in kernels.launches) == 28 * (2 * 8 * 32 + 32 + 8)
    for _ in range(3):
        ours, theirs = fused(ours), jax.jit(step)(theirs)
    ref.assert_close(jax.tree.leaves(ours), jax.tree.leaves(theirs), ref.TOLERANCE["bfloat16"])


def test_fuse_fn_under_equinoxs_jit():
    step, carry = equinox_model(optimizer(optax))
    fused = eqx.filter_jit(jaxfused.fuse_fn(step), donate="all")
    assert [x.in_place for x in jaxfused.explain(fused, *carry).launches] == [0, 3, 3]
    expected = eqx.filter_jit(step)(*carry)
    assert eqx.tree_equal(fused(*carry), expected, rtol=1e-5, atol=1e-6)


def test_tied_weights_are_explained():
    model = nnx.Sequential(*(nnx.Linear(8, 8, rngs=nnx.Rngs(i)) for i in range(2)))
    model.layers[1].kernel = model.layers[0].kernel
    tied = nnx.Optimizer(model, optimizer(jaxfused), wrt=nnx.Param)
    assert jaxfused.explain(nnx.jit(nnx_step), model, tied).parameters == 8 * 8 + 2 * 8


def test_a_mask_may_be_a_callable_module_of_booleans():
    layer = eqx.nn.Linear(2, 2, key=jax.random.key(0))
    mask, zeros = matrices(layer), optax.tree.zeros_like(layer)
    tx = jaxfused.adamw(0.5, weight_decay=1.0, mask=mask)
    new, _ = jaxfused.step(tx, zeros, tx.init(layer), layer)
    ref.assert_same_bits((new.weight, new.bias), (layer.weight / 2, layer.bias))
