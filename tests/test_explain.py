import jax
import jax.numpy as jnp
import optax
import pytest

import jaxfused
from jaxfused.pallas import devices
from tests.support.backends import lower_for_cuda, optax_step
from tests.support.optimizers import clip_adamw

PARAMS = {"w": jax.ShapeDtypeStruct((1000, 1000), "float32"), "b": jnp.ones(1000), "name": None}
TURN = optax.stateless_with_tree_map(lambda g, _: g + g.T)


def test_the_table_and_the_attributes_hold_the_same_facts():
    plan = jaxfused.explain(clip_adamw(), PARAMS)
    assert str(plan).splitlines()[:4] == [
        "This step updates 1,001,000 of 1,001,000 parameters on the kernels: 2 launches, "
        "32.0 bytes a parameter.",
        "launch  leaves   elements  reads        writes                 sums  MB moved",
        "     1       2  1,001,000  1 x float32  -                         3      4.00",
        "     2       2  1,001,000  4 x float32  3 x float32, in place     -     28.03",
    ]
    norm, update = plan.launches
    assert (norm.leaves, norm.reads, norm.sums, norm.bytes_moved) == (2, ("float32",), 3, 4_004_000)
    assert (update.elements, update.writes, update.in_place) == (1_001_000, ("float32",) * 3, 3)
    assert (plan.parameters, plan.bytes_per_parameter, plan.not_fused) == (1_001_000, 32, ())
    assert (
        plan.runs_here
        == bool(devices.gpus())
        == ("here the step runs on plain XLA" not in str(plan))
    )
    assert plan._repr_html_().count("<tr>") == 3
    assert "<td>3 x float32, in place</td>" in plan._repr_html_()


def test_a_jitted_step_is_explained_as_it_is_and_again_from_the_cache():
    step, state = jax.jit(optax_step(clip_adamw())), jax.eval_shape(clip_adamw().init, PARAMS)
    first, second = (jaxfused.explain(step, PARAMS, state, PARAMS) for _ in range(2))
    assert first == second
    assert "3 x float32, fresh" in str(first)


@pytest.mark.parametrize(
    ("tx", "launches", "reason"),
    [
        (optax.adam(0.1), False, "Nothing here gives jaxfused arrays"),
        (jaxfused.adam(0.1, implementation="xla"), False, "implementation='xla'"),
        (
            optax.chain(jaxfused.adam(0.1), optax.scale(2)),
            False,
            "as with a later link",
        ),
        (jaxfused.fuse(optax.chain(TURN, optax.sgd(0.1))), True, "1 x transpose"),
    ],
)
def test_what_is_not_fused_is_named_without_a_warning(standard_promotion, tx, launches, reason):
    plan = jaxfused.explain(tx, PARAMS)
    assert bool(plan.launches) == launches
    assert reason in str(plan)


def test_a_dtype_off_the_list_is_named():
    plan = jaxfused.explain(clip_adamw(), [jnp.ones(3, "complex64")])
    assert plan.launches == ()
    assert all("complex64" in note for note in plan.not_fused) and plan.not_fused


def test_bad_arguments():
    with pytest.raises(TypeError, match="gradient transformation or a function"):
        jaxfused.explain(PARAMS, clip_adamw())
    with pytest.raises(TypeError, match="parameters alone"):
        jaxfused.explain(clip_adamw())


def test_extra_arguments_may_be_types(standard_promotion):
    tx = jaxfused.fuse(optax.chain(optax.adam(0.1), optax.contrib.reduce_on_plateau()))
    plan = jaxfused.explain(tx, PARAMS, value=jax.ShapeDtypeStruct((), "float32"))
    assert [launch.in_place for launch in plan.launches] == [3]


def test_a_miss_is_not_blamed_on_a_choice_that_nobody_made():
    (missed,) = jaxfused.explain(
        optax.chain(jaxfused.fuse(clip_adamw()), optax.scale(0.5)), PARAMS
    ).not_fused
    assert "not added to the parameters" in missed
    (chosen,) = jaxfused.explain(
        jaxfused.fuse(clip_adamw(), implementation="xla"), PARAMS
    ).not_fused
    assert "implementation='xla' asks for it" in chosen


def test_a_miss_does_not_look_better_than_a_hit():
    plan = jaxfused.explain(optax.chain(clip_adamw(), optax.scale(0.5)), PARAMS)
    title, *_ = str(plan).splitlines()
    assert title == "This step updates 0 of 1,001,000 parameters on the kernels: 1 launch."


@pytest.mark.parametrize(
    ("make", "on_kernels", "updated"),
    [
        (lambda: optax.adam(0.1), 0, 1_001_000),
        (lambda: optax.partition({1: jaxfused.adam(0.1), 2: optax.sgd(1)}, ranks), 1000, 1_001_000),
        (lambda: optax.partition({1: jaxfused.sgd(1), 2: optax.set_to_zero()}, ranks), 1000, 1000),
        (lambda: jaxfused.fuse(optax.adafactor(0.1)), 1_001_000, 1_001_000),
        (lambda: jaxfused.master_weights(jaxfused.compact(clip_adamw())), 1_001_000, 1_001_000),
        (lambda: jaxfused.muon(0.1), 1_001_000, 1_001_000),
        (lambda: jaxfused.soap(0.1), 1_001_000, 1_001_000),
    ],
    ids=["optax", "half optax", "frozen", "statistics", "formats", "muon", "soap"],
)
def test_each_updated_parameter_counts_once(standard_promotion, make, on_kernels, updated):
    plan = jaxfused.explain(make(), PARAMS)
    assert (plan.on_kernels, plan.updated) == (on_kernels, updated)


def ranks(tree):
    return jax.tree.map(lambda x: x.ndim, tree)


def test_the_step_still_warns_after_it_was_explained():
    tx = optax.chain(jaxfused.adam(0.1), optax.scale(0.5))
    step, args = jax.jit(optax_step(tx)), (PARAMS, jax.eval_shape(tx.init, PARAMS), PARAMS)
    assert jaxfused.explain(step, *args).not_fused
    with pytest.warns(jaxfused.NotFusedWarning, match="later link"):
        lower_for_cuda(step, *args)
