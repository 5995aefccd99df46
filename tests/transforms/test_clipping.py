import functools
import math

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxfused
from tests.support import references as ref


def clip(backend, max_norm, grads, **options):
    tx = jaxfused.clip_by_global_norm(max_norm, implementation=backend.implementation)
    return backend.run(lambda g: tx.update(g, tx.init(g))[0], grads, **options)


@pytest.mark.parametrize(
    ("dtype", "max_norm", "grads", "expected"),
    [
        ("float32", 1, [3e19, 4e19], [0.6, 0.8]),
        ("float32", 1, [2.4e38, 3.2e38], [0.6, 0.8]),
        ("float32", 1e-30, [3e18, 4e18], [6e-31, 8e-31]),
        ("float32", 1e-25, [3e-25, 4e-25], [6e-26, 8e-26]),
        ("float32", 1e30, [3e30, 4e30], [6e29, 8e29]),
        ("float32", math.inf, [3e30, 4e30], [3e30, 4e30]),
        ("float32", 0, [0, 0], [0, 0]),
        ("float32", 0, [3, 4], [0, 0]),
        ("float16", 1, [300, 400], [0.6, 0.8]),
        ("bfloat16", 1, [3e37, 4e37], [0.6, 0.8]),
        ("float64", 1, [3e300, 4e300], [0.6, 0.8]),
        ("float64", 1e-300, [3e-300, 4e-300], [6e-301, 8e-301]),
    ],
)
def test_every_finite_gradient_clips_rightly(backend, dtype, max_norm, grads, expected):
    with jax.enable_x64(dtype == "float64"):
        got = clip(backend, max_norm, jnp.array(grads, dtype))
    assert got.dtype == dtype
    ref.assert_close(got, np.array(expected), 1e-6 if dtype == "float32" else None)


@pytest.mark.parametrize("shape", [(), (1,), (1, 1)])
@pytest.mark.parametrize(("scale", "max_norm"), [(1e30, 1e-20), (1e-30, 1e-35)])
def test_leaves_of_one_element_clip_rightly_too(backend, shape, scale, max_norm):
    grads = [jnp.full(shape, n * scale) for n in (3, -4)]
    got = clip(backend, max_norm, grads, launches=0)
    np.testing.assert_allclose(np.ravel(got), [0.6 * max_norm, -0.8 * max_norm], rtol=1e-6)


def test_a_gradient_within_the_limit_keeps_its_bits(backend):
    grads = ref.draw([(50,), (7, 3)], ["float32", "bfloat16"])
    ref.assert_same_bits(clip(backend, 100.0, grads), grads)


def test_infinity_stays_not_finite_and_nan_reaches_every_element(backend):
    assert not np.isfinite(clip(backend, 1.0, jnp.array([np.inf, 1]))).all()
    assert np.isnan(clip(backend, 1.0, [jnp.array([np.nan, 1]), jnp.ones(2)])).all()


def test_has_optaxs_numbers_and_state(backend):
    grads, tx = ref.draw([(), (0,), (1,), (3,), (127,), (1025,)]), optax.clip_by_global_norm(2.0)
    ref.assert_close(clip(backend, 2.0, grads), tx.update(grads, tx.init(grads))[0])
    assert type(jaxfused.clip_by_global_norm(2.0).init(grads)) is type(tx.init(grads))


def norm_of_1024_leaves(backend, leaf, launches):
    norm = functools.partial(jaxfused.global_norm, implementation=backend.implementation)
    return backend.run(norm, [jnp.array(leaf, "bfloat16")] * 1024, launches=launches)


def test_the_norm_of_1024_bfloat16_leaves_is_summed_in_float32(kernels):
    ref.assert_same_bits(norm_of_1024_leaves(kernels, [1], launches=0), np.float32(32))


def test_a_launch_sums_1024_bfloat16_leaves_in_float32(kernels):
    ref.assert_same_bits(norm_of_1024_leaves(kernels, [0.5] * 4, launches=1), np.float32(32))


def test_the_norm_is_right_at_every_scale(backend):
    shapes = [(2100,), (3, 5)]
    norm = backend.compile(
        lambda x: jaxfused.global_norm(x, implementation=backend.implementation), ref.draw(shapes)
    )

    @hypothesis.settings(max_examples=100)
    @hypothesis.given(st.integers(-110, 120), st.integers(0, 2**16))
    def check(exponent, seed):
        grads = ref.draw(shapes, seed=seed, scale=2.0**exponent)
        expected = math.hypot(*np.concatenate([np.ravel(g) for g in grads.values()]).tolist())
        np.testing.assert_allclose(norm(grads), expected, rtol=2e-6)

    check()


@pytest.mark.parametrize(
    ("tree", "norm", "dtype"),
    [
        ({}, 0, "float32"),
        ([3.0, None, np.array([4, 0])], 5, "float64"),
        ([np.array([3 + 4j], "complex64")], 5, "float32"),
        ([np.array([3e200 + 4e200j])], 5e200, "float64"),
        ([np.float32([3, 0]), np.zeros(2, jax.dtypes.float0), np.float16([4])], 5, "float32"),
    ],
)
def test_the_norm_of_unusual_leaves_is_never_narrowed(x64, tree, norm, dtype):
    got = jaxfused.global_norm(tree)
    assert got.dtype == dtype
    np.testing.assert_allclose(got, norm, rtol=1e-7)


@pytest.mark.parametrize("differentiate", [jax.grad, jax.jacfwd])
@pytest.mark.parametrize("scale", [1e-30, 1e-10, 1, 1e14, 1e30])
def test_derivatives_are_right_at_every_scale(differentiate, scale):
    x, clip = jnp.array([3.0, 4.0]) * scale, jaxfused.clip_by_global_norm(scale)
    np.testing.assert_allclose(differentiate(jaxfused.global_norm)(x), [0.6, 0.8], rtol=1e-6)
    if 1e-10 <= scale <= 1e14:  # optax's own range
        first = differentiate(lambda x: clip.update(x, clip.init(params=x))[0][0])
        np.testing.assert_allclose(first(x), [0.128, -0.096], rtol=1e-5)


def test_second_and_complex_derivatives_are_optaxs(standard_promotion):
    x, z = jnp.array([3.0, -4.0]), jnp.array([3 + 1j, -4j])
    ours, theirs = (
        (jax.hessian(f)(x), jax.grad(f)(z)) for f in (jaxfused.global_norm, optax.tree.norm)
    )
    ref.assert_close(ours, theirs)


@pytest.mark.parametrize(
    "derivative", [jax.hessian, lambda f: jax.grad(lambda x: jax.grad(f)(x)[0])]
)
def test_second_derivatives_pass_through_a_scan(derivative):
    def of(norm):
        def loop(x):
            return jax.lax.scan(lambda x, _: (jnp.sin(x) / norm(x), None), x, length=2)[0].sum()

        return jax.jit(derivative(loop))(jnp.array([1.0, -2.0, 3.0]))

    np.testing.assert_allclose(of(jaxfused.global_norm), of(optax.tree.norm), atol=1e-5)


@pytest.mark.parametrize("inner", [lambda f: f, jax.jit], ids=["plain", "jitted"])
def test_norms_under_vmap_take_every_kind_of_leaf_over_the_whole_range(inner):
    scales, rng = np.array([[1e-30, 1.0], [1e30, 0.0]]), np.random.default_rng(0)

    def draw(shape, dtype):
        return np.multiply.outer(scales, rng.normal(size=shape)).astype(dtype)

    mapped = [draw((3, 5), "float32"), draw((7,), jnp.bfloat16), draw((), "float32")]
    mapped += [draw((0,), "float32"), 1j * draw((2,), "complex64"), draw((2**20,), "float32")]
    shared = np.full(4, 1e-27, "float32")
    norm = inner(lambda mapped: jaxfused.global_norm([*mapped, shared], implementation="xla"))
    squares = (np.abs(x.astype("complex128")).reshape(2, 2, -1) ** 2 for x in mapped)
    expected = np.sqrt(sum(x.sum(2) for x in squares) + 4 * float(shared[0]) ** 2)
    np.testing.assert_allclose(jax.vmap(jax.vmap(norm))(mapped), expected, rtol=1e-5)
    row = [x[1] for x in mapped]
    np.testing.assert_allclose(jax.vmap(norm)(row), expected[1], rtol=1e-5)


def test_vmap_gathers_no_leaf_that_only_jit_knows_to_be_sharded():
    mesh = jax.sharding.Mesh(jax.devices("cpu"), "x")
    columns = jax.NamedSharding(mesh, jax.P(None, None, "x"))
    leaves = [np.ones((2, 4, size), "float32") for size in (64, 80)]
    norm = jax.jit(jax.vmap(jaxfused.global_norm), in_shardings=columns).lower(leaves).compile()
    assert norm(leaves).tolist() == [24, 24]
    assert "all-gather" not in norm.as_text()
