"""Parameters in each framework's boxes: annotated, partitioned over a mesh, or partly frozen."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from tests.support import references as ref
from tests.support.optimizers import clip_adamw, matrices

pytestmark = pytest.mark.usefixtures("standard_promotion")

X = np.random.default_rng(0).normal(size=(16, 8)).astype("float32")
OPTIMIZERS = clip_adamw, ref.optax_clip_adamw


def error(model):
    return jnp.mean((model(X) - X) ** 2)


def test_linens_boxes_keep_their_names_and_the_kernels(kernels):
    model = nn.Dense(8, kernel_init=nn.with_partitioning(nn.initializers.normal(), (None, "x")))
    params = model.init(jax.random.key(0), X)

    def step(state):
        grads = jax.grad(lambda p: error(lambda x: model.apply(p, x)))(state.params)
        return state.apply_gradients(grads=grads)

    ours, theirs = (TrainState.create(apply_fn=None, params=params, tx=x()) for x in OPTIMIZERS)
    ours, theirs = kernels.run(lambda s: step(step(s)), ours, launches=4), step(step(theirs))
    ref.assert_close((ours.params, ours.opt_state), (theirs.params, theirs.opt_state))
    specs = nn.get_partition_spec(optax.tree.get(ours.opt_state, "mu"))
    assert specs["params"]["kernel"] == P(None, "x")


def test_nnx_trains_partitioned_parameters_on_a_mesh(emulated):
    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(error)(model))

    def train(tx):
        columns = nnx.with_partitioning(nnx.initializers.normal(), (None, "x"))
        model = nnx.Linear(8, 8, kernel_init=columns, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        for _ in range(2):
            step(model, optimizer)
        return nnx.state((model, optimizer))

    with jax.set_mesh(jax.make_mesh((8,), ("x",), (AxisType.Auto,), devices=jax.devices("cpu"))):
        got, expected = (train(x()) for x in OPTIMIZERS)
    ref.assert_close(got, expected)
    shards = [x.addressable_shards[0].data.shape for x in jax.tree.leaves(got) if x.ndim == 2]
    assert shards == [(8, 1)] * 3  # The kernel and its two moments.


def test_equinox_trains_the_filtered_part_of_a_module(kernels):
    model = eqx.nn.MLP(8, 8, 16, 1, key=jax.random.key(0))
    trained = eqx.tree_at(lambda m: m.layers[0], jax.tree.map(eqx.is_array, model), False)
    params, frozen = eqx.partition(model, trained)
    assert len(jax.tree.leaves(params)) == 2

    def run(tx, params):
        state = tx.init(params)
        for _ in range(2):
            grads = jax.grad(lambda p: error(jax.vmap(eqx.combine(p, frozen))))(params)
            updates, state = tx.update(grads, state, params)
            params = eqx.apply_updates(params, updates)
        return params, state

    # A module of booleans is callable, and still a mask.
    ours, theirs = (x(weight_decay=0.5, mask=matrices(params)) for x in OPTIMIZERS)
    with jax.default_matmul_precision("highest"):  # Adam magnifies a GPU's coarse products.
        ref.assert_close(kernels.run(lambda p: run(ours, p), params), run(theirs, params))
    assert not kernels.not_fused
