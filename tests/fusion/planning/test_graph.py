"""Inlining, common subexpressions, dead code, and the arrays that form a leaf."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxfused
from jaxfused.fusion.planning import classify
from jaxfused.fusion.planning.graph import find_leaves
from tests.support.planning import array, classified, graph_of, names

X = array(8)


def plain_graph(fn, *args):
    return graph_of(fn, *args, rewrites={})


def with_custom_jvp(fn):
    custom = jax.custom_jvp(fn)
    custom.defjvps(lambda tangent, *_: tangent)
    return custom


@pytest.mark.parametrize("call", [jax.jit, jax.checkpoint, with_custom_jvp, jaxfused.fuse_fn])
def test_a_call_is_inlined(call):
    graph = plain_graph(lambda x: lax.cos(call(lambda y: lax.sin(y))(x)), X)
    assert names(graph) == ["sin", "cos"]
    sin, cos = graph.nodes
    assert (sin.inputs, cos.inputs, graph.outputs) == (graph.inputs, sin.outputs, cos.outputs)


def test_a_call_that_asked_for_xla_stays_whole():
    on_xla = jaxfused.fuse_fn(lax.cos, implementation="xla")
    assert names(plain_graph(lambda x: on_xla(x) + 1, X)) == ["jaxfused", "add"]


def test_equal_expressions_are_merged_even_across_a_call():
    graph = plain_graph(lambda x: (lax.sin(x) * 2.0, jax.jit(lambda x: lax.sin(x) * 2.0)(x)), X)
    assert names(graph) == ["sin", "mul"]
    assert graph.outputs[0] is graph.outputs[1]


@pytest.mark.parametrize(
    ("fn", "name"),
    [
        (lambda x: (x**2, x**3), "integer_pow"),
        (lambda x: (x * 0.0, x * -0.0), "mul"),
        (lambda x: [lax.iota("int32", 8) for _ in range(2)], "iota"),
        (lambda x: [lax.rng_uniform(0.0, 1.0, (8,)) for _ in range(2)], "rng_uniform"),
    ],
    ids=["parameters", "the sign of zero", "no inputs", "draws without a key"],
)
def test_these_stay_two(fn, name):
    assert names(plain_graph(fn, X)) == [name, name]


def test_dead_code_is_dropped_even_inside_a_call():
    both = jax.jit(lambda x: (lax.exp(lax.sin(x)), lax.cos(x)))
    assert names(plain_graph(lambda x: both(x)[1], X)) == ["cos"]


def test_an_array_has_more_than_one_element():
    graph = plain_graph(lambda *xs: xs, array(), array(0), array(1, 1), array(2))
    assert [value.is_array for value in graph.inputs] == [False, False, False, True]


def leaf_numbers(graph):
    """For each input, the first input that is in the same leaf."""
    leaves = find_leaves(graph)
    roots = [leaves.find(value) for value in graph.inputs]
    return [roots.index(root) for root in roots]


def test_elementwise_work_ties_a_parameter_to_its_moment_and_its_gradient():
    def fn(p, q, m, n, g, h, rate):
        return p - rate * (m + g), q - rate * (n + h)

    assert leaf_numbers(classified(fn, *[X] * 6, array())) == [0, 1, 0, 1, 0, 1, 6]


def test_an_array_that_is_made_of_scalars_ties_no_leaves():
    graph = classified(lambda x, y: (x * jnp.full_like(x, 2), y * jnp.full_like(y, 2)), X, X)
    assert names(graph).count("broadcast_in_dim") == 1
    assert leaf_numbers(graph) == [0, 1]


def test_a_merged_reduction_ties_no_leaves():
    graph = classified(lambda x, y: jnp.sum(x) + jnp.sum(y), X, X)
    classify.merge_reductions(graph)
    assert [node.inputs for node in graph.nodes] == [graph.inputs]
    assert leaf_numbers(graph) == [0, 1]


def test_work_on_xla_ties_no_leaves():
    assert leaf_numbers(classified(lambda x, y: x @ y, array(4, 4), array(4, 4))) == [0, 1]
