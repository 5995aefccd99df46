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


@pytest.mark.parametrize("lead", [(), (3,)], ids=["plain", "vmap"])
def test_what_an_inner_optimizer_updates_is_a_leaf_although_it_is_a_mean(lead):
    tx = jaxfused.adam(0.1)

    def step(params, state, per_example):
        return jaxfused.step(tx, per_example.mean(0), state, params)

    params, around = array(*lead, 200), jax.vmap if lead else lambda f: f
    state = jax.eval_shape(around(tx.init), params)
    (launch,) = plan_of(around(step), params, state, array(*lead, 300, 200)).launches
    assert (launch.sizes, len(launch.stores)) == ([params.size], 3)


@pytest.mark.parametrize("around", [lambda f: f, jax.vmap], ids=["plain", "vmap"])
def test_a_parameter_that_the_model_broadcasts_keeps_its_kernels(around):
    tx = jaxfused.fuse(optax.sgd(0.1))

    def step(params, x):
        grads = jax.grad(lambda p: jnp.sum(((x + p[0][None]) @ p[1] + p[2][None, None]) ** 2))(
            params
        )
        return optax.apply_updates(params, tx.update(grads, tx.init(params), params)[0])

    lead = () if around is not jax.vmap else (2,)
    params = [array(*lead, *shape) for shape in [(30, 20), (20, 40), (40,)]]
    made = plan_of(around(step), params, array(*lead, 64, 30, 20))
    stored = {v for launch in made.launches for column in launch.stores for v in column}
    assert stored.issuperset(made.graph.outputs)


def test_a_large_state_that_follows_a_mean_is_no_statistic():
    ((name, why),) = refused(lambda m, g: m + g.mean(0), array(200, 200), array(32, 200, 200))
    assert name == "reduce_sum" and "itself a leaf" in why


def test_matrices_of_any_heights_share_a_launch_for_their_rows():
    leaves = [array(64 + i, 256) for i in range(16)]
    assert len(plan_of(lambda xs: [x.sum(1) for x in xs], leaves).launches) == 1


def refused(fn, *args, **options):
    graph = classified(fn, *args, **options)
    return [(node.name, why) for node, why in graph.refused.items()]


@pytest.mark.parametrize(
    ("fn", "x", "options", "name", "why"),
    [
        (lambda x: x.sum(1), array(10**6, 3), {}, "reduce_sum", "cannot tile"),
        (lambda x: x.ravel(), X, {}, "reshape", "only copy"),
        (lambda x: (y := x + 1, y.ravel()), X, {}, "reshape", "only copy"),
        (lambda x: (x @ x.T).sum(1), X, {}, "reduce_sum", "activations"),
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
