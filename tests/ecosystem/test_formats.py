"""The storage formats in Flax and Equinox, and through checkpoints."""

import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, serialization
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxfused
from jaxfused.transforms import formats
from tests.support import references as ref
from tests.support.backends import optax_step
from tests.support.checkpoints import with_equinox, with_flax, with_orbax
from tests.support.formats import rounded_int8, smallest
from tests.support.meshes import line, place

pytestmark = pytest.mark.usefixtures("standard_promotion")

WRAPPERS = pytest.mark.parametrize("wrap", [smallest, rounded_int8])
X = ref.draw([(8, 64)], "bfloat16")["leaf0000"]


def loss(model):
    return jnp.mean((jax.vmap(model)(X) - X).astype(jnp.float32) ** 2)


@WRAPPERS
def test_an_nnx_model_learns_in_place(kernels, wrap):
    model = nnx.Linear(64, 64, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, wrap(jaxfused.adamw(0.01)), wrt=nnx.Param)

    @nnx.jit(donate_argnums=(0, 1))
    def train_step(model, optimizer):
        value, grads = nnx.value_and_grad(loss)(model)
        optimizer.update(model, grads)
        return value

    plan = jaxfused.explain(train_step, model, optimizer)
    assert [x.in_place == len(x.writes) for x in plan.launches] == [True] * 2
    losses = [train_step(model, optimizer) for _ in range(20)]
    assert losses[-1] < losses[0] / 10 and model.kernel[...].dtype == jnp.bfloat16


def test_an_nnx_model_with_narrow_shards_takes_a_smaller_group(emulated):
    sharded = nnx.with_partitioning(nnx.initializers.ones, (None, "x"))
    tx = jaxfused.compact(jaxfused.sgd(0.25, 0.5), group_size=16)
    with jax.set_mesh(line(kind=AxisType.Auto)):
        model = nnx.Linear(64, 128, use_bias=False, kernel_init=sharded, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)

        @nnx.jit(donate_argnums=(0, 1))
        def step(model, optimizer):
            optimizer.update(model, nnx.state(model))

        assert not jaxfused.explain(step, model, optimizer).not_fused
        step(model, optimizer)
    np.testing.assert_array_equal(model.kernel[...], 0.75)


@WRAPPERS
def test_the_state_takes_a_tree_of_shardings(wrap):
    def is_empty(node):
        return not jax.tree.leaves(node)

    tx, params = wrap(optax.adam(0.1)), [jnp.ones((64, 64), "bfloat16"), jnp.ones(2)]
    state = tx.init(params)
    specs = optax.tree_map_params(
        tx, lambda x, spec: x if is_empty(x) else spec, state, [P("x"), P()], is_leaf=is_empty
    )
    pairs = zip(jax.tree.leaves(state), jax.tree.leaves(specs), strict=True)
    assert {spec for x, spec in pairs if x.ndim == 2} == {P("x")}


@WRAPPERS
def test_an_equinox_model_learns_through_step_and_is_told_of_a_plain_sum(kernels, wrap):
    model = eqx.nn.MLP(64, 64, 64, 1, dtype=jnp.bfloat16, key=jax.random.key(0))
    tx = wrap(jaxfused.adamw(0.01))
    state, first = tx.init(eqx.filter(model, eqx.is_array)), loss(model)

    @eqx.filter_jit
    def train_step(model, state):
        return jaxfused.step(tx, eqx.filter_grad(loss)(model), state, model)

    def plain_step(model, state):
        updates, state = tx.update(eqx.filter_grad(loss)(model), state, model)
        return eqx.apply_updates(model, updates), state

    for _ in range(30):
        model, state = train_step(model, state)
    assert loss(model) < first / 10 and model.layers[0].weight.dtype == jnp.bfloat16
    with pytest.raises(TypeError, match=r"layers\[0\].weight` had 16 bits.*widened"):
        eqx.filter_eval_shape(lambda *carry: plain_step(*plain_step(*carry)), model, state)


@WRAPPERS
def test_a_run_resumes_with_the_same_bits_and_on_another_mesh(emulated, wrap, tmp_path):
    params, gradients = ref.problem([(64, 64), (8,)], "bfloat16", steps=3)
    tx = wrap(optax.chain(optax.trace(0.5), optax.scale(2**-4)))  # No product rounds.
    unbroken, saved = (ref.with_optax(tx, params, gradients[:n]) for n in (3, 2))
    sharded = place(params, line(kind=AxisType.Auto), [P("x"), P("x")])
    step = jax.jit(optax_step(tx))
    for restore, like in (with_flax, params), (with_equinox, params), (with_orbax, sharded):
        carry = restore(tmp_path, saved, (like, tx.init(like)))
        ref.assert_same_bits(step(*carry, jax.tree.map(np.asarray, gradients[2])), unbroken)


ADAM = optax.adam(1e-3)
NAMED = {
    "32_bits": jaxfused.master_weights(ADAM),
    "24_bits": jaxfused.master_weights(ADAM, bits=24),
    "int8": jaxfused.compact(ADAM),
    "bfloat16": jaxfused.compact(ADAM, moments="bfloat16"),
    "groups_of_32": jaxfused.compact(ADAM),
    "groups_of_8": jaxfused.compact(ADAM, group_size=8),
}
PAIRS = [("32_bits", "24_bits"), ("int8", "bfloat16"), ("groups_of_32", "groups_of_8")]
PAIRS += [pair[::-1] for pair in PAIRS]


@pytest.mark.parametrize("restore", [with_orbax, with_flax])
@pytest.mark.parametrize("names", PAIRS, ids=str)
def test_a_checkpoint_in_another_formats_template_names_both(restore, names, tmp_path):
    params, (saver, loader) = jnp.ones((64, 64), "bfloat16"), map(NAMED.get, names)
    if restore is with_flax:  # It keeps the saved arrays, so the error comes at their first use.

        def restore(_, saved, like):
            return serialization.from_bytes(like, serialization.to_bytes(saved))

    with pytest.raises(ValueError) as caught:
        state = restore(tmp_path, saver.init(params), loader.init(params))
        loader.update(params, state, params)
    assert all(name in str(caught.value) for name in names)


@pytest.mark.parametrize("name", ["24_bits", "int8"])
def test_a_state_and_its_structure_can_be_pickled(name):
    state = NAMED[name].init(jnp.ones(2, "bfloat16"))
    copy, structure = pickle.loads(pickle.dumps((state, jax.tree.structure(state))))
    assert jax.tree.structure(copy) == structure == jax.tree.structure(state)


def test_an_nnx_optimizer_names_its_format_and_upgrades(tmp_path):
    def optimizer(tx, seed):
        model = nnx.Linear(4, 4, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(seed))
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        optimizer.update(model, nnx.state(model))
        return optimizer

    saver, other, loader = map(
        optimizer, map(NAMED.get, ("24_bits", "32_bits", "24_bits")), range(3)
    )
    with pytest.raises(ValueError, match=r"(?s)32_bits.*24_bits|24_bits.*32_bits"):
        with_orbax(tmp_path / "new", nnx.state(saver), nnx.state(other))
    saver.opt_state = formats.MasterWeightsState(*saver.opt_state)  # As format 1 had it.

    def restore(template):
        loader.opt_state = template
        nnx.update(loader, with_orbax(tmp_path / "old", nnx.state(saver), nnx.state(loader)))
        return loader.opt_state

    loader.opt_state = jaxfused.upgrade(restore, loader.opt_state)
    assert "noise_step_24_bits" in nnx.state(loader)["opt_state"]
    ref.assert_same_bits(*(jax.tree.leaves(x.opt_state) for x in (loader, saver)))
