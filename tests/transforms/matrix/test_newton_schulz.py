"""Muon's iteration against float64, at the device's default precision, and its batches."""

import collections
import re

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st
from optax.contrib import MuonDimensionNumbers

import jaxfused
from jaxfused import _intrinsics
from jaxfused.fusion.planning import graph
from jaxfused.internals import jaxprs
from tests.support import references as ref
from tests.support.backends import first_step

SHAPES = [(48, 48), (32, 128), (128, 32)]
TILED = [(256, 256), (256, 512), (512, 256)]
STACK = MuonDimensionNumbers(2, 1)


def orthogonalized(**options):
    """The first update of each matrix, without its factor."""

    def run(grads):
        tx = jaxfused.muon(-1.0, nesterov=False, consistent_rms=1.0, **options)
        new, _ = first_step(tx)(jax.tree.map(jnp.zeros_like, grads), grads)
        return jax.tree.map(lambda x: x / max(x.shape[-2:]) ** 0.5, new)

    return run


def with_spectrum(shape, condition, seed):
    u, _, vt = np.linalg.svd(np.random.default_rng(seed).normal(size=shape), full_matrices=False)
    return np.float32(u * np.geomspace(1, 1 / condition, min(shape)) @ vt)


def low_rank(count, rows, columns):
    """A stack of matrices, each with a rank from 1 to 4."""
    rng = np.random.default_rng(0)
    kept = np.arange(4) <= rng.integers(4, size=(count, 1, 1))
    kept = kept * rng.uniform(size=kept.shape)
    left, right = rng.normal(size=(count, rows, 4)), rng.normal(size=(count, 4, columns))
    return jnp.float32(kept * left @ right)


def distance(got, expected):
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


def singular_values(x):
    return np.linalg.svd(np.float64(x), compute_uv=False)


@pytest.mark.parametrize("ns_dtype", [None, "bfloat16"])
def test_singular_values_follow_float64_at_any_condition_and_scale(kernels, ns_dtype):
    run = kernels.compile(orthogonalized(ns_dtype=ns_dtype), [jnp.ones(x) for x in SHAPES])
    # The iteration multiplies a small singular value by 484, and rounding noise with it.
    bound = 0.3 if ns_dtype else 0.03 if kernels.name == "gpu" else 1e-3

    @hypothesis.given(st.integers(0, 8), st.integers(-8, 35), st.integers(0, 2**16))
    def check(condition, scale, seed):
        grads = [with_spectrum(x, 10.0**condition, seed) * np.float32(10.0**scale) for x in SHAPES]
        for x, got in zip(grads, run(grads), strict=True):
            expected = singular_values(ref.numpy_newton_schulz(x))
            np.testing.assert_allclose(singular_values(got), expected, atol=bound)
            assert singular_values(got)[0] < 1.25

    check()


def test_bfloat16_is_within_three_percent_on_ordinary_gradients(kernels):
    grads = list(ref.draw(SHAPES).values())
    for x, got in zip(grads, kernels.run(orthogonalized(ns_dtype="bfloat16"), grads), strict=True):
        assert 1e-3 < distance(got, ref.numpy_newton_schulz(x)) < 0.03


def test_float32_is_within_two_percent_at_the_default_precision(kernels):
    grads = list(ref.draw([*SHAPES, (32, 64), (512, 256)]).values())
    for x, got in zip(grads, kernels.run(orthogonalized(), grads), strict=True):
        assert distance(got, ref.numpy_newton_schulz(x)) < 0.02


def test_float32_adds_no_direction_to_a_gradient_of_rank_one(kernels):
    grads = [np.outer(*ref.draw([(rows,), (columns,)]).values()) for rows, columns in SHAPES]
    for got in kernels.run(orthogonalized(), grads):
        np.testing.assert_allclose(singular_values(got)[:2], [0.6965, 0], atol=0.02)


@pytest.mark.parametrize("preconditioning", ["frobenius", "spectral", "aol", "schatten"])
@pytest.mark.parametrize(("ns_dtype", "eps"), [(None, 0.0), ("bfloat16", 1e-8)])
def test_zero_tiny_huge_and_rank_one_gradients_give_bounded_updates(
    kernels, preconditioning, ns_dtype, eps
):
    tx = jaxfused.muon(1.0, eps=eps, ns_dtype=ns_dtype, preconditioning=preconditioning)
    zeros = jnp.zeros((16, 4))
    step = kernels.compile(first_step(tx), zeros, zeros)
    signs, one_entry = jnp.sign(ref.draw([zeros.shape])["leaf0000"]), zeros.at[0, 0].set(1)
    assert not step(zeros, zeros)[0].any()
    for grads in signs, jnp.ones_like(zeros), one_entry:
        for scale in 1e-44, 1e-37, 1e-20, 1, 1e20, jnp.finfo("float32").max:
            largest = singular_values(step(zeros, scale * grads)[0])[0]
            assert (0.6 if scale >= 1 else 0) <= largest < 1.25


@pytest.mark.parametrize(
    "options", [{}, {"ns_steps": 10}, {"ns_coeffs": "dion"}, {"preconditioning": "aol"}], ids=str
)
def test_no_gradient_of_low_rank_makes_bfloat16_diverge(kernels, options):
    run = orthogonalized(ns_dtype="bfloat16", muon_weight_dimension_numbers=STACK, **options)
    largest = singular_values(kernels.run(run, low_rank(4000, 8, 32)))[:, 0]
    assert 0.6 < largest.min() < largest.max() < 1.23


def test_mirrored_tiles_follow_float64_at_any_condition_and_rank(kernels, few_tiles):
    run = kernels.compile(orthogonalized(ns_dtype="bfloat16"), [jnp.ones(x) for x in TILED])
    assert kernels.products == 10 + 14 + 14
    ordinary = list(ref.draw(TILED).values())
    for x, got in zip(ordinary, run(ordinary), strict=True):
        assert distance(got, ref.numpy_newton_schulz(x)) < 0.03
    for condition in 1e3, 1e8, 1e300:  # The last leaves a rank of about six.
        grads = [with_spectrum(x, condition, 0) for x in TILED]
        for x, got in zip(grads, map(singular_values, run(grads)), strict=True):
            # At low rank, bfloat16's noise grows to 0.33, in optax too.
            np.testing.assert_allclose(got, singular_values(ref.numpy_newton_schulz(x)), atol=0.4)
            assert got[0] < 1.23


@pytest.mark.parametrize("kernels", [pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize("shape", TILED, ids=str)
def test_no_gradient_of_low_rank_makes_mirrored_tiles_diverge(kernels, few_tiles, shape):
    grads = low_rank(1000, *shape)
    run = orthogonalized(ns_dtype="bfloat16", muon_weight_dimension_numbers=STACK)
    got = kernels.run(run, grads)
    assert kernels.products
    # The columns of a gradient span those of its result, but for rounding noise.
    basis = np.linalg.qr(np.asarray(grads[:, :, :8]))[0]
    largest = singular_values(basis.mT @ np.asarray(got))[:, 0]
    assert 0.6 < largest.min() < largest.max() < 1.23


@pytest.mark.parametrize("donate", [(), (0,)])
def test_each_leaf_of_several_batches_gets_its_own_result(kernels, donate):
    shapes = [(32, 64), (32, 32)] * 6
    start, (grads,) = ref.problem(shapes, steps=1)
    params = jax.tree.map(jnp.array, start)
    tx = jaxfused.muon(-1.0, nesterov=False, consistent_rms=1.0)
    got, _ = kernels.run(first_step(tx), params, grads, donate=donate)
    expected = jax.tree.map(
        lambda p, g: np.float64(p) + max(g.shape) ** 0.5 * ref.numpy_newton_schulz(g), start, grads
    )
    ref.assert_close(got, expected, 0.02)
    if not donate:
        ref.assert_same_bits(params, start)


@pytest.mark.filterwarnings("ignore::jaxfused.NotFusedWarning")
@pytest.mark.parametrize("host", ["cpu", "tpu"])
@pytest.mark.parametrize(
    ("ns_dtype", "single", "paired"), [(None, "f32", "f32"), ("bfloat16", "bf16", "f16")]
)
def test_only_a_tpu_takes_single_steps_whichever_host_exports(
    monkeypatch, host, ns_dtype, single, paired
):
    """All of a TPU's products round to bfloat16."""
    monkeypatch.setattr(jax, "default_backend", lambda: host)
    step = jax.jit(orthogonalized(ns_dtype=ns_dtype, ns_steps=2))

    def products(platform):
        text = jax.export.export(step, platforms=[platform])(jnp.ones((4, 8))).mlir_module()
        return re.findall(r"dot_general.* -> tensor<1x4x(\d)x(\w+)>", text)

    assert {dtype for _, dtype in products("tpu")} == {single}
    assert {dtype for _, dtype in products("cuda")} == {paired}
    # A pair has one product by the matrix itself.
    assert [products(x).count(("8", d)) for x, d in [("tpu", single), ("cuda", paired)]] == [2, 1]


@pytest.mark.parametrize(("ns_dtype", "bound"), [(None, 1e-3), ("bfloat16", 0.05)])
def test_a_tpus_single_steps_follow_float64(monkeypatch, ns_dtype, bound):
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda tpu, default: tpu())
    grads = list(ref.draw(SHAPES[1:]).values())
    for x, got in zip(grads, jax.jit(orthogonalized(ns_dtype=ns_dtype))(grads), strict=True):
        assert distance(got, ref.numpy_newton_schulz(x)) < bound


@pytest.mark.parametrize("scale", [1e-60, 1e60])
def test_float64_keeps_its_range_with_a_narrow_iteration(x64, scale):
    x = np.random.default_rng(0).normal(size=(8, 12))
    got = jax.jit(orthogonalized(ns_dtype="float32", eps=0.0))(scale * x)
    ref.assert_close(got, ref.numpy_newton_schulz(x), 1e-4)


@pytest.mark.parametrize(("cap", "lengths"), [(2**28, {5}), (3 * 128, {2, 3}), (1, {1})])
def test_matrices_of_one_shape_are_batched_up_to_the_cap(monkeypatch, cap, lengths):
    monkeypatch.setattr(batches, "_BATCH_BYTES", cap)
    grads, run = ref.draw([(4, 8)] * 5), orthogonalized()
    equations = jaxprs.equations(jax.make_jaxpr(run)(grads))
    products = [x.outvars[0].aval for x in equations if x.primitive.name == "dot_general"]
    assert {x.shape[0] for x in products} == lengths
    ref.assert_close(jax.jit(run)(grads), jax.tree.map(ref.numpy_newton_schulz, grads))


def test_a_batch_waits_for_the_one_before_it(monkeypatch):
    """Otherwise XLA may hold the temporaries of all at once."""
    traced = jax.make_jaxpr(orthogonalized(ns_steps=1))(ref.draw([(4, 5), (6, 7), (8, 9)]))
    monkeypatch.setattr(_intrinsics, "name_of", lambda eqn: eqn.primitive.name)
    behind = collections.defaultdict(set)  # The sides of the products that a value depends on.
    for node in graph.build(traced, {}).nodes:
        sides = set().union(*map(behind.__getitem__, node.inputs))
        if node.name == "dot_general":
            side = node.outputs[0].aval.shape[1]
            assert sides >= set(range(4, side, 2))
            sides.add(side)
        behind.update(dict.fromkeys(node.outputs, sides))
    assert {4, 6, 8} in behind.values()
