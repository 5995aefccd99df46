"""The chains in `docs/muon-recipes.md`, against their formulas."""

import numpy as np
import pytest

from tests.support import references as ref
from tests.support.pages import ROOT, run_samples

pytestmark = pytest.mark.usefixtures("exact_products", "standard_promotion")


def norm(x):
    return np.linalg.norm(x, axis=(-2, -1), keepdims=True)


def hyperball(p, gradients):
    radius = norm(p)
    for o in ref.numpy_muon(gradients):
        p = p - 0.01 * radius * o / norm(o)
        p = radius * p / norm(p)
    return p


def cautious(p, gradients):
    for o in ref.numpy_muon(gradients):
        p = p - 0.02 * (o + 0.1 * p * (o * p >= 0))
    return p


def qkv(p, gradients):
    thirds = zip(*(np.split(g, 3, -1) for g in gradients), strict=True)
    return p - 0.02 * np.concatenate([sum(ref.numpy_muon(x)) for x in thirds], -1)


@pytest.mark.parametrize("formula", [hyperball, cautious, qkv])
def test_a_recipe_follows_its_formula_wholly_on_the_kernels(kernels, formula):
    tx = run_samples(ROOT / "docs" / "muon-recipes.md")[0][formula.__name__]
    params, gradients = ref.problem([(32, 96), (3, 32, 96), (3, 64, 48)], steps=2)
    got, _ = kernels.train(tx, params, gradients)
    for key, start in params.items():
        expected = formula(np.float64(start), [np.float64(g[key]) for g in gradients])
        ref.assert_close(got[key] - start, expected - np.float64(start), 1e-3)
    assert not kernels.not_fused and not kernels.copied_arrays
    in_place = sum(x.elements for x in kernels.launches if x.in_place)
    assert in_place == 2 * sum(x.size for x in params.values())  # Momentum, and then parameters.
