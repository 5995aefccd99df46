"""Which `cond` becomes selects, and which stays."""

import jax
import pytest
from jax import lax

import jaxfused
from jaxfused.internals import jaxprs
from tests.support.planning import array, graph_of, names

X, LOSS, COUNT = array(2000), array(), array(dtype="int32")


def conds_and_selects(graph):
    selects = [node for node in graph.nodes if node.name == "select_n" and node.arrays]
    return names(graph).count("cond"), len(selects)


def update_or_keep(due, p, g):
    return lax.cond(due, lambda: p - g, lambda: p)


def test_a_guard_becomes_a_select_between_new_and_old():
    graph = graph_of(lambda loss, p, g: update_or_keep(lax.is_finite(loss), p, g), LOSS, X, X)
    assert conds_and_selects(graph) == (0, 1)
    _, if_false, if_true = graph.outputs[0].node.inputs
    assert if_false is graph.inputs[1] and if_true.node.name == "sub"


def test_a_cond_that_skips_work_on_a_schedule_stays():
    graph = graph_of(lambda count, p, g: update_or_keep(count % 10 == 0, p, g), COUNT, X, X)
    assert conds_and_selects(graph) == (1, 0)


def test_a_schedule_between_branches_that_all_work_becomes_selects():
    def fn(count, x):
        return lax.switch(count, [lambda: x + 1, lambda: x * 2, lambda: x / 3])

    assert conds_and_selects(graph_of(fn, COUNT, X)) == (0, 2)


def test_a_result_that_the_branches_share_needs_no_select():
    def fn(loss, x):
        return lax.cond(loss > 0, lambda: (x * 2, x + 1), lambda: (x * 2, x - 1))

    graph = graph_of(fn, LOSS, X)
    assert [value.node.name for value in graph.outputs] == ["mul", "select_n"]


@pytest.mark.parametrize(("flag", "name"), [(True, "sin"), (False, "cos")])
def test_a_cond_on_a_constant_is_its_branch(flag, name):
    assert names(graph_of(lambda x: lax.cond(flag, lax.sin, lax.cos, x), X)) == [name]


@pytest.mark.parametrize(("size", "expected"), [(1024, (0, 1)), (1025, (1, 0))])
def test_work_that_no_kernel_can_do_keeps_the_cond_unless_it_is_on_a_small_table(size, expected):
    def fn(loss, x):
        return lax.cond(loss > 0, lambda: lax.cumsum(x), lambda: x)

    assert conds_and_selects(graph_of(fn, LOSS, array(size))) == expected


@pytest.mark.parametrize(
    "branch",
    [
        lambda s: lax.while_loop(lambda s: s > 1, lambda s: s / 2, s),
        lambda s: jax.pure_callback(abs, LOSS, s),
    ],
    ids=["a loop", "a callback"],
)
def test_what_must_not_run_in_a_branch_that_is_not_taken_keeps_the_cond(branch):
    graph = graph_of(lambda s: lax.cond(lax.is_finite(s), jax.jit(branch), lax.neg, s), LOSS)
    assert names(graph)[-1] == "cond"


def test_a_fused_function_in_a_cond_that_stays_is_told_so():
    def fn(count, x):
        return lax.cond(count == 0, jaxfused.fuse_fn(lax.sin), lambda x: x, x)

    _, taken = graph_of(fn, COUNT, X).outputs[0].node.eqn.params["branches"]
    fused = [eqn for eqn in jaxprs.equations(taken) if eqn.primitive.name == "jaxfused"]
    assert [eqn.params["route"].in_cond for eqn in fused] == [True]
