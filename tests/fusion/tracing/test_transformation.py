"""`update` followed by `apply_updates`: when it reaches the kernels, and what a miss does."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.experimental import checkify

import jaxfused
from tests.support import references as ref
from tests.support.backends import optax_step
from tests.support.optimizers import clip_adamw

PARAMS, (GRADS,) = ref.problem([(5, 7), (300,)], steps=1)


def arguments(tx):
    return PARAMS, tx.init(PARAMS), GRADS


def logged(tx):
    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, jax.tree.map(jnp.max, updates)

    return step


def without_params(tx):
    def step(params, state, grads):
        updates, state = tx.update(grads, state)
        return optax.apply_updates(params, updates), state

    return step


def across_jit(tx):
    return optax_step(optax.GradientTransformation(tx.init, jax.jit(tx.update)))


def across_cond(tx):
    def step(params, state, grads):
        updates, new_state = tx.update(grads, state, params)
        return lax.cond(
            state[0].count < 5, optax.apply_updates, lambda p, _: p, params, updates
        ), new_state

    return step


def halved(tx):
    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return jax.tree.map(lambda p, u: p + u / 2, params, updates), state

    return step


def added_to_something_else(tx):
    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(grads, updates), state

    return step


@pytest.mark.parametrize(
    ("make_step", "cause"),
    [
        (logged, "read as well as applied"),
        (across_jit, "leave a `jit`"),
        (across_cond, "not added to the parameters"),
        (halved, "not added to the parameters"),
        (added_to_something_else, "not added to the parameters"),
        (without_params, "no `params`"),
    ],
)
def test_a_miss_is_right_and_warns_once_with_cause_and_cure(kernels, make_step, cause):
    tx = jaxfused.adam(0.1)
    with jax.numpy_dtype_promotion("standard"):
        expected = make_step(optax.adam(0.1))(*arguments(tx))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ref.assert_close(kernels.run(make_step(tx), *arguments(tx), launches=0), expected)
    (warning,) = caught
    assert warning.category is jaxfused.NotFusedWarning
    assert cause in str(warning.message)
    assert "`@jaxfused.fuse_fn`" in str(warning.message)
    assert "tests" in warning.filename

    forced = make_step(jaxfused.adam(0.1, implementation="pallas"))
    ref.assert_close(kernels.run(forced, *arguments(tx), launches=1), expected)
    cured = jaxfused.fuse_fn(make_step(tx))
    ref.assert_close(kernels.run(cured, *arguments(tx)), expected)


def test_a_miss_on_a_cpu_is_silent():
    tx = jaxfused.adam(0.1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        jax.jit(logged(tx))(*arguments(tx))
        logged(tx)(*arguments(tx))
    assert not caught


def test_a_later_link_misses_and_fuse_cures_it(kernels):
    tx = optax.chain(jaxfused.scale_by_adam(), optax.scale(-0.1))
    expected = ref.with_optax(optax.adam(0.1), PARAMS, [GRADS])
    with pytest.warns(jaxfused.NotFusedWarning, match="jaxfused.fuse"):
        ref.assert_close(kernels.train(tx, PARAMS, [GRADS], launches=0), expected)
    ref.assert_close(kernels.train(jaxfused.fuse(tx), PARAMS, [GRADS], launches=1), expected)


def test_logging_the_update_of_one_small_leaf_keeps_the_kernels(kernels):
    params, (grads,) = ref.problem([(10,), (300,)], steps=1)

    def step(tx, params, grads):
        updates, _ = tx.update(grads, tx.init(params), params)
        return updates["leaf0000"], updates["leaf0001"] + params["leaf0001"]

    got = kernels.run(lambda *args: step(jaxfused.adam(0.1), *args), params, grads, launches=2)
    with jax.numpy_dtype_promotion("standard"):
        ref.assert_close(got, step(optax.adam(0.1), params, grads))


def test_without_a_dead_code_pass_it_is_right_and_says_so(emulated):
    tx = clip_adamw()
    with pytest.warns(jaxfused.NotFusedWarning, match="keep_unused"):
        got = jax.jit(optax_step(tx), keep_unused=True)(*arguments(tx))
    ref.assert_close(got, ref.with_optax(ref.optax_clip_adamw(), PARAMS, [GRADS]))


def test_a_while_loop_is_fused_or_says_why_not(kernels):
    tx = jaxfused.adam(0.1)

    def loop(params, state, grads):
        return lax.while_loop(
            lambda c: c[1][0].count < 3, lambda c: optax_step(tx)(*c, grads), (params, state)
        )

    fused = jax.__version_info__ >= (0, 12)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        got = kernels.run(loop, *arguments(tx), launches=int(fused))
    assert ["while_loop" in str(w.message) for w in caught] == [True] * (not fused)
    ref.assert_close(got, ref.with_optax(optax.adam(0.1), PARAMS, [GRADS] * 3))


def test_scan_and_partition_keep_the_kernels(kernels, standard_promotion):
    def make(library):
        links = {"a": library.adam(0.1), "b": library.adamw(0.2)}
        return optax.chain(
            library.clip_by_global_norm(1.0),
            optax.partition(links, dict(zip(PARAMS, "ab", strict=True))),
        )

    def loop(params, state, grads):
        return lax.scan(
            lambda c, _: (optax_step(make(jaxfused))(*c, grads), None), (params, state), length=3
        )[0]

    got = kernels.run(loop, *arguments(make(jaxfused)), launches=3)
    ref.assert_close(got, ref.with_optax(make(optax), PARAMS, [GRADS] * 3))


def test_python_runs_once_at_the_call(kernels):
    calls = []

    def steps(params, state, grads):
        results = []
        for rate in 0.1, 0.2:
            tx = jaxfused.adam(lambda _: calls.append(rate) or rate)  # noqa: B023
            results.append(optax_step(tx)(params, state, grads))
        return results

    got = kernels.run(steps, *arguments(optax.adam(lambda _: 0.0)), launches=2)
    assert calls == [0.1, 0.2]
    ref.assert_close(
        got,
        [ref.with_optax(optax.adam(optax.constant_schedule(r)), PARAMS, [GRADS]) for r in calls],
    )


def test_a_traced_learning_rate_leaks_no_tracer(emulated):
    def step(rate, *args):
        return optax_step(clip_adamw(rate=rate * 2))(*args)

    with jax.checking_leaks():
        got = emulated.run(step, 0.05, *arguments(clip_adamw()), launches=2)
    ref.assert_close(got, ref.with_optax(ref.optax_clip_adamw(), PARAMS, [GRADS]))


def test_a_sum_that_is_wider_than_its_parameter(kernels, standard_promotion):
    params, grads, tx = (
        jnp.ones(4, "bfloat16"),
        jnp.full(4, 1e-3, "float32"),
        jaxfused.fuse(optax.sgd(1.0)),
    )

    def plain_sum(params, grads):
        return params + tx.update(grads, tx.init(params), params)[0]

    ref.assert_same_bits(kernels.run(plain_sum, params, grads, launches=1), 1 - grads)
    new, _ = kernels.train(tx, params, [grads * 500], launches=1)
    ref.assert_same_bits(new, params / 2)
    assert (kernels.launches[0].writes, kernels.launches[0].in_place) == (("bfloat16",), 1)


def test_a_sum_has_the_true_weak_type(emulated):
    def total(tx, params):
        return params + tx.update(params, tx.init(params), params)[0]

    params, tx = jnp.full(4, 1.0), optax.sgd(0.5)
    got = emulated.run(lambda p: total(jaxfused.fuse(tx), p), params)
    assert ref.types(got) == ref.types(total(tx, params)) == ((4,), "float32", True)


def test_extra_arguments_are_forwarded(kernels):
    def update(grads, state, params=None, *, value, describe):
        assert describe() == "static"
        return jax.tree.map(lambda g: -value * g, grads), state

    inner = optax.GradientTransformationExtraArgs(lambda _: (), update)
    tx = optax.chain(jaxfused.clip_by_global_norm(1e9), jaxfused.fuse(inner))

    def both_routes(params, state, grads, value):
        extra = {"value": value, "describe": lambda: "static"}
        updates, _ = tx.update(grads, state, params, **extra)
        return optax.apply_updates(params, updates), jaxfused.step(
            inner, grads, (), params, **extra
        )[0]

    expected = jax.tree.map(lambda p, g: p - 2 * g, PARAMS, GRADS)
    ref.assert_close(kernels.run(both_routes, *arguments(tx), 2.0), (expected, expected))


def test_none_and_static_leaves(kernels):
    tx = clip_adamw(weight_decay=0.0)
    state = tx.init({"w": jnp.ones(4), "frozen": jnp.ones(4), "activation": None})

    def step(w, frozen, state):
        params = {"w": w, "frozen": frozen, "activation": jax.nn.relu}
        grads = {"w": w, "frozen": None, "activation": None}
        updates, new_state = tx.update(grads, state, params)
        stepped, _ = jaxfused.step(tx, grads, state, params)
        assert updates["frozen"] is updates["activation"] is None
        assert stepped["activation"] is jax.nn.relu
        return w + updates["w"], stepped["w"], stepped["frozen"], new_state

    *new, new_state = kernels.run(step, jnp.ones(4), jnp.ones(4), state)
    np.testing.assert_allclose(new, np.repeat([[0.9], [0.9], [1]], 4, 1), rtol=1e-5)
    assert ref.types(new_state) == ref.types(state)


@pytest.mark.parametrize("order", ["before", "after", "fused"])
def test_a_logged_norm_shares_the_clips_pass(kernels, order):
    tx = jaxfused.fuse(clip_adamw()) if order == "fused" else clip_adamw()

    def step(params, state, narrow):
        grads = optax.tree.cast(narrow, "float32")
        before = jaxfused.global_norm(grads)
        new = optax_step(tx)(params, state, grads)
        return new, before if order == "before" else jaxfused.global_norm(grads)

    narrow = optax.tree.cast(GRADS, "bfloat16")
    _, norm = kernels.run(step, PARAMS, tx.init(PARAMS), narrow, launches=2)
    np.testing.assert_allclose(norm, optax.tree.norm(optax.tree.cast(narrow, "float32")), rtol=1e-6)


def test_norms_of_different_trees_are_not_mixed_up(kernels):
    got = kernels.run(
        lambda *trees: list(map(jaxfused.global_norm, trees)), PARAMS, GRADS, launches=2
    )
    ref.assert_close(got, [optax.tree.norm(PARAMS), optax.tree.norm(GRADS)])


def test_effects_bypass_the_kernels_and_still_happen(emulated):
    seen = []

    def schedule(count):
        jax.debug.callback(seen.append, count)
        return 0.1

    tx = jaxfused.adam(schedule)
    with pytest.warns(jaxfused.NotFusedWarning, match="effects"):
        got = emulated.train(tx, PARAMS, [GRADS] * 2, launches=0)
    jax.effects_barrier()
    assert sorted(seen) == [0, 1]
    ref.assert_close(got, ref.with_optax(optax.adam(lambda _: 0.1), PARAMS, [GRADS] * 2))
    cured = emulated.run(jaxfused.fuse_fn(optax_step(tx)), *arguments(tx), launches=1)
    ref.assert_close(cured, ref.with_optax(optax.adam(lambda _: 0.1), PARAMS, [GRADS]))
    jax.effects_barrier()
    assert len(seen) == 3


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_checkify_and_debug_nans_look_inside(wrap):
    tx, params = jaxfused.adam(0.1, eps=0.0), jnp.ones(3)
    fine, zero = ((params, tx.init(params), g) for g in (params, jnp.zeros(3)))
    checked = wrap(checkify.checkify(optax_step(tx), checkify.nan_checks))
    assert checked(*fine)[0].get() is None
    assert "nan" in checked(*zero)[0].get()
    with jax.debug_nans():
        np.testing.assert_allclose(wrap(optax_step(tx))(*fine)[0], 0.9, rtol=1e-5)
        with pytest.raises(FloatingPointError):
            wrap(optax_step(tx))(*zero)


def test_disable_jit_shows_values_to_python():
    seen = []
    tx = clip_adamw(rate=lambda count: seen.append(int(count)) or 0.1)
    with jax.disable_jit():
        got = jax.jit(optax_step(tx))(*arguments(tx))
    assert seen == [0]
    ref.assert_close(got, ref.with_optax(ref.optax_clip_adamw(lambda _: 0.1), PARAMS, [GRADS]))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda tx: optax.MultiSteps(tx, 1),
        lambda tx: optax.GradientTransformation(*tx),
        lambda tx: optax.chain(optax.identity(), tx),
    ],
)
def test_extra_arguments_reach_whatever_takes_them(standard_promotion, wrap):
    def update(grads, state, params=None, *, scale=1.0):
        return -scale * grads, state

    tx, x = wrap(optax.GradientTransformationExtraArgs(lambda _: (), update)), jnp.ones(2)
    np.testing.assert_allclose(jaxfused.fuse(tx).update(x, tx.init(x), x, scale=0.25)[0], -0.25)
    np.testing.assert_allclose(jaxfused.step(tx, x, tx.init(x), x, scale=0.25)[0], 0.75)
    np.testing.assert_allclose(jaxfused.step(optax.scale(-1), x, (), x, scale=0.25)[0], 0)


def test_a_choice_between_old_and_new_misses_and_fuse_fn_cures_it(kernels):
    def step(params, state, grads, finite):
        new = optax_step(jaxfused.adam(0.1))(params, state, grads)
        return jax.tree.map(lambda n, o: jnp.where(finite, n, o), new, (params, state))

    args = arguments(jaxfused.adam(0.1))
    with pytest.warns(jaxfused.NotFusedWarning, match="old values.*fuse_fn"):
        missed = kernels.compile(step, *args, True, launches=0)
    for compiled in missed, kernels.compile(jaxfused.fuse_fn(step), *args, True, launches=1):
        ref.assert_close(compiled(*args, True), ref.with_optax(optax.adam(0.1), PARAMS, [GRADS]))
        ref.assert_same_bits(compiled(*args, False), args[:2])


def test_a_transformation_may_change_the_dicts_it_is_given():
    def update(grads, state, params=None):
        grads["w"] = grads["w"] / 4
        return grads, state

    tx, params = (
        optax.chain(optax.GradientTransformation(lambda _: (), update), optax.sgd(1.0)),
        {"w": jnp.ones(2)},
    )
    np.testing.assert_allclose(jaxfused.step(tx, params, tx.init(params), params)[0]["w"], 0.75)
    np.testing.assert_allclose(params["w"], 1)


def test_a_decorated_update_gets_the_extra_arguments_that_it_takes():
    def scale(updates, state, params=None, *, value=1.0):
        return updates * value, state

    plain, x = optax.identity().update, jnp.ones(2)
    for update, expected in (scale, 3), (plain, 1):
        decorated = functools.wraps(plain)(lambda *args, f=update, **kwargs: f(*args, **kwargs))
        tx = jaxfused.fuse(optax.GradientTransformation(lambda _: (), decorated))
        assert tx.update(x, (), x, value=3.0)[0].tolist() == [expected] * 2
