"""Eager calls, `vmap`, `grad` and meshes."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxfused
from tests.support import references as ref
from tests.support.backends import kernel_aliases, lower_for_cuda, optax_step
from tests.support.optimizers import clip_adamw

pytestmark = pytest.mark.usefixtures("standard_promotion")

PARAMS, (GRADS,) = ref.problem([(4, 6), (4, 300)], steps=1)
WRAPS = pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])


def first_step(tx):
    return lambda params, grads: optax_step(tx)(params, tx.init(params), grads)


@pytest.fixture
def compilations():
    events = []

    def listen(event, *_, **__):
        if event == "/jax/core/compile/backend_compile_duration":
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.mark.parametrize("route", ["update", "step", "inject", "cond"])
def test_calls_outside_jit_compile_once_even_if_the_optimizer_is_made_anew(
    backend, compilations, route
):
    def make(library, rate, **options):
        adamw = optax.inject_hyperparams(library.adamw) if route == "inject" else library.adamw
        tx = optax.chain(library.clip_by_global_norm(1.0, **options), adamw(rate, **options))
        return optax.apply_if_finite(tx, 3) if route == "cond" else tx

    def advance(carry, rate):
        if route == "cond":
            return jaxfused.step(
                make(jaxfused, 0.1), GRADS, carry[1], carry[0], implementation="xla"
            )
        tx = make(jaxfused, rate, implementation=backend.implementation)
        return (
            jaxfused.step(tx, GRADS, *carry[::-1])
            if route == "step"
            else optax_step(tx)(*carry, GRADS)
        )

    rates = [0.1] * 4 if route == "cond" else [0.11, 0.12, 0.13, 0.14]
    ours = theirs = PARAMS, make(optax, 0.1).init(PARAMS)
    jax.clear_caches()
    counts = []
    for rate in rates:
        ours = advance(ours, rate)
        counts.append(len(compilations))
    assert 0 < counts[1] == counts[-1]
    for rate in rates:
        theirs = optax_step(make(optax, rate))(*theirs, GRADS)
    ref.assert_close(ours, theirs)


def test_an_eager_call_never_gets_another_functions_result():
    x = jnp.arange(4.0)
    for fn in (
        lambda x: x * 2,
        lambda x: x * 3,
        lambda x: x**2,
        lambda x: x**3,
        lambda x: x + x[1],
        lambda x: x + x[2],
    ):
        ref.assert_same_bits(jaxfused.fuse_fn(fn)(x), fn(x))
    for table in np.zeros(4, "float32"), np.ones(4, "float32"):
        fn = jax.jit(lambda x, table=table: x + table)
        ref.assert_same_bits(jaxfused.fuse_fn(fn)(x), fn(x))


def test_an_eager_update_says_that_it_misses(kernels):
    with pytest.warns(jaxfused.NotFusedWarning, match="outside `jit`"):
        got = first_step(clip_adamw())(PARAMS, GRADS)
    ref.assert_close(got, first_step(ref.optax_clip_adamw())(PARAMS, GRADS))


@WRAPS
@pytest.mark.parametrize("inner", [lambda f: f, jax.jit], ids=["plain", "jitted"])
def test_vmap_over_members_and_learning_rates(wrap, inner):
    def run(make):
        step = inner(
            lambda rate, params: first_step(make(rate=rate))(params, optax.tree.scale(rate, params))
        )
        return wrap(jax.vmap(step))(jnp.array([0.001, 0.01, 0.1, 1.0]), PARAMS)

    ref.assert_close(run(clip_adamw), run(ref.optax_clip_adamw))


@WRAPS
@pytest.mark.parametrize("differentiate", [jax.grad, jax.jacfwd])
def test_derivatives_through_a_step(wrap, differentiate):
    def derivative(make):
        def loss(rate, grads):
            params, _ = first_step(make(rate=rate, eps=0.1, eps_root=1e-4))(jnp.ones(3), grads)
            return jnp.sum(params**2 * jnp.arange(3))

        return wrap(differentiate(loss, argnums=(0, 1)))(0.1, jnp.array([0.0, 3.0, -4.0]))

    ref.assert_close(derivative(clip_adamw), derivative(ref.optax_clip_adamw), 1e-4)


def test_derivatives_are_finite_at_a_zero_gradient_and_pass_through_bfloat16_state():
    clip, adam = jaxfused.clip_by_global_norm(1.0), jaxfused.adam(0.1, b2=0.5)
    ref.assert_close(jax.grad(lambda g: clip.update(g, ())[0].sum())(jnp.zeros(3)), jnp.ones(3))
    state = adam.init(jnp.ones(3, "bfloat16"))
    got = jax.grad(lambda g: adam.update(g, state)[1][0].nu.astype("float32").sum())(
        jnp.full(3, 2.0)
    )
    ref.assert_close(got, jnp.full(3, 2.0))


@pytest.mark.parametrize("cause", ["vmap", "differentiation"])
def test_vmap_and_grad_warn_on_a_gpu_and_raise_if_forced(cause):
    def lower(implementation):
        step = first_step(clip_adamw(implementation))
        fn = (
            jax.vmap(step)
            if cause == "vmap"
            else jax.value_and_grad(lambda *a: optax.tree.sum(step(*a)[0]), 1)
        )
        return lower_for_cuda(jax.jit(fn), PARAMS, GRADS)

    with pytest.warns(jaxfused.NotFusedWarning, match=cause) as caught:
        assert kernel_aliases(lower(None)) == []
    assert len(caught) == 1
    assert kernel_aliases(lower("xla")) == []
    with pytest.raises(ValueError, match=cause):
        lower("pallas")


def mesh_of(kind, devices):
    return jax.make_mesh((len(devices),), ("x",), (kind,), devices=devices)


@pytest.mark.parametrize("mode", ["auto", "explicit", "in_shardings", "shard_map", "pmap"])
def test_several_devices_take_xla_and_are_right(mode):
    mesh = mesh_of(AxisType.Explicit if mode == "explicit" else AxisType.Auto, jax.devices("cpu"))
    sharding = NamedSharding(mesh, P("x"))

    def program(tx):
        def step(params, grads):
            return first_step(tx)(params, grads)[0]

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
        assert [x.sharding for x in got.values()] == [x.sharding for x in expected.values()]
        if mode != "pmap":
            with pytest.warns(jaxfused.NotFusedWarning, match="several devices"):
                assert kernel_aliases(lower_for_cuda(program(clip_adamw()), *args)) == []
        with pytest.raises(ValueError, match="implementation='pallas'"):
            program(clip_adamw("pallas"))(*args)


def test_the_norm_is_right_where_each_device_has_one_huge_element():
    sharding = NamedSharding(mesh_of(AxisType.Auto, jax.devices("cpu")), P("x"))
    norm = jax.jit(jaxfused.global_norm)(jax.device_put(np.full(4, 1e30, "float32"), sharding))
    np.testing.assert_allclose(norm, 2e30, rtol=1e-6)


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


def test_symbolic_shapes_and_several_platforms_take_xla():
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), "float32")
    step = jax.jit(lambda *args: first_step(clip_adamw())(*args)[0])
    with pytest.warns(jaxfused.NotFusedWarning, match="static shapes"):
        jax.export.export(step, platforms=("cuda",))(shape, shape)
    with pytest.warns(jaxfused.NotFusedWarning, match="NVIDIA GPUs alone"):
        exported = jax.export.export(step, platforms=("cpu", "cuda"))(shape, shape)
    x = jnp.arange(5.0)
    ref.assert_close(exported.call(x, x), first_step(ref.optax_clip_adamw())(x, x)[0])


def test_an_eager_step_number_does_not_compile_at_each_step(compilations):
    fn, x = jaxfused.fuse_fn(lambda x, step: x * jnp.int32(step)), jnp.ones(2)
    results = [fn(x, 10)]
    before = len(compilations)
    results += [fn(x, step) for step in (11, 12)]
    assert len(compilations) == before
    assert np.array(results).tolist() == [[10, 10], [11, 11], [12, 12]]


@pytest.mark.parametrize(
    "schedule", [lambda n: 0.1 if n < 2 else 0.2, lambda n: np.float32([0.1])[n]]
)
def test_an_eager_schedule_may_need_its_counts_value(emulated, schedule):
    with pytest.warns(jaxfused.NotFusedWarning, match="cannot be traced"):
        got = first_step(jaxfused.adam(schedule))(PARAMS, GRADS)
    ref.assert_close(got, first_step(optax.adam(schedule))(PARAMS, GRADS))
