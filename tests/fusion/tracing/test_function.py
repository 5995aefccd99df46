"""`fuse_fn(f)` is `f`, also where an equation says more than its primitive and its operands."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxfused
from tests.support import references as ref
from tests.support.fusing import check


@pytest.mark.parametrize("dtype", ["int32", "bfloat16"])
def test_a_product_in_another_dtype(kernels, dtype):
    x = jnp.array([100_000, 70_000], dtype)
    check(
        kernels, lambda x: (lax.mul(x, x, out_dtype=jnp.float32), x + x), x, implementation="pallas"
    )


def test_an_operation_with_a_requested_accuracy_is_left_to_xla():
    fused = jaxfused.fuse_fn(lambda x: lax.exp(x, accuracy=lax.AccuracyMode.HIGHEST))
    assert not jaxfused.explain(fused, jnp.ones(9)).launches


@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f], ids=["inner jit", "plain"])
def test_a_numpy_constant_that_changes_in_place_is_followed(emulated, wrap):
    scale, fused = np.ones(4, "f"), jaxfused.fuse_fn(lambda x: wrap(lambda y: y * scale)(x))
    assert fused(jnp.ones(4)).tolist() == [1] * 4
    scale[:] = 2
    assert fused(jnp.ones(4)).tolist() == [2] * 4


def draw(x):
    return x + lax.rng_uniform(0.0, 1.0, (4,))


def draw_in_a_loop(x):
    return lax.scan(_body, x, length=2)[0]


def _body(x, _):
    return draw(x), None


@pytest.mark.parametrize("fn", [draw, draw_in_a_loop])
def test_two_random_draws_stay_two(kernels, fn):
    fused = jaxfused.fuse_fn(lambda x: fn(x) - fn(x), implementation="pallas")
    # Not `kernels.run`, which counts: JAX lowers equal loops once, and compiles them twice.
    assert jaxfused.explain(fused, jnp.zeros(4)).launches
    assert jax.jit(fused)(jnp.zeros(4)).all()


def old_bits(key):
    with jax.threefry_partitionable(False):
        return jax.random.bits(key, (4,))


def new_bits(key):
    return jax.random.bits(key, (4,))


def test_equal_equations_under_different_settings_stay_apart(emulated):
    key = jax.random.key(0)
    expected = old_bits(key), new_bits(key)
    assert expected[0].tolist() != expected[1].tolist()
    both = jaxfused.fuse_fn(lambda key: (old_bits(key), new_bits(key)))
    ref.assert_same_bits(jax.jit(both)(key), expected)
    ref.assert_same_bits(tuple(jaxfused.fuse_fn(f)(key) for f in (old_bits, new_bits)), expected)


@pytest.mark.parametrize("size", [4, 5000, 70_001])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_maximum_and_a_minimum_keep_a_nan(kernels, size, dtype):
    fused = jaxfused.fuse_fn(lambda xs: [fold(x) for x in xs for fold in (jnp.max, jnp.min)])
    xs = [jnp.ones(size, dtype).at[i].set(jnp.nan) for i in (0, 2, -1)]
    assert np.isnan(np.array(kernels.run(fused, xs), float)).all()


@pytest.mark.filterwarnings("ignore::jaxfused.NotFusedWarning")
def test_a_linear_function_transposes_and_solves(emulated):
    x, weights = jnp.arange(1.0, 5.0), jnp.array([1.0, 2, 4, 8])
    fused = jaxfused.fuse_fn(lambda v: weights * v + jnp.roll(v, 1))
    matrix = np.diag(weights) + np.roll(np.eye(4), 1, 0)
    np.testing.assert_allclose(jax.linear_transpose(fused, x)(x)[0], matrix.T @ x)
    solution, _ = jax.scipy.sparse.linalg.bicgstab(fused, x)
    np.testing.assert_allclose(solution, np.linalg.solve(matrix, x), atol=1e-4)


def test_a_numpy_mask_keeps_its_value(emulated):
    fused, mask = jaxfused.fuse_fn(lambda x, mask: x[mask].sum()), np.array([True, False])
    for wrap in jax.jit, lambda f: f:
        with pytest.warns(jaxfused.NotFusedWarning, match="cannot be traced"):
            assert wrap(lambda x: fused(x, mask))(jnp.array([3.0, 4.0])) == 3
