import re

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxfused
from jaxfused import DynamicScale
from tests.support import references as ref
from tests.support.backends import lower_for_cuda, optax_step
from tests.support.optimizers import clip_adamw

FIELDS = "grad_norm", "finite", "skipped", "loss_scale"


def guard(backend, inner, **options):
    return jaxfused.skip_nonfinite(inner, **options, implementation=backend.implementation)


def found(state):
    return [optax.tree.get(state, name).item() for name in FIELDS]


@pytest.mark.parametrize("loss_scale", [None, 1024, DynamicScale(1024)], ids=str)
@pytest.mark.parametrize("grad_dtype", ["float32", "float16"])
def test_is_one_norm_pass_and_one_update_pass_with_optaxs_numbers(backend, loss_scale, grad_dtype):
    params, gradients = ref.problem([(), (0,), (127,), (40, 50)], grad_dtype=grad_dtype)
    scale = 1024 if loss_scale else 1
    tx = guard(backend, clip_adamw(), loss_scale=loss_scale)
    new, state = backend.train(tx, params, optax.tree.scale(scale, gradients), launches=2)
    wide = optax.tree.cast(gradients, "float32")
    ref.assert_close((new, state.inner_state), ref.with_optax(ref.optax_clip_adamw(), params, wide))
    assert found(state) == [pytest.approx(float(optax.tree.norm(wide[-1]))), True, 0, scale]
    if backend.planned:
        norm, update = backend.launches
        assert (norm.reads, norm.sums, norm.writes) == ((grad_dtype,), 3, ())
        assert (len(update.reads), update.in_place, backend.copied_arrays) == (4, 3, 0)


def test_nothing_is_read_back_to_the_host():
    params, tx = ref.draw([(9,)]), jaxfused.skip_nonfinite(clip_adamw(), loss_scale=DynamicScale())
    text = lower_for_cuda(jax.jit(optax_step(tx)), params, tx.init(params), params).as_text()
    assert "mosaic_gpu" in text  # On a GPU, the host picks the branch of a conditional or a loop.
    assert not re.search(r"stablehlo\.(case|if|while)|@\w*callback", text)


INNERS = {
    "clip + adamw": lambda: clip_adamw(rate=optax.linear_schedule(0.1, 0.01, 9)),
    "lamb": lambda: jaxfused.lamb(0.1),
    "dampening": lambda: jaxfused.sgd(0.1, 0.9, dampening=0.5),
    "optax's adan": lambda: optax.adan(0.1),
    "MultiSteps": lambda: optax.MultiSteps(optax.adam(0.1), 2),
}


@pytest.mark.parametrize("inner", INNERS)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_a_skipped_step_keeps_every_bit_again_and_again(backend, standard_promotion, inner, dtype):
    params, (good,) = ref.problem([(), (3,), (9000,)], dtype, steps=1)
    tx = guard(backend, INNERS[inner](), loss_scale=2.0)
    state = tx.init(params)
    step = backend.compile(optax_step(tx), params, state, good)
    params, state = step(params, state, good)
    tiny = jnp.finfo(dtype).smallest_subnormal if "gpu" in backend.name else 0  # A CPU flushes it.
    params["leaf0001"] = jnp.asarray(np.array([-0.0, tiny, -np.inf], jnp.dtype(dtype)))
    new, new_state = params, state
    for i in range(12):
        name, bad = f"leaf000{i % 3}", (np.nan, np.inf, -np.inf, np.nan)[i % 4]
        grads = good | {name: good[name].at[(-1,) * good[name].ndim].set(bad)}
        new, new_state = step(new, new_state, grads)
    ref.assert_same_bits((new, new_state.inner_state), (params, state.inner_state))
    assert found(new_state)[1:] == [False, 12, 2]
    assert not np.isfinite(new_state.grad_norm)
    assert ref.types(new_state) == ref.types(tx.init(params))


def test_a_huge_finite_gradient_is_no_reason_to_skip(backend):
    tx = guard(backend, optax.chain(jaxfused.clip_by_global_norm(1.0), jaxfused.sgd(1.0)))
    for size, norm in (1e20, 2e20), (3e38, np.inf):
        new, state = backend.train(tx, jnp.zeros(4), [jnp.full(4, size, "float32")])
        np.testing.assert_allclose(new, -0.5, rtol=1e-6)
        assert found(state) == [pytest.approx(norm), True, 0, 1]


@pytest.mark.parametrize("library", [jaxfused, optax])
def test_a_float16_gradient_is_unscaled_in_float32(backend, library):
    tx = guard(backend, library.sgd(1.0), loss_scale=65536)
    grads = jnp.array([1000, 2.0**-14], "float16")
    new, _ = backend.train(tx, jnp.zeros(2), [grads])
    assert new.tolist() == [-1000 / 65536, -(2.0**-30)]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_optaxs_optimizers_inside_do_not_drift_or_underflow(standard_promotion, dtype):
    params, tx = jnp.zeros(3, dtype), jaxfused.skip_nonfinite(optax.adam(1e-3), loss_scale=1024)
    state, grads = tx.init(params), jnp.full(3, 0.125, dtype)
    for _ in range(3):
        updates, new_state = tx.update(grads, state, params)
        assert (updates.dtype, ref.types(new_state)) == (dtype, ref.types(state))
        np.testing.assert_allclose(updates.astype("float32"), -1e-3, rtol=1e-2)
        state = new_state


@hypothesis.given(
    st.lists(st.booleans(), max_size=30),
    st.integers(1, 4),
    st.sampled_from([1.0, 2.0, 2.0**50]),
    st.sampled_from([1.0, 0.25, 2.0**-50]),
)
def test_a_random_run_moves_the_scale_by_its_rule(verdicts, interval, growth, backoff):
    rule = DynamicScale(8.0, interval, growth, backoff)
    tx, params = jaxfused.skip_nonfinite(jaxfused.sgd(1.0), loss_scale=rule), jnp.zeros(2)
    step, state = jax.jit(optax_step(tx)), tx.init(params)
    scale, streak, moved = 8.0, 0, 0
    for done, finite in enumerate(verdicts, 1):
        params, state = step(params, state, jnp.full(2, scale if finite else np.nan, "float32"))
        streak, moved = streak + 1 if finite else 0, moved + finite
        if not finite:
            scale = max(scale * backoff, 2.0**-14)
        elif streak == interval:
            scale, streak = min(scale * growth, 2.0**126), 0
        assert found(state)[1:] == [finite, done - moved, scale]
    assert params.tolist() == [-moved] * 2


@pytest.mark.parametrize(("grad", "bound"), [(np.nan, 2.0**-14), (0.0, 2.0**126)])
def test_the_scale_never_reaches_zero_or_infinity(backend, grad, bound):
    tx = guard(backend, jaxfused.sgd(1.0), loss_scale=DynamicScale(growth_interval=1))
    new, state = backend.train(tx, jnp.ones(2), [jnp.full(2, grad, "float32")] * 300)
    assert (new.tolist(), state.loss_scale) == ([1, 1], bound)


@pytest.mark.parametrize("loss_scale", [None, 2])
def test_frozen_leaves_stay_and_are_only_measured(kernels, loss_scale):
    def labels(tree):
        return jax.tree.map(lambda x: x.dtype.name, tree)

    params = [jnp.ones(90, "bfloat16"), jnp.ones(5, "float32")]
    parts = {"bfloat16": jaxfused.set_to_zero(), "float32": jaxfused.sgd(0.5)}
    inner = optax.partition(parts, labels(params) if loss_scale else labels)
    new, _ = kernels.train(guard(kernels, inner, loss_scale=loss_scale), params, [params])
    assert [set(x.tolist()) for x in new] == [{1}, {1 - 0.5 / (loss_scale or 1)}]
    assert [x.elements for x in kernels.launches if x.writes] == [5]


def test_without_a_scale_the_inner_optimizer_has_its_own_numbers(standard_promotion):
    params, gradients = ref.problem([(9,)], "bfloat16")
    new, state = ref.with_optax(jaxfused.skip_nonfinite(optax.novograd(0.1)), params, gradients)
    expected = ref.with_optax(optax.novograd(0.1), params, gradients)
    ref.assert_close((new, state.inner_state), expected)


def test_float64_gradients_are_unscaled_in_float64(x64):
    tx, grads = jaxfused.skip_nonfinite(optax.sgd(1.0), loss_scale=1000), jnp.full(2, 1000.0)
    np.testing.assert_allclose(tx.update(grads, tx.init(grads))[0], -1, rtol=1e-15)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize(("scale", "then"), [(None, 1), (4, 4), (DynamicScale(2), 1024)], ids=str)
def test_a_restored_scale_is_the_one_undone(backend, scale, then, dtype):
    params, tx = jnp.zeros(4, dtype), guard(backend, optax.sgd(1.0), loss_scale=scale)
    state = guard(backend, optax.sgd(1.0), loss_scale=1024).init(params)
    new, state = backend.run(optax_step(tx), params, state, jnp.full(4, state.loss_scale, dtype))
    assert (new.tolist(), state.loss_scale) == ([-1] * 4, then)


def test_a_scale_that_is_an_array_may_change_at_each_step():
    tx = optax.inject_hyperparams(jaxfused.skip_nonfinite)(optax.sgd(1.0), loss_scale=2.0)
    state = tx.init(jnp.ones(2))
    state.hyperparams["loss_scale"] = jnp.float32(4)
    assert tx.update(jnp.ones(2), state)[0].tolist() == [-0.25] * 2


def test_a_scaled_bfloat16_gradient_keeps_its_dtype_for_a_cond(backend, standard_promotion):
    params, tx = jnp.ones(4, "bfloat16"), guard(backend, optax.novograd(0.1), loss_scale=2.0)
    expected, _ = ref.with_optax(optax.novograd(0.1), params, [params] * 2)
    ref.assert_close(backend.train(tx, params, [2 * params] * 2)[0], expected)


def test_unusual_leaves_keys_and_extra_arguments_pass(standard_promotion):
    params = {
        "w": jnp.ones(2),
        "z": jnp.array([complex(-0.0, -0.0)]),
        "i": jnp.array([5]),
        "n": None,
    }
    good = params | {"z": jnp.array([1j]), "i": np.zeros(1, jax.dtypes.float0)}
    tx = jaxfused.skip_nonfinite(jaxfused.adam(0.5), loss_scale=2)
    new, state = jaxfused.step(tx, good | {"z": good["z"] * np.inf}, tx.init(params), params)
    ref.assert_same_bits(new, params)
    new, _ = jaxfused.step(tx, good, state, params)
    ref.assert_close(new, params | {"w": np.full(2, 0.5), "z": np.array([-0.5j])}, 1e-4)

    x, inner = jnp.ones(2), optax.chain(optax.add_noise(0.1, 0.5, key=0), optax.polyak_sgd())
    tx = jaxfused.skip_nonfinite(inner)
    _, state = tx.update(x * np.nan, tx.init(x), x, value=0.25)
    ref.assert_close(
        *(t.update(x, s, x, value=0.25)[0] for t, s in [(tx, state), (inner, inner.init(x))])
    )


def test_the_norm_is_float64_for_float64_parameters(backend, x64):
    params = jnp.zeros(4, "float64")
    _, state = backend.train(guard(backend, jaxfused.sgd(1.0)), params, [params + 1e200])
    assert found(state) == [pytest.approx(2e200), True, 0, 1]


def test_each_member_under_vmap_has_its_own_verdict():
    tx, params = jaxfused.skip_nonfinite(jaxfused.sgd(1.0)), jnp.zeros((2, 2))
    grads = jnp.array([[1, np.nan], [1, 2]])
    new, state = jax.vmap(optax_step(tx))(params, jax.vmap(tx.init)(params), grads)
    assert (new.tolist(), state.skipped.tolist()) == ([[0, 0], [-1, -2]], [1, 0])


def test_a_state_without_the_guard_is_refused_with_a_cure_that_works():
    inner, x = jaxfused.adam(0.1), jnp.ones(2)
    tx = jaxfused.skip_nonfinite(inner)
    with pytest.raises(TypeError, match="inner_state="):
        tx.update(x, inner.init(x), x)
    updates, _ = tx.update(x, tx.init(x)._replace(inner_state=inner.init(x)), x)
    np.testing.assert_allclose(updates, -0.1, rtol=1e-4)
