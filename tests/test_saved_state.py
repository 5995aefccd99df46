"""State saved by earlier releases still opens. Add a file for a new layout; never change one."""

import pathlib
import pickle
import shutil

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import serialization
from optax.contrib import MuonDimensionNumbers

import jaxfused
from tests.support import references as ref
from tests.support import soap
from tests.support.backends import optax_step
from tests.support.formats import smallest
from tests.support.optimizers import OPTIMIZERS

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
    "muon_polar_express": jaxfused.muon(0.1, "polar_express"),
    "scale_by_muon": jaxfused.scale_by_muon(),
    "normuon": jaxfused.normuon(SCHEDULE),
    "rmsprop": jaxfused.rmsprop(0.1),
    "rmsprop_corrected": jaxfused.rmsprop(0.1, bias_correction=True),
    "rmsprop_centered_momentum": jaxfused.rmsprop(0.1, centered=True, momentum=0.9),
    "rmsprop_centered_corrected": jaxfused.rmsprop(0.1, centered=True, bias_correction=True),
    "average_weights": jaxfused.average_weights(jaxfused.adamw(0.1), 0.9),
    "guard": jaxfused.skip_nonfinite(clip_adamw(), loss_scale=jaxfused.DynamicScale(4.0, 3)),
}


def advance(tx, state, steps):
    for _ in range(steps):
        state = jax.jit(optax_step(tx))(PARAMS, state, GRADS)[1]
    return state


def test_every_optimizer_has_a_saved_state():
    missing = set(OPTIMIZERS) - {layout.split("_")[0] for layout in LAYOUTS} - {"soap"}
    assert not missing, f"Add {missing} to LAYOUTS."


WIDENED = ["adagrad"]  # Their bfloat16 state in format 1 is float32 in format 2.


@pytest.mark.parametrize("file", [*LAYOUTS, *(f"{name}_format_2" for name in WIDENED)])
def test_a_saved_state_opens_whole_and_goes_on(file):
    tx, path = LAYOUTS[file.removesuffix("_format_2")], FIXTURES / f"{file}.msgpack"
    if not path.exists():
        path.write_bytes(serialization.to_bytes(advance(tx, tx.init(PARAMS), 2)))
        pytest.fail(f"{path} was missing, and has been written. Commit it if its layout is new.")
    saved = path.read_bytes()
    state = serialization.from_bytes(tx.init(PARAMS), saved)
    if file in WIDENED:
        ref.assert_close(advance(tx, state, 1), advance(tx, tx.init(PARAMS), 3), 1e-2)
        state = jaxfused.upgrade(
            lambda like: serialization.from_bytes(like, saved), tx.init(PARAMS)
        )
    assert ref.types(state) == ref.types(tx.init(PARAMS))
    assert len(jax.tree.leaves(state)) == len(jax.tree.leaves(serialization.msgpack_restore(saved)))
    tolerance = 1e-2 if file in WIDENED else None
    ref.assert_close(advance(tx, state, 1), advance(tx, tx.init(PARAMS), 3), tolerance)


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


# Each `format_` file holds parameters and state after one step from ONES, with gradients of 0.5.
MIXED = optax.partition(
    {
        "a": smallest(jaxfused.adam(0.01)),
        "b": jaxfused.master_weights(jaxfused.compact(jaxfused.adam(0.01), moments="bfloat16")),
        "c": jaxfused.adagrad(0.01),
    },
    {name: name for name in "abc"},
)
ONES = {k: jnp.ones((64, 64) if k == "a" else 3, "bfloat16") for k in "abc"}


def read(library, number, folder, like):
    path = FIXTURES / f"format_{number}.{library}"
    if library == "pickle":
        return pickle.loads(path.read_bytes())
    if library == "eqx":

        def in_any_dtype(file, x):
            return eqx.default_deserialise_filter_spec(file, x).astype(x.dtype)

        options = {"filter_spec": in_any_dtype} if number == 1 else {}
        return eqx.tree_deserialise_leaves(path, like, **options)
    shutil.unpack_archive(path, folder / "saved")
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(folder / "saved", like)


@pytest.mark.parametrize("library", ["orbax.zip", "eqx", "pickle"])
@pytest.mark.parametrize("number", [1, 2])
def test_each_format_opens_with_each_library(library, number, tmp_path):
    like = ONES, MIXED.init(ONES)
    if number == 1:
        carry = jaxfused.upgrade(lambda old: read(library, 1, tmp_path, old), like)
    else:
        carry = read(library, 2, tmp_path, like)
    assert ref.types(carry) == ref.types(like)
    saved = jax.tree.leaves(read("pickle", number, tmp_path, None))
    for got, expected in zip(jax.tree.leaves(carry), saved, strict=True):
        np.testing.assert_array_equal(got, expected)
    weights, state = jaxfused.from_compact(*optax_step(MIXED)(*carry, optax.tree.scale(0.5, ONES)))
    np.testing.assert_allclose([weights["a"].mean(), weights["b"].mean()], 0.98, rtol=1e-3)
    np.testing.assert_allclose(optax.tree.get(state, "sum_of_squares")["c"], 0.6, rtol=1e-2)


def test_a_pickle_of_normuons_state_finds_its_class():
    tx, state = LAYOUTS["normuon"], pickle.loads((FIXTURES / "normuon.pickle").read_bytes())
    ref.assert_close(advance(tx, state, 1), advance(tx, tx.init(PARAMS), 3))


@pytest.mark.parametrize("library", ["msgpack", "pickle"])
def test_soaps_state_opens_whole_and_goes_on_with_its_refresh(library):
    """It was saved after three steps. The signs in a basis are free, so updates are compared."""
    (params, gradients, expected), vector = soap.problem([(4, 4)]), {"b": jnp.zeros(3)}
    tx, saved = jaxfused.soap(1.0, **soap.OPTIONS), (FIXTURES / f"soap.{library}").read_bytes()
    like = params | vector, tx.init(params | vector)
    carry = pickle.loads(saved) if library == "pickle" else serialization.from_bytes(like, saved)
    assert ref.types(carry) == ref.types(like)
    step = jax.jit(optax_step(tx))
    for grads in gradients[3:]:
        carry = step(*carry, grads | vector)
    ref.assert_close(carry[0], expected | vector, 2e-3)


def test_format_1_needs_no_upgrade_to_go_on_from_a_pickle():
    carry = read("pickle", 1, None, None)
    new = jax.jit(optax_step(MIXED))(*carry, optax.tree.scale(0.5, ONES))
    assert ref.types(new) == ref.types(carry)
    np.testing.assert_allclose(jaxfused.from_compact(*new)[0]["b"], 0.98, rtol=1e-3)


def test_an_upgrade_that_would_lose_a_leaf_is_refused():
    with pytest.raises(ValueError, match=r"`like\['b'\]` is missing from the checkpoint"):
        jaxfused.upgrade(lambda like: like | {"b": None}, ONES)
    with pytest.raises(TypeError, match="`restore` must be a function"):
        jaxfused.upgrade(ONES, ONES)


@pytest.mark.parametrize("libraries", [(optax, jaxfused), (jaxfused, optax)])
def test_a_checkpoint_passes_between_optax_and_jaxfused(libraries):
    first, second = (x.adamw(SCHEDULE, mask=lambda t: dict.fromkeys(t, True)) for x in libraries)
    params, gradients = ref.problem([(5,), (2, 3)], steps=2)
    params, state = ref.with_optax(first, params, gradients[:1])
    state = serialization.from_bytes(second.init(params), serialization.to_bytes(state))
    expected = ref.with_optax(first, *ref.problem([(5,), (2, 3)], steps=2))
    ref.assert_close(optax_step(second)(params, state, gradients[1]), expected)
