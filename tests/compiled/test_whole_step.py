"""optax's step under `fuse_fn`, compiled beside the same step without it and with changed names."""

import functools

import jax
import optax
import pytest

import jaxfused
from jaxfused.bench import llama, workloads
from tests.support import steps
from tests.support.compile_only import compile_for, placed

MODEL = llama.Llama(layers=2, vocabulary=1024, tokens=64, dtype="float32")


def lower_llama(devices, library, is_wrapped):
    tx = workloads.plain_adamw(workloads.LIBRARIES[library])
    step = functools.partial(llama.step, tx)
    step = jaxfused.fuse_fn(step) if is_wrapped else step
    return jax.jit(step, donate_argnums=0).lower(*placed(MODEL.types(tx), devices))


@pytest.mark.parametrize("count", [1, 8])
def test_a_llama_has_the_launches_and_the_memory_of_changed_names(count):
    ours, by_names = (
        compile_for("sm_90", lower_llama, *way, count=count)
        for way in (("optax", True), ("jaxfused", False))
    )
    assert ours.kernels and not ours.warnings and not ours.report.not_fused
    moved = [sum(x.bytes_moved for x in own.report.launches) for own in (ours, by_names)]
    assert moved[0] == moved[1]
    assert ours.report.updated == optax.tree.size(MODEL.types(optax.identity())[0][0])
    assert ours.copied_arrays <= by_names.copied_arrays
    assert ours.temporary_bytes <= 1.01 * by_names.temporary_bytes


def lower_shape(devices, name, is_wrapped):
    step, carry, *_ = steps.SHAPES[name]()
    step = jaxfused.fuse_fn(step) if is_wrapped else step
    return jax.jit(step, donate_argnums=0).lower(*placed((carry, steps.batch()), devices))


@pytest.mark.parametrize(
    "name", ["every_other_step", "average_and_target", "in_a_while_loop", "two_steps_unrolled"]
)
def test_the_state_is_copied_no_more_than_under_optax(name):
    if name == "every_other_step" and jax.__version_info__ < (0, 11):
        pytest.skip("that XLA copies the state around a `cond` with a kernel")
    ours, theirs = (compile_for("sm_90", lower_shape, name, x) for x in (True, False))
    assert ours.kernels == steps.SHAPES[name]().launches
    assert ours.copied_arrays <= theirs.copied_arrays
