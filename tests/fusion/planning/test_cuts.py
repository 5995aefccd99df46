"""Launches are cut in the order in which their gradients arrive."""

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxfused
from jaxfused import fusion
from jaxfused.fusion.planning import shards
from jaxfused.fusion.planning.cuts import AT_THE_START, MOST_WAITING_BYTES, Arrival
from tests.support.planning import array, plan_of

HALF = MOST_WAITING_BYTES // 8  # Two float32 leaves of this size fill a part.
BACKWARDS = [Arrival(depth, depth) for depth in (4, 3, 2, 1)]


def sgd(params, grads):
    return [p - g for p, g in zip(params, grads, strict=True)]


def parts(made, stage=-1):
    """The leaves of each launch, each by the number of the first input that it loads."""
    launches = made.stages[stage].launches
    return [[made.graph.inputs.index(value) for value in x.arrays[0]] for x in launches]


def planned(arrivals, size=HALF, fn=sgd, **options):
    leaves = [array(size)] * 4
    return plan_of(fn, leaves, leaves, arrivals=[AT_THE_START] * 4 + arrivals, **options)


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        (HALF // 2, [[0, 1, 2, 3]]),
        (HALF, [[2, 3], [0, 1]]),
        (HALF + 1, [[3], [2], [1], [0]]),
        (HALF * 4, [[3], [2], [1], [0]]),
    ],
)
def test_the_earliest_gradients_go_first_in_parts_up_to_the_limit(size, expected):
    assert parts(planned(BACKWARDS, size)) == expected


@pytest.mark.parametrize("arrival", [AT_THE_START, Arrival(3, 7)], ids=["arguments", "a scan"])
def test_gradients_that_arrive_together_stay_together(arrival):
    assert parts(planned([arrival] * 4)) == [[0, 1, 2, 3]]


def test_gradients_that_are_there_from_the_start_take_no_room():
    assert parts(planned([*BACKWARDS[:3], AT_THE_START])) == [[1, 2, 3], [0]]


def test_a_global_norm_is_cut_and_what_waits_for_it_is_not():
    def clipped(params, grads):
        total = sum(map(jnp.sum, grads))
        return sgd(params, [g / total for g in grads])

    made = planned(BACKWARDS, fn=clipped)
    assert (parts(made, 0), parts(made, 1)) == ([[6, 7], [4, 5]], [[0, 1, 2, 3]])


def test_what_waits_for_a_norm_over_shards_is_not_cut():
    tx = optax.chain(jaxfused.clip_by_global_norm(1.0, axis_name="x"), jaxfused.sgd(0.1))
    mesh = jax.make_mesh((1,), ("x",), (AxisType.Auto,), devices=jax.devices()[:1])

    @jax.shard_map(mesh=mesh, in_specs=P("x"), out_specs=P("x"))
    def step(params, grads):
        updates, _ = tx.update(lax.optimization_barrier(grads), tx.init(params), params)
        return optax.apply_updates(params, updates)

    leaves = [jax.ShapeDtypeStruct((HALF,), "float32", sharding=NamedSharding(mesh, P("x")))] * 4
    found = jaxfused.explain(jax.jit(step, donate_argnums=0), leaves, leaves)
    assert [bool(launch.writes) for launch in found.launches] == [False, True]


def test_the_limit_is_on_the_bytes_of_one_device():
    mesh = AbstractMesh((2,), ("x",), (AxisType.Auto,))
    halves = shards.Hint(shards.Evidence.STATED, NamedSharding(mesh, P("x")))
    made = planned(BACKWARDS, 2 * HALF, placement=shards.Placement(mesh, [halves] * 12))
    assert parts(made) == [[2, 3], [0, 1]]


def test_what_goes_into_one_batch_is_stored_by_one_launch():
    def double(arrays, shared, products):
        return [2 * arrays[0]]

    def fn(*leaves):
        works = [
            fusion.Work(double, ((),), (x.dtype,), cost=1 + i % 2) for i, x in enumerate(leaves)
        ]
        return fusion.each_matrix(works, [[lax.sin(x)] for x in leaves], [])

    assert parts(plan_of(fn, *[array(HALF)] * 4), 0) == [[0, 2], [1, 3]]
