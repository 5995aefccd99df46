"""State saved by earlier releases still opens. Add a file for a new layout; never change one."""

import pathlib

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import serialization
from optax.contrib import MuonDimensionNumbers

import jaxfused
from tests.support import references as ref
from tests.support.backends import optax_step
from tests.support.formats import smallest

pytestmark = pytest.mark.usefixtures("standard_promotion")

FIXTURES = pathlib.Path(__file__).parent / "fixtures"
SCHEDULE = optax.linear_schedule(0.1, 0.0, 10)
PARAMS = {dtype: jnp.ones((2, 3), dtype) for dtype in ("float32", "bfloat16", "float16")}
GRADS = optax.tree.scale(0.125, PARAMS)


def clip_adamw():
    mask = {name: name == "float32" for name in PARAMS}
    adamw = jaxfused.adamw(SCHEDULE, weight_decay=SCHEDULE, mask=mask)
    return optax.chain(jaxfused.clip_by_global_norm(1.0), adamw)


# Each file holds the state after two steps with GRADS.
LAYOUTS = {
    "scale_by_adam": jaxfused.scale_by_adam(),
    "adam_moment_dtypes": jaxfused.adam(0.1, mu_dtype="bfloat16", nu_dtype="float32"),
    "adamw": jaxfused.adamw(0.1),
    "clip_adamw_schedules_mask": clip_adamw(),
    "injected_adamw": optax.inject_hyperparams(jaxfused.adamw, hyperparam_dtype=jnp.float32)(
        SCHEDULE
    ),
    "sgd_schedule": jaxfused.sgd(SCHEDULE),
    "sgd_dampening": jaxfused.sgd(0.1, 0.9, dampening=0.5, l2=0.1),
    "adagrad": jaxfused.adagrad(0.1),
    "amsgrad": jaxfused.amsgrad(0.1),
    "lamb": jaxfused.lamb(0.1),
    "adan": jaxfused.adan(0.1),
    "lion": jaxfused.lion(0.1),
    "muon": jaxfused.muon(SCHEDULE),
    "muon_beside_adam": jaxfused.muon(
        0.1,
        "dion",
        weight_decay_mask=lambda tree: jax.tree.map(lambda _: True, tree),
        muon_weight_dimension_numbers=dict.fromkeys(PARAMS) | {"float32": MuonDimensionNumbers()},
    ),
    "rmsprop": jaxfused.rmsprop(0.1),
    "rmsprop_corrected": jaxfused.rmsprop(0.1, bias_correction=True),
    "rmsprop_centered_momentum": jaxfused.rmsprop(0.1, centered=True, momentum=0.9),
    "rmsprop_centered_corrected": jaxfused.rmsprop(0.1, centered=True, bias_correction=True),
    "guard": jaxfused.skip_nonfinite(clip_adamw(), loss_scale=jaxfused.DynamicScale(4.0, 3)),
}


def advance(tx, state, steps):
    for _ in range(steps):
        state = jax.jit(optax_step(tx))(PARAMS, state, GRADS)[1]
    return state


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_saved_state_opens_whole_and_goes_on(name):
    tx, saved = LAYOUTS[name], (FIXTURES / f"{name}.msgpack").read_bytes()
    state = serialization.from_bytes(tx.init(PARAMS), saved)
    assert ref.types(state) == ref.types(tx.init(PARAMS))
    assert len(jax.tree.leaves(state)) == len(jax.tree.leaves(serialization.msgpack_restore(saved)))
    ref.assert_close(advance(tx, state, 1), advance(tx, tx.init(PARAMS), 3))


# Each file holds parameters and state after two steps, and their values in float32.
FORMATS = {
    "master_32": jaxfused.master_weights(jaxfused.adamw(0.01)),
    "master_24_int8": smallest(jaxfused.adamw(0.01)),
    "rounded_bfloat16": jaxfused.stochastic_rounding(
        jaxfused.compact(jaxfused.adamw(0.01), moments="bfloat16")
    ),
}


def two_steps(name):
    shapes, dtypes = [(2, 3), (5,), (3,)], ["bfloat16", "float32", "float16"]
    if name == "rounded_bfloat16":
        dtypes[2] = "bfloat16"
    if name == "master_24_int8":
        shapes, dtypes = [*shapes, (64, 64), (512, 8), (683, 6)], dtypes + ["bfloat16"] * 3
    params, gradients = ref.problem(shapes, dtypes, steps=2)
    return ref.with_optax(FORMATS[name], params, gradients)


def some_values(carry):
    return [x.ravel()[::97] for x in jax.tree.leaves(jaxfused.from_compact(*carry))]


@pytest.mark.parametrize("name", FORMATS)
def test_a_saved_format_opens_whole_and_means_the_same(name):
    today, saved = two_steps(name), (FIXTURES / f"{name}.msgpack").read_bytes()
    carry, values = serialization.from_bytes((today, some_values(today)), saved)
    assert ref.types(carry) == ref.types(today)
    stored = serialization.msgpack_restore(saved)["0"]
    assert len(jax.tree.leaves(carry)) == len(jax.tree.leaves(stored))
    ref.assert_same_bits(some_values(carry), values)
    steps = (jax.jit(optax_step(FORMATS[name]))(*x, today[0])[0] for x in (carry, today))
    ref.assert_close(*steps)


@pytest.mark.parametrize("libraries", [(optax, jaxfused), (jaxfused, optax)])
def test_a_checkpoint_passes_between_optax_and_jaxfused(libraries):
    first, second = (x.adamw(SCHEDULE, mask=lambda t: dict.fromkeys(t, True)) for x in libraries)
    params, gradients = ref.problem([(5,), (2, 3)], steps=2)
    params, state = ref.with_optax(first, params, gradients[:1])
    state = serialization.from_bytes(second.init(params), serialization.to_bytes(state))
    expected = ref.with_optax(first, *ref.problem([(5,), (2, 3)], steps=2))
    ref.assert_close(optax_step(second)(params, state, gradients[1]), expected)
