"""Steps on Auto and Explicit meshes of eight CPU devices: values, shardings and collectives."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxfused
from tests.support import references as ref
from tests.support.backends import first_step, kernel_aliases, lower_for_cuda, optax_step
from tests.support.meshes import (
    MODES,
    clip_adamw_in,
    collectives,
    default_device,
    grid,
    line,
    place,
)
from tests.support.optimizers import clip_adamw

pytestmark = pytest.mark.usefixtures("standard_promotion")

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
KINDS = pytest.mark.parametrize("kind", [AUTO, EXPLICIT], ids=lambda x: x.name)
SHAPES = [(16, 8), (8, 24), (8,), ()]
PARAMS, GRADIENTS = ref.problem(SHAPES, steps=2)
# The sharding of each leaf on a 4 x 2 mesh, and the elements of arrays that a device then holds.
LAYOUTS = {
    "fsdp": ([P(("data", "model"))] * 3 + [P()], 16 + 24 + 1),
    "tensor": ([P("model"), P(None, "model"), P(), P()], 64 + 96 + 8),
    "replicated": ([P()] * 4, 128 + 192 + 8),
    "mixed": ([P("data", "model"), P(None, "model"), P("data"), P()], 16 + 96 + 2),
}
MIXED, MIXED_ELEMENTS = LAYOUTS["mixed"]


def train_on_mesh(compile, tx, mesh, specs, gradients=GRADIENTS):
    """The last parameters and state, and the collectives of a step."""
    with jax.set_mesh(mesh):
        params = place(PARAMS, mesh, specs)
        carry = params, tx.init(params)
        step = compile(optax_step(tx), *carry, params)
        for grads in gradients:
            carry = step(*carry, place(grads, mesh, specs))
    return carry, collectives(step)


def plainly(fn, *args, **options):
    return jax.jit(fn, **options).lower(*args).compile()


def assert_sharded_as(tree, params):
    """Each array under a parameter's key is sharded as that parameter."""
    leaves = [(path[-1].key, x) for path, x in jax.tree.leaves_with_path(tree) if x.ndim]
    assert leaves
    for key, x in leaves:
        assert x.sharding.is_equivalent_to(params[key].sharding, x.ndim), key


@pytest.fixture(scope="module")
def expected():
    return ref.with_optax(ref.optax_clip_adamw(), PARAMS, GRADIENTS)


@pytest.mark.parametrize(
    "kinds, layout",
    [((kind,), layout) for kind in (AUTO, EXPLICIT) for layout in LAYOUTS]
    + [((EXPLICIT, AUTO), "mixed"), ((AUTO, EXPLICIT), "tensor")],
    ids=str,
)
def test_each_device_works_on_its_shards_and_the_norm_is_one_all_reduce(
    emulated, expected, kinds, layout
):
    mesh, (specs, elements) = grid(*kinds), LAYOUTS[layout]
    got, found = train_on_mesh(emulated.compile, clip_adamw(), mesh, specs)
    ref.assert_close(got, expected)
    assert_sharded_as(got, place(PARAMS, mesh, specs))
    assert [x.elements for x in emulated.launches] == [elements, elements]
    assert found == ({} if layout == "replicated" else {"all-reduce": 1})
    assert not emulated.not_fused


@KINDS
def test_plain_xla_is_right_and_communicates_only_for_the_norm(expected, kind):
    got, found = train_on_mesh(plainly, clip_adamw(), grid(kind), MIXED)
    ref.assert_close(got, expected)
    assert_sharded_as(got, place(PARAMS, grid(kind), MIXED))
    assert set(found) == {"all-reduce"}


@KINDS
def test_lambs_norms_span_each_whole_leaf_in_one_all_reduce(emulated, kind):
    got, found = train_on_mesh(emulated.compile, jaxfused.lamb(0.1), grid(kind), MIXED)
    ref.assert_close(got, ref.with_optax(optax.lamb(0.1), PARAMS, GRADIENTS))
    assert found == {"all-reduce": 1}


@KINDS
@pytest.mark.parametrize("ours", [True, False], ids=["guard", "apply_if_finite"])
def test_one_bad_shard_makes_every_device_skip(emulated, expected, kind, ours):
    bad = GRADIENTS[0] | {"leaf0000": GRADIENTS[0]["leaf0000"].at[-1, -1].set(jnp.nan)}
    tx = jaxfused.skip_nonfinite(clip_adamw())
    if not ours:
        tx = jaxfused.fuse(optax.apply_if_finite(clip_adamw(), 3))
    (new, state), found = train_on_mesh(emulated.compile, tx, grid(kind), MIXED, [bad, *GRADIENTS])
    ref.assert_close((new, state.inner_state), expected)
    skipped = state.skipped if ours else state.total_notfinite
    assert [int(shard.data) for shard in skipped.addressable_shards] == [1] * 8
    assert found == {"all-reduce": 1 if ours else 2}  # optax's verdict is a reduction of its own.


AXES = st.sampled_from(
    [P(), P("data"), P(None, "model"), P("model", "data"), P(None, ("model", "data"))]
)


@settings(max_examples=6)
@given(st.sampled_from([AUTO, EXPLICIT]), st.lists(AXES, min_size=3, max_size=3))
def test_every_reduction_counts_each_element_once_on_random_layouts(emulated, kind, specs):
    counts = np.random.default_rng(0).integers(-99, 99, (3, 8, 8), "int32")
    tree = place(dict(enumerate(counts)), grid(kind), specs)

    @jaxfused.fuse_fn
    def fold(tree):
        leaves = tree.values()
        return sum(map(jnp.sum, leaves)), [x.max() for x in leaves], [x.min() for x in leaves]

    total, highest, lowest = jax.device_get(emulated.run(fold, tree))
    assert total == counts.sum()
    assert (highest, lowest) == (list(counts.max((1, 2))), list(counts.min((1, 2))))


@KINDS
def test_a_logged_norm_shares_the_clips_launch_and_its_all_reduce(emulated, kind):
    def step(params, grads):
        return first_step(clip_adamw())(params, grads), jaxfused.global_norm(grads)

    args = [place(tree, grid(kind), MIXED) for tree in (PARAMS, GRADIENTS[0])]
    compiled = emulated.compile(step, *args, launches=2)
    ref.assert_close(compiled(*args)[1], optax.tree.norm(GRADIENTS[0]))
    assert collectives(compiled) == {"all-reduce": 1}


@pytest.mark.parametrize("loop", [False, True], ids=["step", "scan"])
def test_gradients_from_a_loss_take_their_parameters_shards(emulated, loop):
    """On an Auto mesh, no type or argument says how the clip's operands are sharded."""
    mesh = grid(AUTO)
    params = place(PARAMS, mesh, MIXED)
    batch = jax.device_put(jnp.linspace(-1, 1, 128).reshape(8, 16), NamedSharding(mesh, P("data")))

    def loss(params, x):
        first, second, bias, scale = params.values()
        return jnp.sum((scale * jnp.tanh(x @ first + bias) @ second) ** 2)

    def run(compile, tx):
        def step(carry, x):
            return jax.jit(optax_step(tx))(*carry, jax.grad(loss)(carry[0], x))

        def twice(carry, x):
            return jax.lax.scan(lambda carry, _: (step(carry, x), None), carry, length=2)[0]

        args = (params, tx.init(params)), batch
        compiled = compile(twice if loop else step, *args)
        return compiled(*args), collectives(compiled)

    got, ours = run(emulated.compile, clip_adamw())
    reference, theirs = run(plainly, ref.optax_clip_adamw())
    ref.assert_close(got, reference)
    assert [x.elements for x in emulated.launches] == [MIXED_ELEMENTS] * 2
    assert ours <= theirs


@KINDS
@pytest.mark.parametrize("jit", [False, True], ids=["eager", "jit"])
def test_every_state_is_sharded_as_its_parameter_from_init_on(kind, jit):
    params = place(ref.draw(SHAPES, "float16"), grid(kind), MIXED)
    names = "adam", "amsgrad", "adagrad", "adan", "lion", "lamb"
    tx = optax.chain(
        *(getattr(jaxfused, name)(0.1) for name in names),
        jaxfused.sgd(0.1, 0.9, dampening=0.5),
        jaxfused.rmsprop(0.1, initial_scale=1.0, centered=True, momentum=0.5),
        jaxfused.skip_nonfinite(optax.adamax(0.1)),
    )
    with jax.set_mesh(grid(kind)) if kind == EXPLICIT else contextlib.nullcontext():
        state = (jax.jit(tx.init) if jit else tx.init)(params)
    assert_sharded_as(state, params)
    ref.assert_same_bits(state, tx.init(jax.device_get(params)))


@KINDS
def test_state_may_be_sharded_while_the_parameters_are_replicated(emulated, kind):
    """ZeRO stage 1."""
    mesh = grid(kind)
    whole = NamedSharding(mesh, P())

    def run(compile, tx):
        state = tx.init(PARAMS)
        spread = jax.tree.map(lambda x: NamedSharding(mesh, P("data") if x.ndim else P()), state)
        args = jax.device_put((PARAMS, state, GRADIENTS[0]), (whole, spread, whole))
        step = compile(optax_step(tx), *args, out_shardings=(whole, spread))
        return step(*args), collectives(step)

    got, ours = run(emulated.compile, clip_adamw())
    reference, theirs = run(plainly, ref.optax_clip_adamw())
    ref.assert_close(got, reference)
    assert emulated.launches[-1].elements == (128 + 192 + 8) // 4
    assert ours <= theirs


def test_uneven_shards_stay_on_xla_and_their_padding_out_of_the_norms(emulated):
    params, (grads,) = ref.problem([(13, 5), (3,), (16, 4)], steps=1)
    rows = NamedSharding(grid(AUTO), P(("data", "model")))

    def make(x):
        return optax.chain(x.clip_by_global_norm(1.0), x.lamb(0.1))

    def step(*args):
        # An argument must divide evenly, but a value inside `jit` need not.
        return first_step(make(jaxfused))(*jax.lax.with_sharding_constraint(args, rows))

    args = jax.device_put((params, grads), NamedSharding(rows.mesh, P()))
    with pytest.warns(jaxfused.NotFusedWarning, match="Some leaves .* are uneven"):
        got = emulated.run(step, *args)
    ref.assert_close(got, ref.with_optax(make(optax), params, [grads]))
    assert {(x.leaves, x.elements) for x in emulated.launches} == {(1, 8)}


@pytest.mark.parametrize("cause", ["unplaced", "no mesh in any type"])
def test_without_known_shards_xla_does_the_work_and_says_so(emulated, cause):
    batch = jax.device_put(jnp.ones(8), NamedSharding(line(), P("x")))
    args = jax.device_get((PARAMS, GRADIENTS[0]))

    def step(tx):
        def run(params, grads, x):
            scale = 1.0 if cause == "no mesh in any type" else x.mean()
            return first_step(tx)(params, optax.tree.scale(scale, grads)), x.sum()

        return run

    with pytest.warns(jaxfused.NotFusedWarning, match="`jax.device_put`") as caught:
        got, _ = emulated.run(step(clip_adamw()), *args, batch, launches=0)
    assert len(caught) == 1
    ref.assert_close(got, ref.with_optax(ref.optax_clip_adamw(), PARAMS, GRADIENTS[:1]))
    with pytest.raises(ValueError, match="implementation='pallas'"):
        jax.jit(step(clip_adamw("pallas"))).lower(*args, batch)


def average(slow, fast):
    return 0.9 * slow + 0.1 * fast


def square(spec):
    return jax.device_put(jnp.arange(64.0).reshape(8, 8), NamedSharding(grid(AUTO), spec))


def test_a_function_that_is_lowered_once_for_two_layouts_moves_neither(emulated):
    fused = jax.jit(jaxfused.fuse_fn(average))
    tree = [square(P("data", "model")), square(P("model", "data"))]

    def each(slow, fast):
        return list(map(fused, slow, fast))

    with pytest.warns(jaxfused.NotFusedWarning, match="not known how XLA will shard"):
        assert not collectives(emulated.compile(each, tree, tree, launches=0))
    fused, same = jax.jit(jaxfused.fuse_fn(average)), [tree[0]] * 2
    assert not collectives(emulated.compile(each, same, same, launches=1))


@pytest.mark.parametrize("how", ["in_shardings", "device_put", "constraint"])
def test_a_sharding_that_is_stated_inside_the_program_counts(emulated, how):
    rows, fused = NamedSharding(grid(AUTO), P("data")), jaxfused.fuse_fn(average)
    step = {
        "in_shardings": jax.jit(fused, in_shardings=rows),
        "device_put": lambda x, y: fused(jax.device_put(x, rows), y),
        "constraint": lambda x, y: fused(jax.lax.with_sharding_constraint(x, rows), y),
    }[how]
    assert not collectives(emulated.compile(step, square(P()), square(P())))
    assert [x.elements for x in emulated.launches] == [16]


def test_a_sharded_argument_keeps_its_layout_beside_a_finer_constraint(emulated):
    def step(slow, fast):
        fine = NamedSharding(grid(AUTO), P("model", "data"))
        return jaxfused.fuse_fn(average)(slow, jax.lax.with_sharding_constraint(fast, fine))

    slow = square(P("data"))
    assert emulated.run(step, slow, square(P())).sharding.is_equivalent_to(slow.sharding, 2)


def test_init_under_jit_takes_complex_parameters_and_those_on_the_host():
    rows = NamedSharding(grid(AUTO), P("data"))
    params = {"complex": square(P("data")) * 1j}
    init = jax.jit(jaxfused.adam(0.1).init)
    assert_sharded_as(init(params), params)
    on_host = jax.device_put(np.ones((8, 8), "float32"), rows.with_memory_kind("pinned_host"))
    assert not np.any(init(on_host)[0].mu)


def test_a_frozen_leaf_keeps_its_sharding():
    with jax.set_mesh(grid(EXPLICIT)):
        params = place(PARAMS, grid(EXPLICIT), MIXED)
        tx = optax.apply_if_finite(jaxfused.set_to_zero(), 3)  # Its branches must agree in type.
        updates, _ = jax.jit(tx.update)(params, tx.init(params), params)
    assert_sharded_as(updates, params)
    assert not any(np.any(x) for x in jax.device_get(updates).values())


def test_the_norm_is_right_where_each_device_has_one_huge_element(emulated):
    huge = jax.device_put(np.full(8, 1e30, "float32"), NamedSharding(line(), P("x")))
    for implementation in None, "xla":
        norm = jax.jit(lambda x, how=implementation: jaxfused.global_norm(x, implementation=how))
        np.testing.assert_allclose(norm(huge), 8**0.5 * 1e30, rtol=1e-6)


ROWS, (ROW_GRADS,) = ref.problem([(8, 6), (8, 300)], steps=1)


@pytest.mark.parametrize("mode", MODES)
def test_each_mode_runs_in_place_on_a_mesh_of_one(kernels, mode):
    step, args, options, whole = clip_adamw_in(mode, default_device(), ROWS, ROW_GRADS)
    got = kernels.run(step, *args, donate=(0, 1), launches=2, **options)
    ref.assert_close(whole(got), ref.with_optax(ref.optax_clip_adamw(), ROWS, [ROW_GRADS]))
    assert kernels.launches[-1].in_place == 3 and not kernels.copied_arrays


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("donated, aliases", [((0, 1), 6), ((), 0)], ids=["donated", "kept"])
def test_each_mode_lowers_for_eight_gpus_and_overwrites_only_what_is_donated(
    mode, donated, aliases
):
    step, args, options, _ = clip_adamw_in(mode, jax.devices("cpu"), ROWS, ROW_GRADS)
    lowered = lower_for_cuda(jax.jit(step, donate_argnums=donated, **options), *args)
    temporaries = 2 if mode == "pmap" else 0  # The mean gradients.
    assert kernel_aliases(lowered) == [0, aliases or temporaries]


@pytest.mark.parametrize(
    "wrap",
    [
        lambda tx: tx,
        jaxfused.master_weights,
        jaxfused.stochastic_rounding,
        jaxfused.compact,
        jaxfused.skip_nonfinite,
    ],
)
@pytest.mark.parametrize("spec", [P(), P("data")], ids=str)
def test_state_that_is_sharded_finer_leaves_the_types_alone(
    emulated, standard_promotion, wrap, spec
):
    tx = wrap(jaxfused.adamw(0.125, weight_decay=0.0))
    with jax.set_mesh(grid(AxisType.Explicit)):
        params = jax.reshard(jnp.ones((32, 128), "bfloat16"), spec)
        carry = params, tx.init(jax.reshard(params, P("data", "model")))
        new = jax.jit(optax_step(tx))(*carry, params)
    assert jax.tree.map(jax.typeof, new) == jax.tree.map(jax.typeof, carry)
    np.testing.assert_allclose(np.asarray(new[0], float), 0.875, rtol=0.01)
