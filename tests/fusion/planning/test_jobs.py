"""How a stage's sinks are split by leaf, and the program that each job gets."""

import jax.numpy as jnp
from jax import lax

from jaxfused.fusion.planning import jobs
from jaxfused.fusion.planning.graph import Kind, find_leaves
from jaxfused.fusion.planning.jobs import Sink
from tests.support.planning import array, classified

X = array(8)


def split(graph, stored=()):
    """With all the results in one stage."""
    sinks = [
        Sink(value.node.inputs[0], value.node) if value.node.kind is Kind.REDUCE else Sink(value)
        for value in graph.outputs
        if value not in stored
    ]
    return jobs.split(sinks, set(stored), find_leaves(graph))


def loads(graph):
    return [sorted(map(graph.inputs.index, job.arrays)) for job in split(graph)]


def instructions(job):
    return [(x.operation.name, *x.args) for x in job.instructions]


def test_registers_number_the_arrays_the_scalars_and_the_instructions():
    graph = classified(lambda rate, g, p: p - rate * g, array(), X, X)
    (job,), (rate, g, p) = split(graph), graph.inputs
    assert (job.arrays, job.scalars) == ([p, g], [(rate, ())])
    assert instructions(job) == [("mul", 2, 1), ("sub", 0, 3)]
    assert job.stores == {graph.outputs[0]: 4}


def test_sinks_share_a_job_if_they_share_an_array_but_not_for_a_scalar():
    def fn(a, b, c, d, s):
        return a * s, b * s, c * s, d * s, a + c

    assert loads(classified(fn, X, X, X, X, array())) == [[1], [3], [0, 2]]


def test_equal_work_in_another_order_gives_equal_instructions():
    def fn(x, y):
        sin_x, cos_x, cos_y, sin_y = lax.sin(x), lax.cos(x), lax.cos(y), lax.sin(y)
        return sin_x - cos_x, sin_y - cos_y

    first, second = split(classified(fn, X, array(5)))
    assert first.instructions == second.instructions
    assert instructions(first) == [("sin", 0), ("cos", 0), ("sub", 1, 2)]


def test_what_an_earlier_stage_stored_is_loaded_and_not_computed_again():
    graph = classified(lambda x: (lax.sin(x), lax.cos(lax.sin(x))), X)
    (job,) = split(graph, stored=graph.outputs[:1])
    assert (job.arrays, instructions(job)) == (graph.outputs[:1], [("cos", 0)])


def test_the_sums_over_one_leaf_share_a_job_without_a_common_array():
    graph = classified(lambda p, g: (jnp.sum(p * p), jnp.max(g), p - g), X, X)
    del graph.outputs[2]  # It ties the leaf, but belongs to a later stage.
    (job,) = split(graph)
    assert [reduction[:2] for reduction in job.reductions] == [(2, "add"), (1, "max")]


def test_one_array_in_the_work_of_many_leaves_gives_jobs_of_at_most_24_arrays():
    graph = classified(lambda common, xs: [x * common for x in xs], X, [X] * 30)
    assert loads(graph) == [[*range(24)], [0, *range(24, 31)]]


def test_a_broadcast_statistic_is_a_scalar_and_a_reshape_is_no_instruction():
    graph = classified(lambda x, s: (x * s[None, :]).reshape(-1) + 1, array(300, 200), array(200))
    (job,), (x, s) = split(graph), graph.inputs
    assert job.arrays == [x] and job.scalars[0][0] is s
    assert instructions(job) == [("mul", 0, 1), ("add", 3, 2)]
    assert job.view.extent == (300, 200, 1)


def test_a_job_knows_which_registers_hold_one_value_a_group():
    def fn(x, scales):
        return (x * jnp.repeat(scales, 8)).reshape(-1, 8).max(-1)

    (job,) = split(classified(fn, array(64), X))
    assert instructions(job) == [("repeat", 1), ("mul", 0, 2), ("group_max", 3)]
    assert (job.group, job.grouped) == (8, {1, 4})
