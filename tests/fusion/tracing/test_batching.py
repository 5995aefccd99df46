"""Steps under `vmap`: each member gets its own run, on the kernels, with no warning."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxfused
from tests.support import formats, meshes
from tests.support import references as ref
from tests.support.backends import by_step, optax_step
from tests.support.optimizers import OPTIMIZERS, clip_adamw

pytestmark = pytest.mark.usefixtures("standard_promotion")

SHAPES = [(40, 50), (1025,), (3,), (1,), ()]


def problem(members, shapes=SHAPES, dtype="float32"):
    """The first member's gradients are too short to be clipped."""
    params, (grads,) = ref.problem([(*members, *shape) for shape in shapes], dtype, steps=1)
    first = (0,) * len(members)
    return params, jax.tree.map(lambda g: g.at[first].multiply(2**-10), grads)


def mapped(fn, members):
    return functools.reduce(lambda fn, _: jax.vmap(fn), members, fn)


def with_own_counts(state):
    """As if the members had begun at different times."""

    def stagger(x):
        return jnp.arange(x.size, dtype=x.dtype).reshape(x.shape) if x.dtype == "int32" else x

    return jax.tree.map(stagger, state)


def one_by_one(fn, *args):
    """No `vmap` takes part in this."""
    count, fn = len(jax.tree.leaves(args)[0]), jax.jit(fn)
    results = [fn(*jax.tree.map(lambda x, i=i: x[i], args)) for i in range(count)]
    return jax.tree.map(lambda *xs: np.stack(xs), *results)


def assert_in_place(backend):
    assert all(x.in_place == len(x.writes) for x in backend.launches) and not backend.not_fused


@pytest.mark.parametrize("name", [name for name in OPTIMIZERS if hasattr(optax, name)])
def test_each_optimizer_after_a_clip_takes_each_members_count_rate_and_norm(kernels, name):
    def make(library, rate):
        return optax.chain(library.clip_by_global_norm(1.0), getattr(library, name)(rate))

    def step(library, params, state, grads, rate):
        return optax_step(make(library, rate))(params, state, grads)

    (params, grads), rates = problem([3]), jnp.array([0.1, 0.02, 0.3])
    args = params, with_own_counts(jax.vmap(make(optax, 0.1).init)(params)), grads, rates
    expected = one_by_one(functools.partial(step, optax), *args)
    ours = jax.vmap(functools.partial(step, jaxfused))
    ref.assert_close(
        kernels.run(ours, *args, launches=2 + (name == "lamb"), donate=(0, 1)), expected
    )
    assert_in_place(kernels)


def test_muon_has_the_kernels_around_its_iteration(kernels):
    params, grads = problem([2], [(40, 50), (1025,)])
    tx, theirs = jaxfused.muon(0.1), optax.contrib.muon(0.1)
    with jax.default_matmul_precision("highest"):
        expected, _ = one_by_one(optax_step(theirs), params, jax.vmap(theirs.init)(params), grads)
        args = params, jax.vmap(tx.init)(params), grads
        got, _ = kernels.run(jax.vmap(optax_step(tx)), *args, donate=(0, 1))
    ref.assert_close(got, expected, 1e-4)
    assert not kernels.not_fused


@pytest.mark.parametrize("members", [(1,), (2, 3), (1, 2), (4096,)], ids=str)
@pytest.mark.parametrize(
    "route",
    [optax_step, by_step, lambda tx: jax.jit(optax_step(tx))],
    ids=["unchanged", "step", "inner jit"],
)
def test_any_number_of_members_moves_32_bytes_a_parameter(kernels, members, route):
    def schedule(count):
        return optax.piecewise_constant_schedule(0.1, {1: 0.5, 4: 0.5})(count)

    ours, theirs = clip_adamw(rate=schedule), ref.optax_clip_adamw(schedule)
    params, grads = problem(members, [(4, 50), (3,)])
    args = params, with_own_counts(mapped(theirs.init, members)(params)), grads
    expected = jax.jit(mapped(optax_step(theirs), members))(*args)
    got = kernels.run(mapped(route(ours), members), *args, launches=2, donate=(0, 1))
    ref.assert_close(got, expected)
    assert sum(x.bytes_moved for x in kernels.launches) == 32 * optax.tree.size(params)
    assert_in_place(kernels)
    assert kernels.copied_arrays <= 1  # XLA may copy the counts, as it does a scalar one.


@pytest.mark.parametrize("axes", [(1, 0, 1), (0, 0, None), (0, None, 0)], ids=str)
@pytest.mark.filterwarnings("ignore:The optimizer updates only .* with `transpose`")
def test_members_may_lie_along_another_axis_or_share_an_argument(kernels, axes):
    ours, theirs = clip_adamw(), ref.optax_clip_adamw()
    params, grads = problem([4], [(40, 50), (30,)])
    args = [params, jax.vmap(theirs.init)(params), grads]
    for i, axis in enumerate(axes):
        args[i] = jax.tree.map(lambda x, a=axis: x[0] if a is None else x.swapaxes(0, a), args[i])
    expected = jax.jit(jax.vmap(optax_step(theirs), axes))(*args)
    ref.assert_close(kernels.run(jax.vmap(optax_step(ours), axes), *args), expected)


def test_one_step_of_a_sweep_from_shared_parameters_is_right_and_says_why_it_is_on_xla(kernels):
    params, (grads,) = ref.problem([(40, 50), (30,)], steps=1)

    def run(make, route):
        def member(rate):
            return route(make(rate=rate))(params, make().init(params), grads)[0]

        return jax.vmap(member)

    rates = jnp.array([0.1, 0.2, 0.3])
    expected = run(ref.optax_clip_adamw, optax_step)(rates)
    ref.assert_close(kernels.run(run(clip_adamw, by_step), rates, launches=0), expected)
    assert "broadcasts alone" in kernels.not_fused[0]
    with pytest.warns(jaxfused.NotFusedWarning, match="not added to the parameters"):
        ref.assert_close(jax.jit(run(clip_adamw, optax_step))(rates), expected)


@pytest.mark.parametrize(
    "guard",
    [jaxfused.skip_nonfinite, lambda tx: jaxfused.fuse(optax.apply_if_finite(tx, 3))],
    ids=["skip_nonfinite", "apply_if_finite"],
)
def test_each_member_has_its_own_verdict(kernels, guard):
    params, grads = problem([3])
    grads["leaf0001"] = grads["leaf0001"].at[1, -1].set(jnp.inf)
    tx, theirs = guard(clip_adamw()), optax.apply_if_finite(ref.optax_clip_adamw(), 3)
    expected, state = one_by_one(optax_step(theirs), params, jax.vmap(theirs.init)(params), grads)
    args = params, jax.vmap(tx.init)(params), grads
    got = kernels.run(jax.vmap(optax_step(tx)), *args, launches=2, donate=(0, 1))
    ref.assert_close((got[0], got[1].inner_state), (expected, state.inner_state))
    assert optax.tree.get(got[1], "count").tolist() == [1, 0, 1]
    assert_in_place(kernels)


@pytest.mark.parametrize("wrap", [formats.smallest, formats.rounded_int8, jaxfused.master_weights])
def test_a_storage_format_has_the_bits_of_plain_xla(kernels, wrap):
    """Momentum with these rates is exact in float32, so only the rounding could differ."""

    def make(implementation):
        return jaxfused.skip_nonfinite(wrap(optax.sgd(0.5, 0.5)), implementation=implementation)

    params, grads = problem([3], [(33, 160), (1031, 4), (70,)], "bfloat16")
    grads["leaf0002"] = grads["leaf0002"].at[2, 0].set(jnp.nan)
    args = params, jax.vmap(make(None).init)(params), grads
    expected = jax.jit(jax.vmap(optax_step(make("xla"))))(*args)
    got = kernels.run(jax.vmap(optax_step(make(None))), *args, donate=(0, 1))
    ref.assert_same_bits((got[0], got[1].inner_state), (expected[0], expected[1].inner_state))
    assert_in_place(kernels)


@pytest.mark.parametrize("members", [(4,), (2, 2)], ids=str)
def test_equal_members_get_different_rounding_noise_without_bias(backend, members):
    tx = jaxfused.stochastic_rounding(optax.sgd(2**-9), implementation=backend.implementation)
    params = jnp.ones((*members, 10_000), "bfloat16")
    state = mapped(tx.init, members)(params)
    new, _ = backend.run(mapped(optax_step(tx), members), params, state, params)
    went_down = np.asarray(new != 1).reshape(4, -1)
    np.testing.assert_allclose(went_down.mean(1), 0.5, atol=0.03)
    agreement = (went_down[:, None] == went_down[None]).mean(2)
    assert agreement[~np.eye(4, dtype=bool)].max() < 0.9


def test_adafactor_runs_in_strips_for_each_member(kernels):
    tx = optax.adafactor(0.1)
    params, grads = problem([2], [(130, 140), (30,)])
    args = params, with_own_counts(jax.vmap(tx.init)(params)), grads
    expected = one_by_one(optax_step(tx), *args)
    got = kernels.run(jax.vmap(optax_step(jaxfused.fuse(tx))), *args, donate=(0, 1))
    ref.assert_close(got, expected)
    assert_in_place(kernels)


def test_a_cast_before_the_step_is_done_in_the_kernel(kernels):
    def step(tx):
        return jax.vmap(lambda p, s, g: optax_step(tx)(p, s, optax.tree.cast(g, "float32")))

    params, grads = problem([3], SHAPES[:2])
    args = params, jax.vmap(clip_adamw().init)(params), optax.tree.cast(grads, "bfloat16")
    expected = jax.jit(step(ref.optax_clip_adamw()))(*args)
    ref.assert_close(kernels.run(step(clip_adamw()), *args, launches=2), expected)
    assert [launch.reads.count("bfloat16") for launch in kernels.launches] == [1, 1]


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize(
    ("spec", "all_reduces"), [(P("data"), 0), (P("data", "model"), 1), (P(None, "data"), 1)]
)
def test_members_on_a_mesh_share_nothing_but_their_own_shards(emulated, kind, spec, all_reduces):
    mesh, theirs = meshes.grid(kind), ref.optax_clip_adamw()
    params, grads = problem([8], [(8, 50), (12,)])
    args = params, with_own_counts(jax.vmap(theirs.init)(params)), grads
    expected = one_by_one(optax_step(theirs), *args)
    with jax.set_mesh(mesh):
        args = jax.tree.map(
            lambda x: jax.device_put(x, NamedSharding(mesh, P(*spec[: x.ndim]))), args
        )
        step = emulated.compile(
            jax.vmap(optax_step(clip_adamw())), *args, launches=2, donate=(0, 1)
        )
        ref.assert_close(step(*args), expected)
    assert list(meshes.collectives(step).elements()) == ["all-reduce"] * all_reduces
    assert_in_place(emulated)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_statistics_of_each_leaf_follow_sharded_members(emulated, kind):
    tx, mesh = optax.chain(optax.adafactor(0.1), optax.lamb(0.1)), meshes.grid(kind)
    params, grads = problem([4], [(128, 130), (128, 130), (12,), (14,)])
    args = params, jax.vmap(tx.init)(params), grads
    expected = one_by_one(optax_step(tx), *args)
    with jax.set_mesh(mesh):
        step = jax.vmap(optax_step(jaxfused.fuse(tx)))
        ref.assert_close(emulated.run(step, *jax.device_put(args, P("data"))), expected)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_members_noise_does_not_depend_on_the_mesh(emulated, kind):
    tx, mesh = formats.rounded_int8(optax.sgd(0.5, 0.5)), meshes.grid(kind)
    params, grads = problem([8], [(64, 128)], "bfloat16")
    args, step = (params, jax.vmap(tx.init)(params), grads), jax.vmap(optax_step(tx))
    expected = emulated.run(step, *args)
    with jax.set_mesh(mesh):
        args = jax.tree.map(lambda x: jax.device_put(x, P(*("data", "model")[: x.ndim])), args)
        ref.assert_same_bits(emulated.run(step, *args, launches=1), expected)
