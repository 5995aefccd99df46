"""Muon's iteration against float64, at the device's default precision, and its batches."""

import re

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st
from optax.contrib import MuonDimensionNumbers

import jaxfused
from tests.support import references as ref
from tests.support.backends import first_step

SHAPES = [(48, 48), (32, 128), (128, 32)]
TILED = [(256, 256), (256, 512), (512, 256)]
STACK = MuonDimensionNumbers(2, 1)


def orthogonalized(**options):
    """The first update of each matrix, without its factor."""

    def run(grads):
        tx = jaxfused.muon(-1.0, nesterov=False, consistent_rms=1.0, **options)
        new, _ = first_step(tx)(jax.tree.map(lambda x: 0 * x, grads), grads)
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
    bound = 0.3 if ns_dtype else 0.03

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
    for x, got in zip(grads, kernels.run(orthogonalized(ns_dtype="float32"), grads), strict=True):
        assert distance(got, ref.numpy_newton_schulz(x)) < 0.02


def four_kinds(rows, columns):
    """Noise, a power law, a steep one, and a rank of eight."""
    rng, side = np.random.default_rng(0), min(rows, columns)
    left, right = rng.normal(size=(rows, side)), rng.normal(size=(side, columns))
    k = np.arange(1, side + 1)
    return np.stack(
        [rng.normal(size=(rows, columns)), *(left * s @ right for s in (1 / k, 1 / k**2, k <= 8))]
    )


@pytest.mark.parametrize(
    ("shape", "products"),
    [((16, 64), 0), ((256, 256), 15), ((256, 1024), 17), ((1001, 250), 17)],
    ids=str,
)
def test_the_default_is_within_one_percent_at_any_scale(kernels, few_tiles, shape, products):
    grads = np.float32(four_kinds(*shape))
    grads /= np.linalg.norm(grads, axis=(1, 2), keepdims=True)
    run = kernels.compile(orthogonalized(muon_weight_dimension_numbers=STACK), grads)
    assert kernels.products == products
    for scale in np.float32([1e-13, 1e-6, 1, 1e36]):
        for got, expected in zip(
            run(scale * grads), ref.numpy_newton_schulz(scale * grads), strict=True
        ):
            assert 1e-5 < distance(got, expected) < 0.01


# From the paper's Algorithm 1.
POLAR_EXPRESS = np.array(
    [
        (8.28721201814563, -23.595886519098837, 17.300387312530933),
        (4.107059111542203, -2.9478499167379106, 0.5448431082926601),
        (3.9486908534822946, -2.908902115962949, 0.5518191394370137),
        (3.3184196573706015, -2.488488024314874, 0.51004894012372),
        (2.300652019954817, -1.6689039845747493, 0.4188073119525673),
        (1.891301407787398, -1.2679958271945868, 0.37680408948524835),
        (1.8750014808534479, -1.2500016453999487, 0.3750001645474248),
    ]
) / 1.01 ** np.array([[1, 3, 5]])


@pytest.mark.parametrize("steps", [3, 10])
def test_polar_express_follows_the_paper_and_converges(exact_products, steps):
    x = with_spectrum((24, 40), 100, 0)
    got = jax.jit(orthogonalized(ns_coeffs="polar_express", ns_steps=steps))(x)
    rows = [*POLAR_EXPRESS, *[(1.875, -1.25, 0.375)] * 3][:steps]
    ref.assert_close(got, ref.numpy_newton_schulz(x, rows, margin=1.01), 1e-4)
    assert np.allclose(singular_values(got), 1, atol=1e-5) == (steps == 10)


def with_tf32(x, rows):
    """optax's iteration on a GPU, which rounds each product's operands to 11 bits."""

    def dot(*operands):
        return np.matmul(
            *(np.ldexp(np.round(m * 2**11), e - 11) for m, e in map(np.frexp, operands))
        )

    for a, b, c in rows:
        gram = dot(x, x.T)
        x = a * x + dot(b * gram + dot(c * gram, gram), x)
    return x


def test_polar_express_is_as_exact_by_default_as_optaxs_products(kernels, few_tiles):
    grads = np.float32([*four_kinds(256, 512), *low_rank(3, 256, 512)])
    run = orthogonalized(ns_coeffs="polar_express", muon_weight_dimension_numbers=STACK)
    for x, got in zip(np.float64(grads), kernels.run(run, grads), strict=True):
        expected = ref.numpy_newton_schulz(x, POLAR_EXPRESS[:5], margin=1.01)
        theirs = with_tf32(x / np.linalg.norm(x) / 1.01, POLAR_EXPRESS[:5])
        # The result's own rounding to float16 is 2e-4.
        assert distance(got, expected) < 1.5 * distance(theirs, expected) + 2e-4


@pytest.mark.parametrize("preconditioning", ["spectral", "aol", "schatten"])
def test_the_default_takes_rows_of_any_size_and_a_traced_count(kernels, preconditioning):
    x = np.float32(four_kinds(30, 100)[0] * np.geomspace(1, 1e-5, 30)[:, None])

    def run(x, steps):
        return orthogonalized(preconditioning=preconditioning, ns_steps=steps)(x)

    with jax.default_matmul_precision("highest"):
        expected = jax.jit(run, static_argnums=1)(x, 5)
    assert distance(kernels.run(run, x, 5), expected) < 0.01


def test_the_default_has_the_derivative_of_float32(kernels):
    """A tangent this small would vanish in float16."""
    x, weights = ref.draw([(8, 24)] * 2).values()

    def derivative(**options):
        tx = jaxfused.scale_by_muon(implementation="xla", **options)
        return jax.jit(
            jax.grad(lambda x: jnp.vdot(1e-15 * weights, tx.update(x, tx.init(x), x)[0]))
        )(x)

    ref.assert_close(derivative(), derivative(ns_dtype="float32"))
    assert derivative().any()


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
    "options",
    [
        {},
        {"ns_steps": 10},
        {"ns_coeffs": "dion"},
        {"preconditioning": "aol"},
        {"ns_dtype": None},
        {"ns_dtype": None, "ns_coeffs": "polar_express"},
    ],
    ids=str,
)
def test_no_gradient_of_low_rank_makes_16_bits_diverge(kernels, options):
    options = {"ns_dtype": "bfloat16"} | options
    run = orthogonalized(muon_weight_dimension_numbers=STACK, **options)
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
@pytest.mark.parametrize(
    ("platform", "ns_dtype", "precision", "operands", "by_the_matrix"),
    [
        ("cuda", None, None, "f16", 1),
        ("cuda", None, "default", "f16", 1),
        ("cuda", None, "high", "f32", 1),
        ("cuda", None, "highest", "f32", 1),
        ("cuda", "float32", None, "f32", 1),
        ("cuda", "bfloat16", None, "f16", 1),
        ("cpu", None, None, "f32", 1),
        ("tpu", None, None, "f32", 2),  # Its products round to bfloat16, so it takes no pairs.
        ("tpu", "bfloat16", None, "bf16", 2),
    ],
)
def test_the_products_suit_the_platform_and_the_precision_of_the_trace(
    platform, ns_dtype, precision, operands, by_the_matrix
):
    with jax.default_matmul_precision(precision):
        traced = jax.jit(orthogonalized(ns_dtype=ns_dtype, ns_steps=2)).trace(jnp.ones((256, 512)))
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    products = re.findall(
        r"dot_general.*precision = \[(\w+).*x(\w+)>\) -> tensor<1x256x(\d+)", text
    )
    assert {x[:2] for x in products} == {((precision or "default").upper(), operands)}
    assert [x[2] for x in products].count("512") == by_the_matrix


def test_a_cpu_has_float32s_numbers():
    grads = list(ref.draw(SHAPES).values())
    ref.assert_close(jax.jit(orthogonalized())(grads), list(map(ref.numpy_newton_schulz, grads)))


def test_a_vmap_may_have_no_members():
    assert jax.jit(jax.vmap(orthogonalized()))(jnp.ones((0, 4, 4))).shape == (0, 4, 4)


def test_members_of_a_vmap_may_differ_in_coefficients(kernels):
    grads, rows = (
        np.float32(four_kinds(16, 40)).reshape(2, 2, 16, 40),
        [ref.STANDARD[0], (2, -1.5, 0.5)],
    )

    def run(grads, coeffs):
        return orthogonalized(ns_coeffs=coeffs, muon_weight_dimension_numbers=STACK)(grads)

    for x, row, got in zip(
        grads, rows, kernels.run(jax.vmap(run), grads, jnp.array(rows)), strict=True
    ):
        assert distance(got, ref.numpy_newton_schulz(x, [row] * 5)) < 0.01


@pytest.mark.parametrize("scale", [1e-60, 1e60])
def test_float64_keeps_its_range_with_a_narrow_iteration(x64, scale):
    x = np.random.default_rng(0).normal(size=(8, 12))
    got = jax.jit(orthogonalized(ns_dtype="float32", eps=0.0))(scale * x)
    ref.assert_close(got, ref.numpy_newton_schulz(x), 1e-4)
