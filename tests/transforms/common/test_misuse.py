"""Our transformations inside, before or around someone else's: right, or refused with the cure."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import traverse_util
from jax import lax

import jaxfused
from jaxfused import compact, master_weights, skip_nonfinite, stochastic_rounding
from tests.support import references as ref
from tests.support.backends import first_step, optax_step

pytestmark = pytest.mark.usefixtures("standard_promotion")

BRAIN = {"w": jnp.ones(4, "bfloat16")}
SGD = optax.sgd(0.25, 0.9)
MASTER = master_weights(SGD)
NARROW = optax.stateless(lambda updates, _: optax.tree.cast(updates, "bfloat16"))
CHANGED = r"update of `params\['w'\]` is changed after `\w+`.*whole chain inside"


@pytest.mark.parametrize(
    "tx",
    [
        optax.chain(master_weights(optax.scale_by_adam()), optax.scale(-0.1)),
        optax.chain(master_weights(SGD, implementation="xla"), optax.add_decayed_weights(0.1)),
        optax.chain(MASTER, optax.clip_by_global_norm(1.0)),
        optax.named_chain(("a", stochastic_rounding(SGD)), ("b", optax.scale(2))),
        optax.chain(skip_nonfinite(MASTER), optax.ema(0.9)),
        optax.chain(optax.partition({0: MASTER}, {"w": 0}), optax.scale(2)),
        optax.named_chain(("a", optax.masked(stochastic_rounding(SGD), True)), ("b", SGD)),
        optax.chain(optax.masked(MASTER, True), optax.masked(optax.scale(0.1), True)),
        optax.chain(optax.MultiSteps(MASTER, 2).gradient_transformation(), optax.scale(0.1)),
    ],
)
@pytest.mark.parametrize("route", ["unchanged", "step", "update alone"])
def test_a_link_after_rounded_updates_is_refused(emulated, tx, route):
    call = {
        "unchanged": jax.jit(optax_step(tx)),
        "step": lambda params, state, grads: jaxfused.step(tx, grads, state, params),
        "update alone": jax.jit(lambda params, state, grads: tx.update(grads, state, params)),
    }
    with pytest.raises(ValueError, match=CHANGED):
        call[route](BRAIN, tx.init(BRAIN), BRAIN)


@pytest.mark.parametrize("around", ["jit", "scan", "cond", "vmap", "grad"])
def test_rounded_updates_that_are_scaled_by_hand_are_refused(around):
    update = jax.jit(MASTER.update)
    update(BRAIN, MASTER.init(BRAIN), BRAIN)  # Its trace is cached from here on.

    def step(params):
        updates, _ = update(params, MASTER.init(params), params)
        return optax.apply_updates(params, optax.tree.scale(0.1, updates))

    run = {
        "jit": step,
        "scan": lambda p: lax.scan(lambda p, _: (step(p), None), p, length=3)[0],
        "cond": lambda p: lax.cond(p["w"][0] > 0, step, lambda p: p, p),
        "vmap": lambda p: jax.vmap(step)(jax.tree.map(lambda x: jnp.stack([x, x]), p)),
        "grad": jax.grad(lambda p: (step(p)["w"] ** 2).sum()),
    }
    with pytest.raises(ValueError, match=CHANGED):
        jax.jit(run[around])(BRAIN)


@pytest.mark.filterwarnings("ignore::jaxfused.NotFusedWarning")
def test_rounded_updates_may_be_logged_selected_and_returned(emulated):
    def logged(params, state, grads):
        updates, state = MASTER.update(grads, state, params)
        halfway = optax.apply_updates(params, optax.tree.scale(0.5, updates))
        logs = optax.tree.norm(updates), optax.tree.div(updates, params), halfway
        return optax.apply_updates(params, updates), logs

    def selected(params, state, grads):
        updates, state = MASTER.update(grads, state, params)
        chosen = jnp.where(jnp.isnan(updates["w"]), 0, updates["w"]).astype("bfloat16")
        return {"w": jnp.clip(params["w"] * 1 + chosen, 0, 2)}, state

    def apart(params, state, grads):
        updates, state = jax.jit(MASTER.update)(grads, state, params)
        return optax.apply_updates(params, updates), state

    for step in jax.jit(logged), jax.jit(selected), apart:
        assert step(BRAIN, MASTER.init(BRAIN), BRAIN)[0]["w"].tolist() == [0.75] * 4


def test_a_link_after_a_cast_is_refused():
    tx = optax.chain(MASTER, NARROW, optax.add_decayed_weights(0.1))
    with pytest.raises(ValueError, match=CHANGED):
        ref.with_optax(tx, BRAIN, [BRAIN])


@pytest.mark.parametrize(
    "keep",
    [
        lambda u, ok: u * True * 1.0,
        lambda u, ok: u * (1 - ~ok),
        lambda u, ok: u * jnp.where(ok, 1.0, 0.0),
        lambda u, ok: u.at[0].set(0),
        lambda u, ok: jax.vmap(lambda x: lax.pmean(x, "i"), axis_name="i")(jnp.stack([u, u]))[0],
    ],
)
def test_rounded_updates_may_be_kept_or_zeroed(keep):
    @jax.jit
    def step(params, ok):
        updates, _ = MASTER.update(params, MASTER.init(params), params)
        return optax.apply_updates(params, keep(updates, ok))

    assert step(BRAIN["w"], True)[1] == 0.75


def test_the_norm_of_a_rounded_scalar_may_be_all_that_is_used():
    one = jnp.ones((), "bfloat16")
    assert jax.jit(lambda x: optax.tree.norm(MASTER.update(x, MASTER.init(x), x)[0]))(one) == 0.25


def test_a_step_inside_an_unrelated_chain_is_allowed():
    def inner_loop(updates, _):
        return {"w": first_step(MASTER)(BRAIN, BRAIN)[0]["w"].astype("float32") * updates["w"]}

    tx, params = optax.chain(optax.stateless(inner_loop), optax.scale(-1)), {"w": jnp.ones(4)}
    for wrap in jax.jit, lambda f: f:
        assert wrap(first_step(tx))(params, params)[0]["w"].tolist() == [0.25] * 4


GUARDED = skip_nonfinite(jaxfused.sgd(0.125))


@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f], ids=["jit", "eager"])
@pytest.mark.parametrize(
    "tx",
    [
        optax.MultiSteps(GUARDED, 2),
        optax.MultiSteps(optax.chain(optax.clip_by_global_norm(1.0), GUARDED), 2, False),
        jaxfused.fuse(optax.MultiSteps(GUARDED, 2)),
    ],
)
def test_a_guard_inside_multisteps_is_refused(tx, wrap):
    with pytest.raises(ValueError, match="Put the guard outside"):
        wrap(optax_step(tx))(BRAIN, tx.init(BRAIN), BRAIN)


@pytest.mark.parametrize(
    "tx",
    [
        skip_nonfinite(optax.MultiSteps(jaxfused.sgd(0.125), 2)),
        skip_nonfinite(optax.MultiSteps(GUARDED, 2)),
        optax.MultiSteps(GUARDED, 2, should_skip_update_fn=optax.skip_not_finite),
    ],
)
def test_accumulation_that_keeps_a_bad_gradient_out_recovers(tx):
    new, _ = ref.with_optax(tx, jnp.ones(4), [jnp.full(4, jnp.nan), *[jnp.ones(4)] * 4])
    assert new.tolist() == [0.75] * 4


def test_a_sum_of_checked_gradients_may_be_cleared_by_a_product():
    @jax.jit
    def step(params, total, grads, emit):
        total += jnp.where(jnp.isfinite(grads).all(), grads, 0)
        return first_step(GUARDED)(params, total)[0], total * (1 - emit)

    assert step(jnp.ones(2), jnp.ones(2), jnp.full(2, jnp.nan), True)[0].tolist() == [0.875] * 2


def test_an_init_that_needs_values_or_bare_arrays_passes_the_check_of_labels():
    def bare(params):
        assert isinstance(params["w"], jax.Array)
        return ()

    for init in bare, lambda params: np.asarray(params["w"]).sum():
        tx = skip_nonfinite(optax.GradientTransformation(init, optax.identity().update))
        assert tx.init({"w": jnp.ones(2, "float16")}).skipped == 0


def by_dtype(x):
    return "train" if x.dtype == "float32" else "freeze"


@pytest.mark.parametrize("wrap", [skip_nonfinite, master_weights, compact])
@pytest.mark.parametrize(
    "labels",
    [
        lambda tree: jax.tree.map(by_dtype, tree),
        lambda tree: traverse_util.path_aware_map(lambda _, x: by_dtype(x), tree),
    ],
)
def test_labels_by_a_hidden_dtype_are_refused_and_the_cure_works(wrap, labels):
    params = {"frozen": jnp.ones(2, "float16"), "trained": jnp.ones(2)}
    parts = {"train": SGD, "freeze": optax.set_to_zero()}
    with pytest.raises(ValueError, match=f"`inner` of `{wrap.__name__}` makes labels or a mask"):
        wrap(optax.partition(parts, labels)).init(params)
    new, _ = ref.with_optax(wrap(optax.partition(parts, labels(params))), params, [params])
    assert (new["frozen"].tolist(), new["trained"].tolist()) == ([1, 1], [0.75, 0.75])


def test_labels_and_masks_without_state_are_checked_and_others_pass():
    params = {"w": jnp.ones((2, 2), "float16"), "b": jnp.ones(2)}
    parts = {"train": optax.sgd(0.5), "freeze": optax.set_to_zero()}
    for inner in (
        optax.partition(parts, lambda tree: jax.tree.map(by_dtype, tree)),
        jaxfused.adamw(0.1, mask=lambda tree: jax.tree.map(lambda x: x.itemsize == 2, tree)),
    ):
        with pytest.raises(ValueError, match="by dtype"):
            skip_nonfinite(inner).init(params)
    for mask in lambda x: x.ndim > 1, lambda x: jnp.issubdtype(x.dtype, jnp.floating):
        tx = skip_nonfinite(optax.adamw(0.5, mask=functools.partial(jax.tree.map, mask)))
        assert ref.with_optax(tx, params, [params])[0]["w"][0, 0] == 0.5


def test_a_mask_by_shape_passes_inside_several_wrappers():
    adamw = jaxfused.adamw(0.25, mask=lambda tree: jax.tree.map(lambda x: x.ndim > 1, tree))
    assert ref.with_optax(master_weights(compact(adamw)), BRAIN, [BRAIN])[0]["w"][0] == 0.75


def test_a_scaled_bfloat16_leaf_that_is_frozen_by_its_dtype_stays_frozen():
    params = {"frozen": jnp.ones(2, "bfloat16"), "trained": jnp.ones(2)}
    parts = {"train": SGD, "freeze": optax.set_to_zero()}
    tx = optax.partition(parts, lambda tree: jax.tree.map(by_dtype, tree))
    new, _ = ref.with_optax(skip_nonfinite(tx, loss_scale=2), params, [params])
    assert (new["frozen"].tolist(), new["trained"].tolist()) == ([1, 1], [0.875, 0.875])


CONDITIONALS = {
    "apply_if_finite": lambda tx: optax.apply_if_finite(tx, 3),
    "conditionally_mask": lambda tx: optax.conditionally_mask(tx, lambda step: step < 5),
}


@pytest.mark.filterwarnings("ignore::jaxfused.NotFusedWarning")
@pytest.mark.parametrize("wrapper", CONDITIONALS)
@pytest.mark.parametrize(
    "dtypes", [("float32", "bfloat16"), ("float32", "float16"), ("bfloat16", "float32")], ids=str
)
@pytest.mark.parametrize(
    "make",
    [
        lambda lib: lib.sgd(0.125),
        lambda lib: lib.set_to_zero(),
        lambda lib: optax.chain(lib.clip_by_global_norm(1.0), lib.sgd(0.125)),
    ],
)
def test_a_conditional_wrapper_works_where_it_does_with_optax(emulated, wrapper, dtypes, make):
    params, grads = (jnp.ones(4, dtype) for dtype in dtypes)
    got, expected = (
        ref.with_optax(CONDITIONALS[wrapper](make(lib)), params, [grads])
        for lib in (jaxfused, optax)
    )
    ref.assert_same_bits(got, expected)


@pytest.mark.parametrize("wrapper", CONDITIONALS)
@pytest.mark.parametrize(
    ("inner", "dtypes"),
    [
        (MASTER, ("bfloat16", "bfloat16")),
        (stochastic_rounding(SGD), ("bfloat16", "bfloat16")),
        (jaxfused.adam(1e-3), ("float32", "float16")),
    ],
)
def test_a_conditional_wrapper_that_would_lose_updates_names_the_guard(wrapper, inner, dtypes):
    params, grads = (jnp.ones(4, dtype) for dtype in dtypes)
    with pytest.raises(TypeError, match="skip_nonfinite"):
        ref.with_optax(CONDITIONALS[wrapper](inner), params, [grads])


@pytest.mark.parametrize(
    "first",
    [
        optax.stateless(lambda grads, _: optax.tree.cast(grads, "float32")),
        optax.add_decayed_weights(optax.linear_schedule(0.1, 0.0, 5)),
        optax.trace(0.5, accumulator_dtype="float32"),
    ],
)
def test_a_conditional_wrapper_works_after_a_link_that_widens(first):
    tx = optax.apply_if_finite(optax.chain(first, jaxfused.adam(0.25)), 3)
    assert ref.with_optax(tx, BRAIN, [BRAIN])[0]["w"].tolist() == [0.75] * 4


def test_a_decorated_update_gets_the_extra_arguments_that_it_takes():
    def scale(updates, state, params=None, *, value=1.0):
        return updates * value, state

    plain, x = optax.identity().update, jnp.ones(2)
    for update, expected in (scale, 3), (plain, 1):
        decorated = functools.wraps(plain)(lambda *args, f=update, **kwargs: f(*args, **kwargs))
        tx = jaxfused.fuse(optax.GradientTransformation(lambda _: (), decorated))
        assert tx.update(x, (), x, value=3.0)[0].tolist() == [expected] * 2


@pytest.mark.parametrize(
    "tx",
    [
        jaxfused.adam(0.1),
        jaxfused.adam(0.1, mu_dtype="bfloat16"),
        jaxfused.sgd(0.1, 0.9),
        jaxfused.adagrad(0.1),
        jaxfused.lion(0.1),
        jaxfused.muon(0.1),
    ],
)
def test_the_state_of_integers_is_refused_for_floats(tx):
    floats, state = {"w": jnp.ones((2, 2))}, tx.init({"w": jnp.ones((2, 2), int)})
    with pytest.raises(TypeError, match=r"params\['w'\]` is float32, but `state` was made for int"):
        tx.update(floats, state, floats)


def test_integer_gradients_of_floats_are_clipped_and_unscaled(backend):
    params = {"w": jnp.zeros(2), "i": jnp.array([7, 7])}
    grads = {"w": jnp.array([30, 40]), "i": jnp.array([900, 900])}
    clipped = optax.chain(jaxfused.clip_by_global_norm(1.0), jaxfused.sgd(1.0))
    for tx in clipped, skip_nonfinite(jaxfused.sgd(1.0), loss_scale=50):
        tx = jaxfused.fuse(tx, implementation=backend.implementation)
        new, _ = backend.train(tx, params, [grads])
        np.testing.assert_allclose(new["w"], [-0.6, -0.8], rtol=1e-6)
        assert new["i"].tolist() == [7, 7]
