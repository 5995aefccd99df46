"""Equations that are put in other terms while a graph is built."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from tests.support.planning import array, graph_of, names

X, MATRIX, SCALAR = array(8), array(4, 4), array()


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, ok: x + jnp.zeros_like(x),
        lambda x, ok: jnp.zeros(8, "bfloat16").astype(x.dtype) + x,
        lambda x, ok: x + lax.select(ok, jnp.zeros_like(x), jnp.zeros_like(x)),
    ],
    ids=["zeros", "cast zeros first", "under a guard"],
)
def test_an_update_of_zeros_gives_the_parameter_itself(fn):
    graph = graph_of(fn, X, array(dtype="bool"))
    assert (graph.nodes, graph.outputs) == ([], graph.inputs[:1])


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, ok: x + jnp.ones_like(x),
        lambda x, ok: x + lax.select(ok, jnp.zeros_like(x), jnp.ones_like(x)),
    ],
    ids=["ones", "zeros on one side"],
)
def test_any_other_sum_stays(fn):
    assert names(graph_of(fn, X, array(dtype="bool")))[-1] == "add"


@pytest.mark.parametrize(("second", "left"), [(SCALAR, []), (X, ["optimization_barrier"])])
def test_a_barrier_goes_unless_it_holds_an_array(second, left):
    assert names(graph_of(lambda *xs: lax.optimization_barrier(xs), SCALAR, second)) == left


def test_a_reduction_sees_through_a_reshape():
    graph = graph_of(lambda x: jnp.max(x.ravel()), MATRIX)
    assert names(graph) == ["reduce_max"] and graph.nodes[0].inputs == graph.inputs


@pytest.mark.parametrize(
    ("reduce", "dtype", "pair"),
    [
        (lax.reduce_sum, "float32", "add"),
        (lax.reduce_max, "bfloat16", "max"),
        (lax.reduce_and, "bool", "and"),
    ],
)
def test_a_reduction_of_three_stacked_scalars_is_two_pairs(reduce, dtype, pair):
    graph = graph_of(lambda xs: reduce(jnp.stack(xs), (0,)), [array(dtype=dtype)] * 3)
    assert names(graph) == [pair, pair]


def test_a_sum_of_stacked_16_bit_scalars_is_not_rounded_at_each_pair():
    scalars = [array(dtype="bfloat16")] * 3
    graph = graph_of(lambda xs: lax.reduce_sum(jnp.stack(xs), (0,)), scalars)
    assert names(graph)[-1] == "reduce_sum"


def test_an_inner_product_is_a_sum_over_the_unflattened_leaves():
    graph = graph_of(jnp.vdot, MATRIX, MATRIX)
    assert names(graph) == ["mul", "reduce_sum"] and graph.nodes[0].inputs == graph.inputs


def test_an_inner_product_under_vmap_is_a_sum_for_each_member():
    graph = graph_of(jax.vmap(jnp.vdot), MATRIX, MATRIX)
    assert names(graph) == ["mul", "reduce_sum"] and graph.outputs[0].aval.shape == (4,)


def test_an_inner_product_in_16_bits_is_summed_in_float32():
    graph = graph_of(jnp.vdot, *[array(8, dtype="bfloat16")] * 2)
    assert [(node.name, node.outputs[0].dtype.name) for node in graph.nodes[-3:]] == [
        ("mul", "float32"),
        ("reduce_sum", "float32"),
        ("convert_element_type", "bfloat16"),
    ]


@pytest.mark.parametrize(
    ("fn", "x"),
    [
        (jnp.matmul, MATRIX),
        (lambda x, y: jnp.tensordot(x, y, ((0, 1), (1, 0))), MATRIX),
        (jnp.vdot, array(8, dtype="int32")),
    ],
    ids=["matrices", "crossed axes", "integers"],
)
def test_any_other_product_stays(fn, x):
    assert names(graph_of(fn, x, x)) == ["dot_general"]
