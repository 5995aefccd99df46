"""Muon's ready-made dimension numbers, against optax with the numbers written out."""

import re

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import linen, nnx
from optax.contrib import MuonDimensionNumbers as Numbers

import jaxfused
from tests.support import references as ref

pytestmark = pytest.mark.usefixtures("standard_promotion")

KEY = jax.random.key(0)


def check(params, layout, by_shape):
    """`by_shape` has the numbers of each leaf that Muon should take."""
    leaves, structure = jax.tree.flatten(params)
    assert set(by_shape) <= {x.shape for x in leaves}
    grads = list(ref.draw([x.shape for x in leaves]).values())

    def updates(muon, numbers, grads):
        tx = muon(0.1, ns_steps=1, muon_weight_dimension_numbers=numbers)
        return jax.tree.leaves(jax.jit(lambda x: tx.update(x, tx.init(x), x)[0])(grads))

    expected = updates(optax.contrib.muon, [by_shape.get(x.shape) for x in leaves], grads)
    ref.assert_close(updates(jaxfused.muon, layout, structure.unflatten(grads)), expected, 1e-4)


def shapes_of(module, *shape, layers=None):
    def init(key):
        return module.init(key, jnp.zeros(shape))

    if layers is None:
        return jax.eval_shape(init, KEY)
    return jax.eval_shape(jax.vmap(init), jax.random.split(KEY, layers))


def test_flax():
    boxed = linen.with_partitioning(linen.initializers.lecun_normal(), (None,) * 3)
    params = {
        "embed": jax.eval_shape(linen.Embed(9, 6).init, KEY, jnp.zeros(1, int)),
        "boxed": shapes_of(linen.Conv(4, 3, kernel_init=boxed), 1, 5, 6),
        "Conv_0": shapes_of(linen.Conv(5, (3, 3), use_bias=False), 1, 5, 5, 2)["params"],
        "conv1": shapes_of(linen.Conv(5, (1, 3), use_bias=False), 1, 5, 5, 2)["params"],
        "query": shapes_of(linen.Conv(3, (1, 1)), 1, 5, 5, 2)["params"],
        "heads": shapes_of(linen.DenseGeneral((3, 5)), 1, 7),
        "attention": shapes_of(linen.MultiHeadAttention(2, use_bias=False), 1, 3, 6),
        "nnx": nnx.state(nnx.Linear(2, 7, rngs=nnx.Rngs(0))),
    }
    convolutions = dict.fromkeys([(3, 3, 2, 5), (1, 3, 2, 5), (1, 1, 2, 3)], Numbers((0, 1, 2), 3))
    last = dict.fromkeys([(3, 6, 4), (2, 3, 6)], Numbers((0, 1), 2))
    heads = dict.fromkeys([(7, 3, 5), (6, 2, 3)], Numbers(0, (1, 2)))
    check(params, "flax", convolutions | last | heads | {(2, 7): Numbers()})


def test_flaxs_stacked_layers():
    params = {
        "dense": shapes_of(linen.Dense(5), 1, 3, layers=4),
        "norm": shapes_of(linen.LayerNorm(), 1, 3, layers=4),
        "conv": shapes_of(linen.Conv(5, 3), 1, 5, 2, layers=4),
        "attention": shapes_of(linen.MultiHeadAttention(2), 1, 3, 6, layers=4),
    }
    two_inputs = dict.fromkeys([(4, 3, 2, 5), (4, 2, 3, 6)], Numbers((1, 2), 3))
    check(params, "flax", two_inputs | {(4, 3, 5): Numbers(1, 2), (4, 6, 2, 3): Numbers(1, (2, 3))})


@pytest.mark.parametrize(
    ("name", "layer"),
    [
        ("up", {"kernel": (4, 3, 5)}),
        ("up", {"kernel": (4, 4, 4), "bias": (4, 4)}),
        ("experts", {"kernel": (4, 4, 3, 5)}),
        ("conv", {"kernel": (12, 3, 4, 5)}),
        ("conv1d", {"kernel": (4, 4, 3, 5)}),
    ],
    ids=str,
)
def test_a_flax_kernel_with_several_readings_is_refused(name, layer):
    tx = jaxfused.muon(0.1, muon_weight_dimension_numbers="flax")
    with pytest.raises(ValueError, match=re.escape(f"axes of `params['{name}']['kernel']`")):
        tx.init({name: {key: jnp.ones(shape) for key, shape in layer.items()}})


def test_equinox():
    def block(key):
        return eqx.nn.Linear(5, 6, key=key), eqx.nn.LayerNorm(6)

    layers = [
        eqx.nn.Embedding(50, 4, key=KEY),
        eqx.nn.Sequential([eqx.nn.Conv2d(2, 20, 2, key=KEY), eqx.nn.Lambda(jnp.tanh)]),
        eqx.nn.GRUCell(7, 3, key=KEY),
        eqx.filter_vmap(block)(jax.random.split(KEY, 3)),
    ]
    by_shape = {(20, 2, 2, 2): Numbers((1, 2, 3), 0), (3, 6, 5): Numbers(2, 1)}
    cell = dict.fromkeys([(9, 7), (9, 3)], Numbers(1, 0))
    check(eqx.filter(layers, eqx.is_array), "equinox", by_shape | cell)
