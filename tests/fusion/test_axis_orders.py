"""In a long loop a launch takes a convolution's leaves in cuDNN's order."""

import re

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax

import jaxfused
from tests.support import references as ref
from tests.support.backends import lower_for_cuda, optax_step
from tests.support.optimizers import clip_adamw

# The shape of the weights in each layout, and their order in cuDNN.
LAYOUTS = {"HWIO": ((3, 2, 8, 16), "3, 0, 1, 2"), "OIHW": ((16, 8, 3, 2), "0, 2, 3, 1")}


def training(tx, layout, steps=16, dtype="bfloat16"):
    """A loop and its parameters. Its gradients are small whole numbers, so they are exact."""
    images, signs = (
        jnp.sign(x).astype(dtype) for x in ref.draw([(2, 5, 4, 8), (2, 5, 4, 16)], seed=1).values()
    )

    def loss(params):
        weights, bias = (x.astype(dtype) for x in params.values())
        numbers = "NHWC", layout, "NHWC"
        y = lax.conv_general_dilated(images, weights, (1, 1), "SAME", dimension_numbers=numbers)
        return jnp.sum((y + bias[None, None, None]) * signs)

    def step(_, carry):
        grads = jax.grad(loss)(carry[0])
        return *optax_step(tx)(*carry[:2], grads), jaxfused.global_norm(grads)

    def loop(params):
        return lax.fori_loop(0, steps, step, (params, tx.init(params), jnp.float32(0)))

    return loop, ref.draw([LAYOUTS[layout][0], (16,)])


def turned(tx, layout, **options):
    """The dtypes of the arrays that are put in cuDNN's order."""
    loop, params = training(tx, layout, **options)
    text = lower_for_cuda(jax.jit(loop), params).as_text()
    return sorted(re.findall(rf"dims = \[{LAYOUTS[layout][1]}\] : \(tensor<[\dx]+(\w+)>", text))


@pytest.mark.parametrize(
    ("layout", "ours", "theirs"),
    [
        ("HWIO", clip_adamw(), ref.optax_clip_adamw()),
        ("OIHW", jaxfused.lamb(0.01), optax.lamb(0.01)),
    ],
)
def test_the_values_are_optaxs(kernels, standard_promotion, layout, ours, theirs):
    loop, params = training(theirs, layout, dtype="float32")
    ref.assert_close(kernels.run(*training(ours, layout)), jax.jit(loop)(params), 1e-4)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_all_arrays_of_the_leaf_are_turned_and_a_logged_norm_shares_the_clips_pass(layout):
    assert turned(clip_adamw(), layout) == ["bf16"] * 2 + ["f32"] * 3


@pytest.mark.parametrize("options", [{"steps": 15}, {"dtype": "float32"}])
def test_nothing_is_turned_where_it_would_not_pay(options):
    assert turned(clip_adamw(), "HWIO", **options) == []


def test_a_leaf_that_xla_works_on_keeps_its_order():
    numbers = {"leaf0000": optax.contrib.MuonDimensionNumbers((0, 1, 2), 3), "leaf0001": None}
    muon = jaxfused.muon(0.1, muon_weight_dimension_numbers=numbers)
    assert turned(muon, "HWIO") == ["bf16"]  # For the logged norm.
