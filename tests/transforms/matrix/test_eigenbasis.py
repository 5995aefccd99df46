"""The refresh of SOAP's bases, in each arithmetic that a device may get."""

import functools

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

from jaxfused.transforms.matrix.soap import eigenbasis
from jaxfused.transforms.matrix.soap.eigenbasis import Method
from jaxfused.transforms.matrix.soap.state import Side
from tests.support import soap

F32, BF16 = np.dtype(np.float32), np.dtype(jnp.bfloat16)
METHODS = {"float32": Method(F32, False, F32), "16 bits": Method(F32, True, BF16)}
each_method = pytest.mark.parametrize(
    ("name", "length"),
    [(name, 300) for name in METHODS]  # Two blocks, with padding.
    + [pytest.param(name, 2100, marks=pytest.mark.gpu) for name in METHODS],
)
everywhere = pytest.mark.parametrize(
    "name", [*METHODS, *(pytest.param(x, marks=pytest.mark.gpu, id=f"{x}-gpu") for x in METHODS)]
)


@functools.cache
def compiled(fn, name):
    return jax.jit(lambda side: fn(side, METHODS[name]))


def in_a_basis(rng, grads, name):
    """A side whose statistic is that of these rotated gradients, rounded as a step rounds it."""
    statistic = (grads @ grads.T).astype(METHODS[name].statistic_dtype)
    basis = np.linalg.qr(rng.normal(size=statistic.shape))[0]
    return Side(statistic.astype(F32), basis.astype(F32))


def refresh(side, name):
    new, order = compiled(eigenbasis.refreshed, name)(jax.tree.map(lambda x: x[None], side))
    return Side(*(np.float64(x[0]) for x in new)), order[0]


def unrotated(side):
    statistic, basis = map(np.float64, side)
    return basis.T @ statistic @ basis


@each_method
def test_a_refresh_is_a_step_of_the_qr_algorithm(name, length):
    rng = np.random.default_rng(0)
    sizes = rng.permutation(np.geomspace(1, 0.01, length))[:, None]
    side = in_a_basis(rng, sizes * rng.normal(size=(length, 4 * length)), name)
    new, order = refresh(side, name)
    expected = soap.householder(unrotated(side), np.float64(side.basis.T))[0].T
    tolerance = 1e-3 if name == "float32" else 3e-2
    assert (np.diff(side.statistic.diagonal()[order]) <= 0).all()
    signs = np.sign((new.basis * expected).sum(1, keepdims=True))
    assert np.median(np.linalg.norm(signs * new.basis - expected, axis=1)) < tolerance
    assert np.median(abs((side.basis[order] * expected).sum(1))) < 0.99  # It had far to go.
    statistic = new.basis @ unrotated(side) @ new.basis.T
    roots = np.sqrt(statistic.diagonal())
    assert abs((new.statistic - statistic) / roots / roots[:, None]).max() < tolerance


def hard_gradients(rng, n):
    normal, index = lambda *shape: rng.normal(size=shape), np.arange(n)[:, None]
    dense = np.linalg.qr(normal(n, n))[0]
    return {
        "zero": np.zeros((n, 1)),
        "tiny": 1e-17 * normal(n, n),
        "underflowing": 1e-21 * normal(n, n),
        "huge": 1e17 / n * normal(n, n),
        "rank one": normal(n, 1),
        "rank 16": normal(n, 16),
        "dead rows": normal(n, 64) * (index % 3 == 0),
        "equal eigenvalues": dense,
        "two eigenvalues": dense * (1 + (index.T % 2)),
        "a power law": dense * (1.0 + index.T) ** -1.5,
        "every magnitude": np.geomspace(1e15, 1e-25, n)[:, None] * normal(n, 64),
    }


@each_method
def test_hard_statistics_need_no_fallback(name, length):
    rng = np.random.default_rng(1)
    for kind, grads in hard_gradients(rng, length).items():
        grads = grads[np.argsort(-np.linalg.norm(grads, axis=1))]
        side = in_a_basis(rng, grads, name)
        new, is_done = compiled(eigenbasis._qr_step, name)(jax.tree.map(lambda x: x[None], side))
        assert is_done.all() and np.isfinite(new.statistic).all(), kind
        assert soap.distance_from_orthonormal(new.basis) < 3e-5, kind
        before, after = (np.float64(x).trace() for x in (side.statistic, new.statistic[0]))
        assert after == pytest.approx(before, rel=1e-2, abs=1e-28), kind


@everywhere
def test_a_failure_falls_back_for_its_own_matrix(name):
    rng = np.random.default_rng(2)
    good = in_a_basis(rng, rng.normal(size=(12, 40)), name)
    indefinite = good._replace(statistic=good.statistic + 500 * (1 - np.eye(12, dtype=F32)))
    overflowed, lost = (good._replace(statistic=good.statistic * x) for x in (np.inf, np.nan))
    stack = functools.partial(jax.tree.map, lambda *xs: np.stack(xs))
    new, _ = compiled(eigenbasis.refreshed, name)(stack(good, indefinite, overflowed, lost))
    alone, _ = compiled(eigenbasis.refreshed, name)(stack(*[good] * 4))
    np.testing.assert_allclose(new.basis[0], alone.basis[0], atol=1e-5)
    assert soap.distance_from_orthonormal(new.basis) < 1e-5 and not new.statistic[2:].any()
    basis, values = np.float64(new.basis[1]), np.linalg.eigvalsh(indefinite.statistic)[::-1]
    np.testing.assert_allclose(basis @ unrotated(indefinite) @ basis.T, np.diag(values), atol=0.05)


@everywhere
@hypothesis.settings(max_examples=60)
@hypothesis.given(st.integers(0, 2**31), st.integers(1, 30), st.floats(-25, 25), st.floats(0, 30))
def test_any_statistic_leaves_a_finite_orthonormal_basis(name, seed, rank, exponent, spread):
    rng = np.random.default_rng(seed)
    sizes = 10 ** (exponent - spread * rng.random((12, 1))) * (rng.random((12, 1)) < 0.8)
    with np.errstate(over="ignore"):
        side = in_a_basis(rng, sizes * rng.normal(size=(12, rank)), name)
    new, order = refresh(side, name)
    assert soap.distance_from_orthonormal(new.basis) < 1e-5 and sorted(order) == [*range(12)]
    assert np.isfinite(new.statistic).all()
