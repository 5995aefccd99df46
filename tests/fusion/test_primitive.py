"""Eager calls, and JAX's transformations of a step."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxfused
from tests.support import references as ref
from tests.support.backends import first_step, kernel_aliases, lower_for_cuda, optax_step
from tests.support.optimizers import clip_adamw

pytestmark = pytest.mark.usefixtures("standard_promotion")

PARAMS, (GRADS,) = ref.problem([(4, 6), (4, 300)], steps=1)
WRAPS = pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])


@pytest.fixture
def compilations():
    events = []

    def listen(event, *_, fun_name="", **__):
        if event == "/jax/core/compile/backend_compile_duration" and "ahead" not in fun_name:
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


def test_grad_warns_on_a_gpu_and_raises_if_forced():
    def lower(implementation):
        step = first_step(clip_adamw(implementation))
        fn = jax.value_and_grad(lambda *a: optax.tree.sum(step(*a)[0]), 1)
        return lower_for_cuda(jax.jit(fn), PARAMS, GRADS)

    cause = "differentiation"
    with pytest.warns(jaxfused.NotFusedWarning, match=cause) as caught:
        assert kernel_aliases(lower(None)) == []
    assert len(caught) == 1
    assert kernel_aliases(lower("xla")) == []
    with pytest.raises(ValueError, match=cause):
        lower("pallas")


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


def steps(tx, body=lambda f: f):
    """Three steps in a `scan`, each with gradients that depend on the parameters."""

    def run(params, grads):
        @body
        def advance(carry):
            return optax_step(tx)(*carry, optax.tree.add(grads, carry[0]))

        return jax.lax.scan(lambda c, _: (advance(c), None), (params, tx.init(params)), length=3)[0]

    return run


def in_cond(advance):
    return lambda carry: jax.lax.cond(
        optax.tree.get(carry[1], "count") < 2, advance, lambda carry: carry, carry
    )


def over_seeds(tx):
    """Only one member's gradients are long enough to be clipped."""

    def member(key, scale, params):
        params = optax.tree.scale(scale, optax.tree.random_like(key, params))
        return steps(tx)(params, params)

    keys, scales = jax.random.split(jax.random.key(0)), jnp.array([1e-3, 1.0])
    return lambda params, _: jax.vmap(member, (0, 0, None))(keys, scales, params)


def meta_gradient(tx, body=lambda f: f):
    return jax.value_and_grad(lambda *args: optax.tree.norm(steps(tx, body)(*args)[0]), 1)


# Each makes a function of parameters and gradients, and has the cause of its miss.
TRANSFORMED = {
    "scan": (steps, None),
    "cond": (lambda tx: steps(tx, in_cond), None),
    "remat": (lambda tx: steps(tx, jax.checkpoint), None),
    "vmap of scan": (over_seeds, None),
    "vmap of cond": (lambda tx: jax.vmap(steps(tx, in_cond)), None),
    "jvp": (lambda tx: lambda *args: jax.jvp(steps(tx), args, args)[1][0], "differentiation"),
    "grad of scan": (meta_gradient, "differentiation"),
    "grad of remat": (lambda tx: meta_gradient(tx, jax.checkpoint), "differentiation"),
}


@pytest.mark.parametrize("transform, cause", TRANSFORMED.values(), ids=TRANSFORMED)
def test_a_transformed_run_is_right_and_explain_names_its_route(kernels, transform, cause):
    ours, theirs = (transform(x(eps_root=1e-4)) for x in (clip_adamw, ref.optax_clip_adamw))
    plan = jaxfused.explain(jax.jit(ours), PARAMS, GRADS)
    assert [x.in_place for x in plan.launches] == ([] if cause else [0, 3])
    assert [cause in note for note in plan.not_fused] == ([True] if cause else [])
    expect = pytest.warns(jaxfused.NotFusedWarning, match=cause)
    with expect if cause else contextlib.nullcontext():
        got = kernels.run(ours, PARAMS, GRADS, launches=len(plan.launches))
    ref.assert_close(got, jax.jit(theirs)(PARAMS, GRADS), 1e-4)


def test_eval_shape_of_init_and_update_gives_optaxs_types():
    def types(tx):
        params = jax.eval_shape(lambda: PARAMS)
        state = jax.eval_shape(tx.init, params)
        return state, jax.eval_shape(tx.update, params, state, params)

    assert types(clip_adamw()) == types(ref.optax_clip_adamw())


# JAX 0.10's kernels would abort on an A100, so its exports hold none. See `tests/compiled`.
exports_kernels = pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="needs JAX 0.11")


@exports_kernels
def test_a_step_is_exported_for_cuda_with_its_kernels():
    step = jax.jit(lambda *args: first_step(clip_adamw())(*args)[0])
    exported = jax.export.export(step, platforms=("cuda",))(PARAMS, GRADS)
    assert exported.mlir_module().count("custom_call @mosaic_gpu") == 2


@exports_kernels
def test_only_an_exported_kernel_is_written_for_older_readers(monkeypatch):
    from jax.experimental.mosaic.gpu import core

    versions, serialize = [], core._run_serde_pass

    def spy(module, **options):
        versions.append(options["ir_version"])
        return serialize(module, **options)

    monkeypatch.setattr(core, "_run_serde_pass", spy)
    fn = jax.jit(jaxfused.fuse_fn(lambda x: x * 0.731, implementation="pallas"))
    lower_for_cuda(fn, jnp.ones(731))
    jax.export.export(fn, platforms=("cuda",))(jnp.ones(731))
    assert versions == [None, core.FWD_COMPAT_IR_VERSION]
