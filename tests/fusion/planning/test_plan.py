"""Whole plans: which jobs share a launch, and which operand each result overwrites."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxfused
from jaxfused.fusion.planning import plan
from jaxfused.pallas.multi_tensor import tiling
from tests.support.optimizers import clip_adamw
from tests.support.planning import array, kinds, names, plan_of, plan_of_step

X = array(8)


def overwritten(made):
    """From the number of each stored result to that of the input that it overwrites, or None."""
    inputs, outputs = made.graph.inputs, made.graph.outputs
    return {
        outputs.index(value): None
        if store.overwrites is None
        else inputs.index(launch.arrays[store.overwrites][leaf])
        for launch in made.launches
        for store, column in zip(launch.program.stores, launch.stores, strict=True)
        for leaf, value in enumerate(column)
    }


def test_the_example_of_the_architecture_page():
    made = plan_of_step(clip_adamw(), {"b": array(9000), "w": array(100, 200)})
    (norm,), (update,) = (stage.launches for stage in made.stages)
    assert norm.sizes == update.sizes == [9000, 20000]
    firsts = (tiling.first_blocks(x.grid, tiling.choose(x.program, x.grid)) for x in (norm, update))
    assert [np.diff(x).tolist() for x in firsts] == [[2, 3], [9, 20]]
    assert (len(norm.arrays), len(norm.reductions), len(norm.stores)) == (1, 3, 0)
    assert (len(update.arrays), len(update.reductions)) == (4, 0)
    assert overwritten(made) == {i: i for i in (0, 1, 3, 4, 5, 6)}  # The third is the count.


def test_leaves_share_a_launch_whatever_their_shapes_if_their_work_and_dtypes_are_equal():
    def fn(a, b, c, d):
        return lax.sin(a), lax.cos(b), lax.sin(c), lax.sin(d)

    made = plan_of(fn, array(2), array(3), array(4, 5), array(6, dtype="bfloat16"))
    assert [launch.sizes for launch in made.launches] == [[2, 20], [3], [6]]


def test_a_scalar_is_a_constant_or_shared_or_one_for_each_leaf():
    def fn(xs, shared, own):
        return [(x * 0.5 + shared) / s for x, s in zip(xs, own, strict=True)]

    made = plan_of(fn, [X, X], array(), [array(), array()])
    (launch,), (_, _, shared, *own) = made.launches, made.graph.inputs
    assert [(x.constant, x.per_leaf) for x in launch.program.scalars] == [
        (np.float32(0.5).tobytes(), False),
        (None, False),
        (None, True),
    ]
    assert [[value for value, _ in column] for column in launch.scalars] == [[shared], own]


@pytest.mark.parametrize(("donated", "lengths"), [(range(514), [514]), ((), [257, 257])])
def test_more_than_1024_buffers_take_launches_of_even_length(donated, lengths):
    made = plan_of(lambda xs: list(map(lax.neg, xs)), [X] * 514, donated=donated)
    assert [len(launch.sizes) for launch in made.launches] == lengths


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {0: None, 1: None}),
        ({"donated": [1]}, {0: 1, 1: None}),
        ({"donated": [0, 1]}, {0: 0, 1: 1}),
        ({"aliases": {0: 1, 1: 0}}, {0: 1, 1: 0}),
        ({"aliases": {1: 0}}, {0: None, 1: 0}),
    ],
    ids=["nothing donated", "one", "in order", "by alias", "a claimed buffer"],
)
def test_a_result_overwrites_its_alias_or_else_the_next_donated_operand(options, expected):
    assert overwritten(plan_of(lambda x, y: (y + x, y - x), X, X, **options)) == expected


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: (lax.sin(x), x),
        lambda x: (x.astype("bfloat16"),),
        lambda x: (lax.sin(x), lax.sin(x) @ x),
    ],
    ids=["returned", "another dtype", "read later"],
)
def test_a_donated_operand_that_does_not_fit_or_is_still_needed_is_spared(fn):
    assert overwritten(plan_of(fn, array(4, 4), donated=[0])) == {0: None}


def test_a_temporary_is_overwritten_without_any_donation():
    (launch,) = plan_of(lambda x: lax.sin(x @ x), array(4, 4)).launches
    assert [store.overwrites for store in launch.program.stores] == [0]


def test_adans_last_gradient_is_stored_from_the_kernel():
    made = plan_of_step(jaxfused.adan(0.1), X)
    *_, old_gradient, _, gradient = made.graph.inputs
    position = made.graph.inputs.index(old_gradient)
    copy = made.graph.outputs[position].node
    assert (copy.name, copy.inputs) == ("copy", [gradient])
    assert len(made.launches) == 1 and overwritten(made) == {i: i for i in range(5)}


def test_a_result_that_goes_to_two_buffers_is_stored_twice():
    made = plan_of(lambda x, y: (x + y, x + y), X, X, aliases={0: 0, 1: 1})
    assert len(made.launches) == 1 and overwritten(made) == {0: 0, 1: 1}


def test_an_input_that_stays_in_its_buffer_is_not_stored():
    made = plan_of(lambda x, y: (x + y, y), X, X, aliases={0: 0, 1: 1})
    assert overwritten(made) == {0: 0}


@pytest.mark.parametrize(("always_launch", "launches"), [(False, 0), (True, 2)])
def test_launches_that_add_a_pass_are_made_only_on_demand(always_launch, launches):
    made = plan_of(lambda x: lax.cos(lax.sin(x).T), array(4, 4), always_launch=always_launch)
    assert len(made.launches) == launches


def test_a_plan_without_barriers_leaves_all_else_to_xla_as_it_is():
    jaxpr = jax.make_jaxpr(lambda x: x / lax.optimization_barrier(jnp.vdot(x, x)))(X)
    made = plan.without_barriers(jaxpr)
    assert kinds(made.graph) == [("dot_general", "XLA"), ("div", "XLA")]
    assert [(names(stage), stage.launches) for stage in made.stages] == [(names(made.graph), [])]
