import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

from jaxfused.fusion.finding import roles
from tests.support import layered, meshes
from tests.support import references as ref

pytestmark = pytest.mark.usefixtures("standard_promotion")


def test_sums_that_agree_between_devices_are_tied_to_activations_that_do_not(emulated):
    tx = optax.chain(optax.clip_by_global_norm(0.1), optax.adamw(0.01, eps=1e-3))
    loss = layered.loss_with(layered.unrolled)

    def local(params, state, tokens):
        grads = jax.grad(lambda p: lax.pmean(loss(p, tokens), "x"))(params)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    step = jax.shard_map(local, mesh=meshes.line(), in_specs=(P(), P(), P("x")), out_specs=P())
    params = layered.parameters(unrolled=True)
    args = params, tx.init(params), jnp.tile(layered.TOKENS, 2)
    ref.assert_close(jax.jit(layered.in_backward(step))(*args), jax.jit(step)(*args), 2e-5)


def test_the_second_pass_multiplies_anew_what_the_first_can_then_free():
    tx = optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(0.1))
    params = layered.parameters(unrolled=True)
    step = layered.in_backward(layered.train_step(tx, layered.unrolled))
    eqns = jax.make_jaxpr(step)(params, tx.init(params), layered.TOKENS).eqns
    products = [x for x in eqns if x.primitive.name == "dot_general"]
    scaled = products[0].invars[0]  # The first layer's input, times its gain.
    assert [roles.is_backward(x) for x in products if scaled in x.invars] == [False, True]
