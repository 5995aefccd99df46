"""Steps on eight CPU devices: their values, their shardings and their collectives."""

import collections
import contextlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxfused
from tests.support import references as ref
from tests.support.backends import first_step, kernel_aliases, lower_for_cuda, optax_step
from tests.support.optimizers import clip_adamw

pytestmark = pytest.mark.usefixtures("standard_promotion", "emulated")

PARAMS, (GRADS,) = ref.problem([(8, 6), (8, 300)], steps=1)
SHAPES = [(16, 8), (8, 24), (8,), ()]
# The sharding of each leaf on a 4 x 2 mesh.
LAYOUTS = {
    "fsdp": [P(("data", "model")), P(("data", "model")), P(("data", "model")), P()],
    "tensor": [P("model"), P(None, "model"), P(), P()],
    "replicated": [P(), P(), P(), P()],
    "mixed": [P("data", "model"), P(None, "model"), P("data"), P()],
}
KINDS = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=lambda x: x.name)


def grid(kind):
    return jax.make_mesh((4, 2), ("data", "model"), (kind, kind), devices=jax.devices("cpu"))


def place(tree, mesh, layout):
    specs = dict(zip(tree, LAYOUTS[layout], strict=True))
    return {key: jax.device_put(x, NamedSharding(mesh, specs[key])) for key, x in tree.items()}


def collectives(compiled):
    names = "all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter"
    return collections.Counter(re.findall(rf" ({names})(?:-start)?\(", compiled.as_text()))


def train_on_mesh(tx, mesh, layout, params, gradients):
    """The last parameters and state, and the collectives of a step."""
    with jax.set_mesh(mesh):
        params = place(params, mesh, layout)
        carry = params, tx.init(params)
        step = jax.jit(optax_step(tx)).lower(*carry, params).compile()
        for grads in gradients:
            carry = step(*carry, place(grads, mesh, layout))
    return carry, collectives(step)


def assert_sharded_as(tree, params):
    """Each array under a parameter's key is sharded as that parameter."""
    leaves = [(path[-1].key, x) for path, x in jax.tree.leaves_with_path(tree) if x.ndim]
    assert leaves
    for key, x in leaves:
        assert x.sharding.is_equivalent_to(params[key].sharding, x.ndim), key


@KINDS
@pytest.mark.parametrize(
    "layout, all_reduces", [("fsdp", 1), ("tensor", 1), ("replicated", 0), ("mixed", 2)]
)
def test_clip_and_adamw_communicate_only_for_the_norm(kind, layout, all_reduces):
    params, gradients = ref.problem(SHAPES, steps=2)
    got, found = train_on_mesh(clip_adamw(), grid(kind), layout, params, gradients)
    ref.assert_close(got, ref.with_optax(ref.optax_clip_adamw(), params, gradients))
    assert_sharded_as(got, place(params, grid(kind), layout))
    assert set(found) <= {"all-reduce"} and found.total() <= all_reduces
    assert bool(found) == bool(all_reduces)


@KINDS
def test_lambs_norms_span_each_whole_leaf_with_no_more_collectives_than_optaxs(kind):
    params, gradients = ref.problem(SHAPES, steps=2)
    (got, ours), (expected, theirs) = (
        train_on_mesh(x.lamb(0.1), grid(kind), "mixed", params, gradients)
        for x in (jaxfused, optax)
    )
    ref.assert_close(got, expected)
    assert ours <= theirs


@KINDS
def test_one_bad_shard_makes_every_device_skip(kind):
    params, gradients = ref.problem(SHAPES)
    gradients[1]["leaf0000"] = gradients[1]["leaf0000"].at[-1, -1].set(jnp.nan)
    tx = jaxfused.skip_nonfinite(clip_adamw())
    (new, state), found = train_on_mesh(tx, grid(kind), "fsdp", params, gradients)
    expected = ref.with_optax(ref.optax_clip_adamw(), params, gradients[::2])
    ref.assert_close((new, state.inner_state), expected)
    assert [int(shard.data) for shard in state.skipped.addressable_shards] == [1] * 8
    assert found == {"all-reduce": 1}


@KINDS
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_every_state_is_sharded_as_its_parameter_from_init_on(kind, dtype):
    params = place(ref.draw(SHAPES, dtype), grid(kind), "mixed")
    for tx in (
        *(
            getattr(jaxfused, x)(0.1)
            for x in ("adam", "amsgrad", "adagrad", "adan", "lion", "lamb")
        ),
        jaxfused.sgd(0.1, 0.9, dampening=0.5),
        jaxfused.rmsprop(0.1, initial_scale=1.0, centered=True, momentum=0.5),
        jaxfused.skip_nonfinite(jaxfused.fuse(optax.adamax(0.1))),
    ):
        assert_sharded_as(tx.init(params), params)


def test_state_may_be_sharded_while_the_parameters_are_replicated():
    """ZeRO stage 1."""
    mesh, (params, gradients) = grid(AxisType.Auto), ref.problem(SHAPES, steps=1)

    def run(tx):
        state = tx.init(params)
        spread = jax.tree.map(lambda x: NamedSharding(mesh, P("data") if x.ndim else P()), state)
        whole = NamedSharding(mesh, P())
        step = jax.jit(
            optax_step(tx), in_shardings=(whole, spread, whole), out_shardings=(whole, spread)
        )
        args = params, state, gradients[0]
        return step(*args), collectives(step.lower(*args).compile())

    (got, ours), (expected, theirs) = run(clip_adamw()), run(ref.optax_clip_adamw())
    ref.assert_close(got, expected)
    assert ours <= theirs


def test_the_padding_of_uneven_shards_stays_out_of_the_norms():
    params, gradients = ref.problem([(13, 5), (3,)], steps=1)
    rows = NamedSharding(grid(AxisType.Auto), P(("data", "model")))

    def make(x):
        return optax.chain(x.clip_by_global_norm(1.0), x.lamb(0.1))

    @jax.jit
    def step(*args):
        # An argument must divide evenly, but a value inside `jit` need not.
        return first_step(make(jaxfused))(*jax.lax.with_sharding_constraint(args, rows))

    args = jax.device_put((params, gradients[0]), NamedSharding(rows.mesh, P()))
    assert "all-reduce" in collectives(step.lower(*args).compile())
    ref.assert_close(step(*args), ref.with_optax(make(optax), params, gradients))


@pytest.mark.parametrize("mode", ["shard_map", "pmap"])
def test_data_parallel_replicas_take_the_step_of_the_mean_gradient(mode):
    params, gradients = ref.problem(SHAPES, steps=8)
    stacked = jax.tree.map(lambda *xs: np.stack(xs), *gradients)
    mean = jax.tree.map(lambda x: x.mean(0), stacked)
    expected = ref.with_optax(ref.optax_clip_adamw(), params, [mean])
    tx = jaxfused.skip_nonfinite(clip_adamw())

    def step(params, grads):
        params, state = first_step(tx)(params, jax.lax.pmean(grads, "x"))
        return params, state.inner_state

    if mode == "pmap":
        got = jax.pmap(step, "x", in_axes=(None, 0), backend="cpu")(params, stacked)
        expected = jax.tree.map(lambda x: np.stack([x] * 8), expected)
    else:
        mapped = jax.shard_map(
            lambda params, grads: step(params, jax.tree.map(lambda x: x[0], grads)),
            mesh=mesh_of(AxisType.Auto, jax.devices("cpu")),
            in_specs=(P(), P("x")),
            out_specs=P(),
        )
        got = jax.jit(mapped)(params, stacked)
    ref.assert_close(got, expected)


def mesh_of(kind, devices):
    return jax.make_mesh((len(devices),), ("x",), (kind,), devices=devices)


@pytest.mark.parametrize("mode", ["auto", "explicit", "in_shardings", "shard_map", "pmap"])
def test_several_devices_take_xla_and_are_right(mode):
    mesh = mesh_of(AxisType.Explicit if mode == "explicit" else AxisType.Auto, jax.devices("cpu"))
    sharding = NamedSharding(mesh, P("x"))

    def program(tx):
        def step(params, grads):
            params, state = first_step(tx)(params, grads)
            return params, optax.tree.get(state, "mu")  # Unlike the first step, it shows the clip.

        if mode == "pmap":
            return jax.pmap(step, backend="cpu")
        if mode == "shard_map":
            step = jax.shard_map(step, mesh=mesh, in_specs=P("x"), out_specs=P("x"))
        return jax.jit(step, **{"in_shardings": sharding} if mode == "in_shardings" else {})

    args = jax.device_get((PARAMS, GRADS))
    if mode not in ("in_shardings", "pmap"):
        args = jax.device_put(args, sharding)
    with jax.set_mesh(mesh) if mode == "explicit" else contextlib.nullcontext():
        got, expected = (program(tx)(*args) for tx in (clip_adamw(), ref.optax_clip_adamw()))
        ref.assert_close(got, expected)
        for x, y in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
            assert x.sharding == y.sharding
        if mode != "pmap":
            with pytest.warns(jaxfused.NotFusedWarning, match="several devices"):
                assert kernel_aliases(lower_for_cuda(program(clip_adamw()), *args)) == []
        with pytest.raises(ValueError, match="implementation='pallas'"):
            program(clip_adamw("pallas"))(*args)


def test_the_norm_is_right_where_each_device_has_one_huge_element():
    sharding = NamedSharding(mesh_of(AxisType.Auto, jax.devices("cpu")), P("x"))
    norm = jax.jit(jaxfused.global_norm)(jax.device_put(np.full(8, 1e30, "float32"), sharding))
    np.testing.assert_allclose(norm, 8**0.5 * 1e30, rtol=1e-6)


def test_an_auto_mesh_of_one_device_keeps_the_kernels(kernels):
    mesh = mesh_of(AxisType.Auto, list(jnp.zeros(()).devices()))
    expected = first_step(ref.optax_clip_adamw())(PARAMS, GRADS)
    with jax.set_mesh(mesh):
        args = jax.device_put((PARAMS, GRADS), NamedSharding(mesh, P("x")))
        ref.assert_close(kernels.run(first_step(clip_adamw()), *args, launches=2), expected)


def test_an_auto_mesh_of_one_device_lowers_for_cuda():
    mesh, tx = mesh_of(AxisType.Auto, jax.devices("cpu")[:1]), clip_adamw()
    with jax.set_mesh(mesh):
        params = jax.device_put(PARAMS, NamedSharding(mesh, P("x")))
        lowered = lower_for_cuda(
            jax.jit(optax_step(tx), donate_argnums=(0, 1)), params, tx.init(params), params
        )
    assert kernel_aliases(lowered) == [0, 6]
