"""NorMuon against its paper's algorithm, and all of Muon's variants inside the wrappers."""

import inspect

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from optax.contrib import MuonDimensionNumbers as Numbers

import jaxfused
from tests.support import references as ref
from tests.support.formats import smallest

pytestmark = pytest.mark.usefixtures("exact_products")


def numpy_normuon(p, gradients, rate, beta2=0.95, decay=0.0, rms=None):
    """For inputs along the last axis but one. With `rms` it is Algorithm 1 of the paper."""
    p, nu, (inputs, outputs) = np.float64(p), 0, p.shape[-2:]
    for o in ref.numpy_muon(gradients):
        nu = beta2 * nu + (1 - beta2) * (o * o).mean(-2, keepdims=True)
        scaled = o / (np.sqrt(nu) + 1e-8)
        own, now = (np.linalg.norm(x, axis=(-2, -1), keepdims=True) for x in (o, scaled))
        wanted = rms * (inputs * outputs) ** 0.5 if rms else own * max(1, outputs / inputs) ** 0.5
        p = p - rate * (scaled * wanted / now + decay * p)
    return p


def uneven(shapes, steps=3):
    """Each neuron's gradients have a scale of their own."""
    params, gradients = ref.problem(shapes, steps=steps)
    return params, jax.tree.map(
        lambda g: np.float32(g * np.geomspace(1, 30, g.shape[-1])[(None,) * (g.ndim - 1)]),
        gradients,
    )


def test_has_muons_arguments():
    ours, muons = (dict(inspect.signature(x).parameters) for x in (jaxfused.normuon, jaxfused.muon))
    assert ours.pop("beta2").default == 0.95 and list(ours.values()) == list(muons.values())


@pytest.mark.parametrize("rms", [None, 0.2])
def test_follows_the_paper_on_the_kernels(backend, rms):
    params, gradients = uneven([(32, 128), (32, 128), (160, 64), (3, 32, 128)])
    tx = jaxfused.normuon(
        0.1,
        beta2=0.6,
        weight_decay=0.3,
        consistent_rms=rms,
        muon_weight_dimension_numbers=dict.fromkeys(params, Numbers(-2, -1)),
        implementation=backend.implementation,
    )
    got, state = backend.train(tx, params, gradients)
    for key, p in params.items():
        expected = numpy_normuon(p, [g[key] for g in gradients], 0.1, 0.6, 0.3, rms)
        ref.assert_close(got[key], expected)
    assert ref.types(state) == ref.types(tx.init(params))
    assert not backend.planned or not backend.not_fused


@pytest.mark.parametrize("shape", [(1024, 256), (256, 1024), (96, 96)], ids=str)
@pytest.mark.parametrize(
    ("dtype", "ns_dtype", "bound"),
    [("float32", None, 0.01), ("bfloat16", None, 0.01), ("float32", "bfloat16", 0.03)],
)
def test_nearly_dead_neurons_get_their_whole_step(
    kernels, few_tiles, shape, dtype, ns_dtype, bound
):
    """They are scaled up, and so is anything that float16 makes of them."""
    noise = np.random.default_rng(0).normal(size=shape)
    grads = jnp.asarray(
        (noise * np.geomspace(1e-12, 1e3, shape[1]).clip(max=1)).astype(jnp.dtype(dtype))
    )
    with jax.default_matmul_precision(None):
        got, _ = kernels.train(jaxfused.normuon(1.0, ns_dtype=ns_dtype), 0 * grads, [grads])
    expected = numpy_normuon(0 * noise, [grads], 1.0)
    assert np.linalg.norm(np.float64(got) - expected) < bound * np.linalg.norm(expected)


def test_neurons_are_along_the_output_axes():
    params, gradients = uneven([(12, 5)])
    (p,), grads = params.values(), [g["leaf0000"] for g in gradients]
    expected = numpy_normuon(p, grads, 0.1)
    for turned, numbers in [
        (lambda x: x.T, Numbers(1, 0)),
        (lambda x: x.reshape(2, 2, 3, 5), Numbers((0, 1, 2), 3)),
    ]:
        tx = jaxfused.normuon(0.1, muon_weight_dimension_numbers=numbers)
        got, _ = ref.with_optax(tx, turned(p), list(map(turned, grads)))
        ref.assert_close(got, turned(expected))


@pytest.mark.parametrize(("rms", "eps"), [(None, 1e-8), (0.2, 0.0)])
def test_zero_gradients_and_dead_neurons_move_nothing(kernels, rms, eps):
    params = {"zero": jnp.ones((4, 6)), "dead": jnp.ones((4, 6)), "empty": jnp.ones((0, 3))}
    grads = params | {"zero": jnp.zeros((4, 6)), "dead": 1e30 * jnp.eye(4, 6)}
    got, _ = kernels.train(jaxfused.normuon(0.1, eps=eps, consistent_rms=rms), params, [grads] * 2)
    np.testing.assert_array_equal(got["zero"], 1)
    np.testing.assert_array_equal(got["dead"] < 1, np.eye(4, 6))


def test_other_leaves_take_muons_adamw_and_explain_lists_them():
    params, gradients = ref.problem([(4, 6), (6,)])
    got, expected = (
        ref.with_optax(x(0.1), params, gradients)[0] for x in (jaxfused.normuon, jaxfused.muon)
    )
    ref.assert_same_bits(got["leaf0001"], expected["leaf0001"])
    assert jaxfused.explain(jaxfused.normuon(0.1), params).groups["adam"] == ("['leaf0001']",)


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="`beta2`"):
        jaxfused.normuon(0.1, beta2=1.0)
    x = jnp.ones((2, 2))
    with pytest.raises((ValueError, TypeError), match="`normuon`"):
        jaxfused.normuon(0.1).update(x, jaxfused.muon(0.1).init(x), x)
    with pytest.raises((ValueError, TypeError), match="`muon`"):
        jaxfused.muon(0.1).update(x, jaxfused.normuon(0.1).init(x), x)


VARIANTS = {
    "normuon": lambda rate, **options: jaxfused.normuon(rate, **options),
    "polar_express": lambda rate, **options: jaxfused.muon(rate, "polar_express", **options),
    "scale_by_muon": lambda rate: jaxfused.fuse(
        optax.chain(jaxfused.scale_by_muon(), optax.scale(-rate))
    ),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_the_guard_and_a_storage_format_go_around_a_variant(kernels, standard_promotion, name):
    params, (first, second) = ref.problem([(64, 128)], "bfloat16", steps=2)
    tx = jaxfused.skip_nonfinite(smallest(VARIANTS[name](0.1)))
    carry = kernels.train(tx, params, [first, optax.tree.scale(jnp.nan, first), second])
    params, gradients = optax.tree.cast((params, [first, second]), "float32")
    got, expected = (
        jaxfused.from_compact(*carry)[0],
        ref.with_optax(VARIANTS[name](0.1), params, gradients)[0],
    )
    ref.assert_close(*(optax.tree.sub(x, params) for x in (got, expected)), 0.1)
    assert not kernels.not_fused


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (jaxfused.normuon, {"learning_rate": 0.1, "beta2": 0.5, "consistent_rms": 0.2}),
        (jaxfused.muon, {"learning_rate": 0.1, "ns_coeffs": "polar_express", "ns_steps": 9}),
        (jaxfused.scale_by_muon, {"beta": 0.5, "ns_steps": 3}),
    ],
)
def test_hyperparameters_can_be_injected_under_jit(kernels, standard_promotion, make, options):
    params, gradients = ref.problem([(6, 16), (7, 5)])
    tx = optax.inject_hyperparams(make)(**options)
    got, _ = kernels.train(tx._replace(init=jax.jit(tx.init)), params, gradients)
    ref.assert_close(got, ref.with_optax(make(**options), params, gradients)[0], 1e-4)


def test_nnx_and_equinox_train_with_it(kernels, standard_promotion):
    x = ref.draw([(32, 8)])["leaf0000"]

    def loss(model):
        return jnp.sum(jnp.sin(jax.vmap(model)(x)))

    model = nnx.Linear(8, 16, rngs=nnx.Rngs(0))
    expected = numpy_normuon(model.kernel[...], [nnx.grad(loss)(model).kernel[...]], 0.1)
    tx = jaxfused.normuon(0.1, muon_weight_dimension_numbers="flax")

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(loss)(model))

    step(model, nnx.Optimizer(model, tx, wrt=nnx.Param))
    ref.assert_close(model.kernel[...], expected, 1e-4)

    model = eqx.nn.Linear(8, 16, key=jax.random.key(0))
    grads, tx = (
        eqx.filter_grad(loss)(model),
        jaxfused.normuon(0.1, muon_weight_dimension_numbers="equinox"),
    )
    step = eqx.filter_jit(lambda m: eqx.apply_updates(m, tx.update(grads, tx.init(m), m)[0]))
    ref.assert_close(
        step(model).weight.T, numpy_normuon(model.weight.T, [grads.weight.T], 0.1), 1e-4
    )
