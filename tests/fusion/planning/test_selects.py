"""A choice between a leaf and a constant leaves a sum."""

import jax
import jax.numpy as jnp
import optax
import pytest

from tests.support.planning import array, graph_of, names, plan_of

X = array(4, 30, 20)


@pytest.mark.parametrize("around", [lambda f: f, jax.vmap], ids=["plain", "vmap"])
@pytest.mark.parametrize("norm", [optax.safe_norm, optax.safe_root_mean_squares])
def test_a_safe_norm_is_one_sum(around, norm):
    (launch,) = plan_of(around(lambda x: norm(x, 0.1)), X).launches
    assert len(launch.reductions) == 1


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, flags: jnp.where(x > 0, 1.0, x).sum(),
        lambda x, flags: jnp.where(flags[:, None, None], 1.0, x).sum((0, 1)),
        lambda x, flags: jnp.where(flags[0], x * x, x).sum(),
        lambda x, flags: (jnp.where(flags[0], 1.0, x) * x).sum(),
    ],
    ids=["by element", "along a summed axis", "no constant", "with another array"],
)
def test_any_other_choice_stays_inside(fn):
    assert names(graph_of(fn, X, array(4, dtype="bool")))[-1] == "reduce_sum"
