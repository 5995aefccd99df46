"""Steps inside `shard_map` and `pmap`, on eight CPU devices, and `axis_name=`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxfused
from jaxfused.fusion import report
from jaxfused.transforms.common import norms
from tests.support import references as ref
from tests.support.backends import first_step, lower_for_cuda, optax_step
from tests.support.meshes import collectives, grid, line, place
from tests.support.optimizers import clip_adamw

pytestmark = pytest.mark.usefixtures("standard_promotion")

PARAMS, GRADIENTS = ref.problem([(16, 8), (8, 24), (8,), ()], steps=8)
MIXED = dict(zip(PARAMS, [P("data", "model"), P(None, "model"), P("data"), P()], strict=True))
BOTH = "data", "model"


def guarded(axis_name):
    clip = jaxfused.clip_by_global_norm(1.0, axis_name=axis_name)
    return jaxfused.skip_nonfinite(optax.chain(clip, jaxfused.adamw(0.1)), axis_name=axis_name)


def observed(tx):
    """A first step's parameters, its first moment, which shows the clip, and the guard's norm."""

    def step(params, grads):
        params, state = first_step(tx)(params, grads)
        return params, optax.tree.get(state, "mu"), optax.tree.get(state, "grad_norm")

    return step


def optaxs(params, grads):
    return *observed(ref.optax_clip_adamw())(params, grads)[:2], optax.tree.norm(grads)


@pytest.fixture(params=["xla", "emulated"])
def compile(request):
    if request.param == "xla":
        return lambda fn, *args, launches: jax.jit(fn).lower(*args).compile()
    return request.getfixturevalue("emulated").compile


@pytest.mark.parametrize("mode", ["shard_map", "pmap"])
def test_data_parallel_replicas_take_the_step_of_the_mean_gradient(compile, mode):
    stacked = jax.tree.map(lambda *xs: np.stack(xs), *GRADIENTS)
    expected = optaxs(PARAMS, jax.tree.map(lambda x: x.mean(0), stacked))

    def step(params, grads):
        return observed(guarded(None))(params, jax.lax.pmean(grads, "x"))

    if mode == "pmap":
        mapped = jax.pmap(step, "x", in_axes=(None, 0), backend="cpu")
        expected = jax.tree.map(lambda x: np.stack([x] * 8), expected)
    else:
        mapped = jax.shard_map(
            lambda params, grads: step(params, jax.tree.map(lambda x: x[0], grads)),
            mesh=line(),
            in_specs=(P(), P("x")),
            out_specs=P(),
        )
    args = jax.device_get(PARAMS), jax.device_put(stacked, NamedSharding(line(), P("x")))
    ref.assert_close(compile(mapped, *args, launches=2)(*args), expected)


@pytest.mark.parametrize("donated, in_place", [((0, 1), 3), ((), 0)])
def test_pmap_overwrites_only_what_is_donated(emulated, donated, in_place):
    tx, params = clip_adamw(), jnp.ones((8, 5))
    mapped = jax.pmap(optax_step(tx), donate_argnums=donated, backend="cpu")
    lowered = mapped.lower(*jax.device_get((params, jax.vmap(tx.init)(params), params)))
    assert report.read(lowered.compiler_ir()).launches[-1].in_place == in_place


def test_axis_name_counts_each_element_of_a_mixed_layout_once_and_skips_together(compile):
    mesh = grid(AxisType.Auto)
    step = jax.shard_map(
        observed(guarded(BOTH)), mesh=mesh, in_specs=(MIXED, MIXED), out_specs=(MIXED, MIXED, P())
    )
    bad = GRADIENTS[0] | {"leaf0000": GRADIENTS[0]["leaf0000"].at[-1, -1].set(jnp.inf)}
    params, good, bad = (place(x, mesh, MIXED.values()) for x in (PARAMS, GRADIENTS[0], bad))
    compiled = compile(step, params, good, launches=2)
    ref.assert_close(compiled(params, good), optaxs(PARAMS, GRADIENTS[0]))
    ref.assert_same_bits(compiled(params, bad)[0], PARAMS)
    assert collectives(compiled) == {"all-reduce": 1}


@pytest.mark.parametrize("mode", ["pmap", "unchecked", "vmap"])
def test_where_types_do_not_say_each_member_holds_a_shard(mode):
    params, (grads,) = ref.problem([(8, 3), (8, 2, 2)], steps=1)
    step = observed(guarded("x"))
    mapped = {
        "pmap": jax.pmap(step, "x", out_axes=(0, 0, None), backend="cpu"),
        "vmap": jax.jit(jax.vmap(step, axis_name="x", out_axes=(0, 0, None))),
        "unchecked": jax.jit(
            jax.shard_map(
                step, mesh=line(), in_specs=P("x"), out_specs=(P("x"), P("x"), P()), check_vma=False
            )
        ),
    }[mode]
    ref.assert_close(mapped(*jax.device_get((params, grads))), optaxs(params, grads))


def test_the_norm_is_local_without_axis_name_and_free_for_replicated_leaves(compile):
    def norms(shard, whole):
        return jaxfused.global_norm(shard)[None], jaxfused.global_norm(whole, axis_name="x")

    mapped = jax.shard_map(norms, mesh=line(), in_specs=(P("x"), P()), out_specs=(P("x"), P()))
    x = np.arange(24, dtype="float32").reshape(8, 3)
    compiled = compile(mapped, x, x, launches=2)
    ref.assert_close(compiled(x, x), (np.linalg.norm(x, axis=1), np.linalg.norm(x)))
    assert not collectives(compiled)


def test_the_global_norm_has_the_right_gradient_and_runs_outside_jit():
    norm = functools.partial(jaxfused.global_norm, axis_name=list(BOTH))
    mapped = jax.shard_map(norm, mesh=grid(AxisType.Auto), in_specs=(MIXED,), out_specs=P())
    grads = place(GRADIENTS[0], grid(AxisType.Auto), MIXED.values())
    ref.assert_close(mapped(grads), optax.tree.norm(GRADIENTS[0]))
    ref.assert_close(jax.jit(jax.grad(mapped))(grads), jax.grad(optax.tree.norm)(GRADIENTS[0]))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=lambda x: x.name)
def test_the_kernels_split_the_axes_that_a_shard_map_leaves_open(emulated, kind):
    mesh = grid(kind)
    specs = dict(zip(PARAMS, [P("data"), P(), P("data"), P()], strict=True))
    step = jax.shard_map(
        observed(guarded("data")),
        in_specs=(specs, specs),
        out_specs=(specs, specs, P()),
        axis_names={"data"},
    )
    args = [place(x, mesh, MIXED.values()) for x in (PARAMS, GRADIENTS[0])]
    with jax.set_mesh(mesh):
        got = emulated.run(step, *args)
    ref.assert_close(got, optaxs(PARAMS, GRADIENTS[0]))
    assert sum(x.elements for x in emulated.launches) == 2 * (16 + 96 + 2)


def test_a_collective_and_a_loop_inside_a_fused_function_run_beside_the_kernels(emulated):
    def step(params, grads):
        grads = jax.lax.pmean(grads, "x")
        rate = jax.lax.scan(lambda r, _: (r / 2, None), params.sum(), length=3)[0]
        return params - rate * grads

    def mapped(fn):
        return jax.shard_map(fn, mesh=line(), in_specs=P("x"), out_specs=P("x"))

    args = np.random.default_rng(0).normal(size=(2, 8, 5)).astype("float32")
    got = emulated.run(mapped(jaxfused.fuse_fn(step)), *args, launches=2)
    ref.assert_close(got, jax.jit(mapped(step))(*args))


def test_the_axis_of_a_vmap_in_a_shard_map_is_not_taken_for_a_replicated_one():
    found = []

    def member(x):
        found.append(norms._replication([x], ("x", "members")))
        return x

    mapped = jax.vmap(member, axis_name="members")
    jax.shard_map(mapped, mesh=line(), in_specs=P("x"), out_specs=P("x"))(np.ones((16, 2)))
    assert found == [norms._Replication(("x", "members"), (1,))]


def test_a_mesh_axis_may_have_any_name():
    mesh = jax.make_mesh((8,), ("block",), (AxisType.Auto,), devices=jax.devices("cpu"))
    step = jax.shard_map(
        lambda x: first_step(clip_adamw())(x, x)[0],
        mesh=mesh,
        in_specs=P("block"),
        out_specs=P("block"),
    )
    assert "mosaic_gpu" in lower_for_cuda(jax.jit(step), np.ones((8, 4), "float32")).as_text()


@pytest.mark.parametrize("axis_name", ["y", ("x", "y"), {"x", "y"}])
def test_an_unknown_axis_is_named(axis_name):
    norm = functools.partial(jaxfused.global_norm, axis_name=axis_name)
    with pytest.raises(ValueError, match="`axis_name` holds"):
        jax.vmap(norm, axis_name="x")(jnp.ones((2, 3)))


@pytest.mark.parametrize("outer", [True, False])
@pytest.mark.parametrize("inner", [True, False])
@pytest.mark.parametrize("guarded", [False, True])
def test_nested_shard_maps_give_the_whole_norm_or_are_refused(emulated, outer, inner, guarded):
    def norm(x):
        if not guarded:
            return jaxfused.global_norm(x, axis_name=("data", "model"))[None, None]
        tx = jaxfused.skip_nonfinite(jaxfused.sgd(0.1), axis_name=("data", "model"))
        return jaxfused.step(tx, x, tx.init(x), x)[1].grad_norm[None, None]

    spec, mesh = P(None, "model"), grid(AxisType.Auto)
    along = jax.shard_map(
        norm, in_specs=spec, out_specs=spec, axis_names={"model"}, check_vma=inner
    )
    specs = {"in_specs": P("data"), "out_specs": P("data")}
    run = jax.jit(jax.shard_map(along, mesh=mesh, **specs, axis_names={"data"}, check_vma=outer))
    if inner and not outer:
        with pytest.raises(ValueError, match=r"holds 'data'.*the same `check_vma`"):
            run(jnp.ones((8, 8)))
    else:
        np.testing.assert_allclose(run(jnp.ones((8, 8))), 8)
