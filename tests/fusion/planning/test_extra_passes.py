"""Which work goes back to XLA because XLA would do it in passing."""

import functools

import jax.numpy as jnp
import optax
import pytest
from jax import lax

import jaxfused
from tests.support.planning import array, classified, kinds, plan_of_step

X, MATRIX = array(8), array(4, 4)
without_extra_passes = functools.partial(classified, always_launch=False)


def test_xla_keeps_the_neighbours_of_a_transpose_and_no_other_leaf():
    graph = without_extra_passes(lambda x, y: (lax.cos(lax.sin(x).T), lax.exp(y)), MATRIX, X)
    assert kinds(graph) == [
        ("sin", "XLA_FUSION"),
        ("transpose", "XLA"),
        ("cos", "XLA_FUSION"),
        ("exp", "MAP"),
    ]


def test_the_neighbours_of_a_matrix_product_keep_the_kernels():
    graph = without_extra_passes(lambda x, y: lax.cos(lax.sin(x) @ y), MATRIX, MATRIX)
    assert kinds(graph) == [("sin", "MAP"), ("dot_general", "XLA"), ("cos", "MAP")]


def test_a_write_shares_xlas_pass_over_the_same_operand_and_a_norm_does_not():
    graph = without_extra_passes(lambda x: (x.T, lax.exp(x), jnp.sum(x * x)), MATRIX)
    assert kinds(graph) == [
        ("transpose", "XLA"),
        ("exp", "XLA_FUSION"),
        ("mul", "MAP"),
        ("reduce_sum", "REDUCE"),
    ]


TURN = optax.stateless_with_tree_map(lambda g, _: g + g.T)


@pytest.mark.parametrize(
    ("tx", "writes"),
    [
        (optax.chain(TURN, jaxfused.adam(0.1)), [3]),
        (jaxfused.skip_nonfinite(optax.chain(TURN, jaxfused.adam(0.1))), [3]),
        (optax.chain(jaxfused.adam(0.1), TURN), []),
        (optax.chain(TURN, optax.sgd(0.1, 0.9)), []),
    ],
    ids=["ours", "under a guard", "it would miss alone", "it has no kernels alone"],
)
def test_an_inner_optimizer_keeps_the_kernels_that_it_has_alone(tx, writes):
    launches = plan_of_step(tx, MATRIX).launches
    assert [len(launch.stores) for launch in launches] == writes
