"""Which nodes the kernels take, and the reasons that are given for the rest."""

import jax.numpy as jnp
import pytest
from jax import lax

from jaxfused.fusion.planning import classify
from tests.support.planning import array, classified, kinds

X, MATRIX = array(8), array(4, 4)


def test_kernels_take_work_on_arrays_and_leave_scalars_and_transposes():
    graph = classified(lambda x, s: (jnp.sum(x * lax.sqrt(s)), x.T), MATRIX, array())
    assert kinds(graph) == [
        ("sqrt", "XLA"),
        ("mul", "MAP"),
        ("reduce_sum", "REDUCE"),
        ("transpose", "XLA"),
    ]


@pytest.mark.parametrize(
    ("fn", "x", "y", "kind"),
    [
        (lax.div, X, X, "MAP"),
        (lax.div, MATRIX, array(1, 1), "MAP"),
        (lax.div, *[array(8, dtype="int32")] * 2, "XLA"),
        (lax.add, *[array(8, dtype="int32")] * 2, "MAP"),
        (lax.add, *[array(8, dtype="int8")] * 2, "XLA"),
    ],
)
def test_an_operation_needs_one_shape_and_a_dtype_that_it_accepts(fn, x, y, kind):
    assert kinds(classified(fn, x, y)) == [(fn.__name__, kind)]


def test_real_work_on_the_parts_of_a_complex_leaf_stays_on_xla():
    graph = classified(lambda z, x: (z.real * 2, x * 2), array(8, dtype="complex64"), X)
    assert kinds(graph) == [("real", "XLA"), ("mul", "XLA"), ("mul", "MAP")]


@pytest.mark.parametrize(("returned", "kind"), [(False, "MAP"), (True, "XLA")])
def test_a_boolean_array_must_stay_in_registers(returned, kind):
    def fn(x, y):
        positive = x > 0
        return lax.select(positive, x, y), [positive] * returned

    assert kinds(classified(fn, X, X)) == [("gt", kind), ("select_n", kind)]


def test_an_array_that_is_made_of_scalars_is_uniform_and_gets_no_pass_to_sum_it():
    def fn(x, s):
        filled = lax.sin(jnp.full_like(x, s))
        return filled, x * filled, jnp.sum(filled)

    graph = classified(fn, X, array())
    assert [value in graph.uniform for value in graph.outputs] == [True, False, False]
    assert kinds(graph)[-1] == ("reduce_sum", "XLA")


def test_work_on_groups_that_does_not_fit_goes_back_to_xla():
    graph = classified(lambda x: jnp.sum(x.reshape(4, 8).max(-1)), array(32))
    assert kinds(graph) == [("group_max", "XLA"), ("reduce_sum", "REDUCE")]


def merged(fn, *args):
    graph = classified(fn, *args)
    classify.merge_reductions(graph)
    return graph


def test_sums_and_a_scalar_merge_into_one_reduction():
    graph = merged(lambda a, b, c: jnp.sum(a) + jnp.sum(b) + c, X, MATRIX, array())
    assert kinds(graph) == [("add", "REDUCE")] and graph.nodes[0].inputs == graph.inputs


def test_a_sum_that_is_also_used_alone_keeps_its_node():
    graph = merged(lambda a, b: (jnp.sum(a), jnp.sum(a) + jnp.sum(b)), X, X)
    assert kinds(graph) == [("reduce_sum", "REDUCE"), ("add", "REDUCE")]
    assert graph.nodes[1].inputs == [graph.outputs[0], graph.inputs[1]]


@pytest.mark.parametrize(("axis", "nodes"), [(1, 1), (0, 3)])
def test_sums_merge_if_they_keep_only_leading_axes(axis, nodes):
    graph = merged(lambda a, b: a.sum(axis) + b.sum(axis), MATRIX, MATRIX)
    assert len(graph.nodes) == nodes


def test_a_sum_of_maxima_is_not_merged():
    graph = merged(lambda a, b: jnp.max(a) + jnp.max(b), X, X)
    assert kinds(graph) == [("reduce_max", "REDUCE"), ("reduce_max", "REDUCE"), ("add", "XLA")]


def test_what_is_left_to_xla_is_named_by_dtype_or_by_operation():
    def fn(codes, x, s):
        return codes * codes + codes, lax.sin(x).T, lax.sqrt(s)

    graph = classified(fn, array(8, dtype="int8"), MATRIX, array(), always_launch=False)
    by_dtype, others = classify.left_to_xla(graph)
    assert by_dtype == ["add, mul: kernels do not work on int8 arrays"]
    assert [note.split(":")[0] for note in others] == [
        "1 x transpose",
        "1 x other operations on the same leaves",
    ]
