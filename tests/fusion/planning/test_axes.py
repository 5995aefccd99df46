"""Which values are statistics, and which work along axes goes back to XLA."""

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax

import jaxfused
from tests.support.planning import array, classified, kinds, plan_of, plan_of_step

X = array(300, 200)


def test_all_that_is_tied_to_a_rows_sum_is_a_statistic():
    def fn(x, old):
        new = old + x.sum(1)
        return x * lax.rsqrt(new / new.max())[:, None], new

    graph = classified(fn, X, array(300))
    assert [value.is_array for value in graph.inputs + graph.outputs] == [True, False, True, False]
    assert [name for name, kind in kinds(graph) if kind == "STATISTIC"] == [
        "add",
        "reduce_max",
        "div",
        "rsqrt",
    ]


def test_constants_do_not_tie_a_leaf_to_a_statistic_of_its_shape():
    def fn(x, bias):
        return x.sum(1) * jnp.ones(300), bias * jnp.ones(300)

    assert [v.is_array for v in classified(fn, X, array(300)).outputs] == [False, True]


def test_what_an_inner_optimizer_updates_is_a_leaf_although_it_is_a_mean():
    tx = jaxfused.adam(0.1)

    def step(params, state, per_example):
        return jaxfused.step(tx, per_example.mean(0), state, params)

    params = array(200)
    (launch,) = plan_of(step, params, jax.eval_shape(tx.init, params), X).launches
    assert (launch.sizes, len(launch.stores)) == ([200], 3)


def refused(fn, *args, **options):
    graph = classified(fn, *args, **options)
    return [(node.name, why) for node, why in graph.refused.items()]


@pytest.mark.parametrize(
    ("fn", "x", "options", "name", "why"),
    [
        (lambda x: x.sum(1), array(10**6, 3), {}, "reduce_sum", "cannot tile"),
        (lambda x: x.ravel(), X, {}, "reshape", "only copy"),
        (lambda x: (y := x + 1, y.ravel()), X, {}, "reshape", "only copy"),
        (lambda x: (x @ x.T).sum(1), X, {}, "reduce_sum", "matrix products"),
        (lambda x: (x + 1).ravel(), X, {"on_mesh": True}, "reshape", "on a mesh"),
        (lambda x: x.reshape(100, -1).sum(1), X, {"on_mesh": True}, "reshape", "on a mesh"),
    ],
)
def test_a_misfit_goes_to_xla_with_its_reason(fn, x, options, name, why):
    ((found, reason),) = refused(fn, x, **options)
    assert found == name and why in reason


@pytest.mark.parametrize("on_mesh", [False, True])
def test_a_norm_sees_through_a_reshape_that_keeps_whole_axes(on_mesh):
    def fn(x):
        return jnp.linalg.norm(x.ravel()), jnp.linalg.norm(x.reshape(len(x), -1), axis=1)

    assert not refused(fn, array(4, 30, 20), on_mesh=on_mesh)


def test_a_refused_leaf_spares_the_others():
    tx = optax.chain(optax.adaptive_grad_clip(0.1), optax.sgd(0.1))
    made = plan_of_step(tx, [array(10**6, 3), X])
    assert [launch.sizes for launch in made.launches] == [[60000], [60000]]


def test_a_plan_does_not_grow_with_the_rows():
    def counts(rows):
        made = plan_of_step(optax.adafactor(0.1), [array(rows, 256)] * 3)
        return len(made.graph.nodes), len(made.launches), made.launches[0].program

    assert counts(2**9) == counts(2**22)
