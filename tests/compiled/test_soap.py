"""SOAP, compiled for one GPU and for eight."""

import re
from unittest import mock

import jax

import jaxfused
from jaxfused.fusion.matrices import rounds
from jaxfused.fusion.planning import cuts
from tests.support.backends import optax_step
from tests.support.compile_only import compile_for, placed

SIDE, BATCH = 1024, 4
BATCH_BYTES = BATCH * 4 * SIDE**2


def lower(devices, leaves, guarded):
    tx = jaxfused.skip_nonfinite(jaxfused.soap()) if guarded else jaxfused.soap()
    params = [jax.ShapeDtypeStruct((SIDE, SIDE), "float32")] * leaves
    types = placed((params, jax.eval_shape(tx.init, params), params), devices)
    with (
        mock.patch.object(rounds, "_AT_ONCE_BYTES", BATCH_BYTES * min(len(devices), 2)),
        mock.patch.object(cuts, "MOST_WAITING_BYTES", BATCH_BYTES // 8),
    ):
        return jax.jit(optax_step(tx), donate_argnums=(0, 1)).lower(*types)


def test_the_state_stays_in_place_under_the_guard_and_batches_take_turns():
    compiled = compile_for("sm_90", lower, 3 * BATCH, True)
    assert compiled.report.symmetric_products == 2 and not compiled.warnings
    assert not re.search(rf"f32\[{SIDE},{SIDE}\]\S* copy\(", compiled.text)
    # The guard unscales the gradients, which are not donated.
    assert compiled.temporary_bytes < (3 + 7.5) * BATCH_BYTES


def test_temporary_memory_is_less_than_the_gradients():
    assert compile_for("sm_90", lower, 8 * BATCH, False).temporary_bytes < 7.5 * BATCH_BYTES


def test_eight_gpus_gather_no_matrix():
    compiled = compile_for("sm_90", lower, 8 * BATCH, False, count=8)
    assert compiled.report.symmetric_products == 2 and not compiled.warnings
    assert not re.search(r"= .*f\d\d\[.* all-gather(-start)?\(", compiled.text)
    assert not re.search(rf"f32\[{SIDE // 8},{SIDE}\]\S* copy\(", compiled.text)
