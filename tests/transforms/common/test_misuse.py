"""A link after rounded updates, or a guard inside `MultiSteps`: refused with the cure."""

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax

import jaxfused
from jaxfused import master_weights, skip_nonfinite, stochastic_rounding
from tests.support import references as ref
from tests.support.backends import by_step, first_step, optax_step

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
        "step": by_step(tx),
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


def test_an_update_that_is_scattered_may_have_a_logged_copy():
    def step(params, grads):
        update = MASTER.update(grads, MASTER.init(params), params)[0]["w"]
        return params["w"].at[jnp.arange(4)].add(update.astype("bfloat16")), jnp.log2(-update)

    new, log = jax.jit(step)(BRAIN, BRAIN)
    assert new.tolist() == [0.75] * 4 and log.tolist() == [-2] * 4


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
