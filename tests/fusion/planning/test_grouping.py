"""Which work on groups becomes an intrinsic, and which of that the kernels cannot take."""

import jax.numpy as jnp
import pytest

from jaxfused import _intrinsics
from jaxfused.fusion.planning import grouping
from jaxfused.fusion.planning.graph import Kind
from tests.support.planning import array, graph_of, names

X = array(3, 768)


def largest(x, group):
    return x.reshape(*x.shape[:-1], -1, group).max(-1)


@pytest.mark.parametrize("group", [4, 32, 128])
def test_a_groups_maximum_and_its_repetition_are_one_node_each(group):
    graph = graph_of(lambda x: jnp.repeat(largest(x, group), group, -1), X)
    assert names(graph) == ["group_max", "repeat"]
    assert [node.outputs[0].aval.shape for node in graph.nodes] == [(3, 768 // group), (3, 768)]


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: largest(x, 2),
        lambda x: largest(x, 24),
        lambda x: largest(x, 256),
        lambda x: x.reshape(-1, 8).max(-1),
        lambda x: x.reshape(3, 96, 8).max(1),
    ],
    ids=["too small", "no power of two", "past a warp", "rows are merged", "another axis"],
)
def test_any_other_maximum_stays(fn):
    assert names(graph_of(fn, X)) == ["reshape", "reduce_max"]


@pytest.mark.parametrize(("times", "axis"), [(3, -1), (4, 0)])
def test_any_other_repetition_stays(times, axis):
    graph = graph_of(lambda x: jnp.repeat(x, times, axis), X)
    assert names(graph) == ["broadcast_in_dim", "reshape"]


def misfits(fn, *args):
    """As if kernels took every node, since `classify` would hand the misfits back at once."""
    graph = graph_of(fn, *args)
    for node in graph.nodes:
        node.kind = Kind.REDUCE if node.name.startswith("reduce_") else Kind.MAP
    graph.uniform = {node.outputs[0] for node in graph.nodes if node.name == "position"}
    return [node.name for node in grouping.misfits(graph)]


def test_each_leaf_may_have_its_own_size_of_group():
    assert misfits(lambda x, y: (largest(x, 8), largest(y, 16)), X, X) == []


def test_two_sizes_of_group_in_one_leaf_do_not_fit_and_spare_the_other_leaves():
    def fn(x, y):
        return largest(x, 8), largest(x, 16), jnp.repeat(largest(y, 8), 8, -1)

    assert misfits(fn, X, X) == ["group_max", "group_max"]


@pytest.mark.parametrize(("reduce", "expected"), [(jnp.sum, ["group_max"]), (jnp.max, [])])
def test_a_sum_over_groups_does_not_fit_since_it_would_count_each_element(reduce, expected):
    assert misfits(lambda x: reduce(largest(x, 8)), X) == expected


def test_a_position_fits_among_the_elements_but_not_among_the_groups():
    codes = array(3, 768, dtype="uint32")

    def numbered(x):
        return x + _intrinsics.position(x)

    assert misfits(lambda x: largest(numbered(x), 8), codes) == []
    assert misfits(lambda x: numbered(largest(x, 8)), codes) == ["group_max"]
