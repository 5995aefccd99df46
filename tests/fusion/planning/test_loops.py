import jax.numpy as jnp
import pytest

import jaxfused
from jaxfused.fusion.planning.graph import MATRICES
from jaxfused.transforms.common.occasions import when
from tests.support.planning import array, plan_of, plan_of_step

X, FLAG = array(4096), array(dtype="bool")


def the_loop(plan):
    (loop,) = (node for node in plan.graph.nodes if node.name == "while")
    return loop


def test_a_launch_overwrites_what_a_loop_leaves_in_a_donated_buffer():
    plan = plan_of(lambda x, is_due: 2 * when(jnp.sort, is_due, x), X, FLAG, aliases={0: 0})
    (launch,) = plan.launches
    assert launch.arrays[launch.program.stores[0].overwrites] == [the_loop(plan).outputs[1]]


def guarded(leak):
    def step(x, y, is_due, is_taken):
        new_x, new_y = when(lambda both: tuple(map(jnp.sort, both)), is_due, (x, y))
        flag = new_x.sum() > 0 if leak == "the flag needs the loop" else is_taken
        other = ~flag if leak == "two flags" else flag
        kept = jnp.where(flag, new_x, x), jnp.where(other, 2 * new_y, y)
        return *kept, new_y.max() if leak == "a result is logged" else 0

    return plan_of(step, X, X, FLAG, FLAG, aliases={0: 0, 1: 1})


def test_a_guard_skips_the_loop_and_keeps_no_old_state():
    plan = guarded(None)
    (x, y, *flags), loop = plan.graph.inputs, the_loop(plan)
    assert loop.inputs[0].node.name == "and" and loop.inputs[0].node.inputs == flags
    assert [node for node in plan.graph.nodes if {x, y} & {*node.inputs}] == [loop]
    assert plan.graph.outputs[0] is loop.outputs[1]


@pytest.mark.parametrize("leak", ["the flag needs the loop", "two flags", "a result is logged"])
def test_a_loop_whose_results_may_outlast_the_guard_still_runs(leak):
    plan = guarded(leak)
    assert the_loop(plan).inputs[0] is plan.graph.inputs[2]


def test_soap_writes_its_state_in_place_and_no_part_of_a_batch():
    plan = plan_of_step(jaxfused.soap(precision="bfloat16"), [array(64, 64)] * 2)
    overwritten = [
        value
        for launch in plan.launches
        for store in launch.program.stores
        if store.overwrites is not None
        for value in launch.arrays[store.overwrites]
    ]
    assert len(overwritten) == 2 * 5  # The parameter, two moments and two statistics.
    assert all(x.node is None or x.node.name != MATRICES for x in overwritten)
