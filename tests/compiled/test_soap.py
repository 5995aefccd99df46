"""SOAP, compiled for one GPU and for eight."""

import re

import jax
import pytest

import jaxfused
from tests.support.backends import optax_step
from tests.support.compile_only import compile_for, placed


def lower(devices, guarded):
    tx = jaxfused.skip_nonfinite(jaxfused.soap()) if guarded else jaxfused.soap()
    params = [jax.ShapeDtypeStruct((1024, 1024), "float32")] * 4 * len(devices)
    types = placed((params, jax.eval_shape(tx.init, params), params), devices)
    return jax.jit(optax_step(tx), donate_argnums=(0, 1)).lower(*types)


@pytest.mark.parametrize(("count", "guarded"), [(1, True), (8, False)])
def test_the_state_is_never_copied_or_gathered(count, guarded):
    compiled = compile_for("sm_90", lower, guarded, count=count)
    assert compiled.report.symmetric_products == 2 and not compiled.warnings
    assert not re.search(
        rf"f32\[{1024 // count},1024\]\S* copy\(|= .*f\d\d\[.* all-gather(-start)?\(", compiled.text
    )
    written = sum(x.elements * x.in_place for x in compiled.report.launches)
    assert written >= 5 * 4 * 1024**2  # The parameters, two moments and two statistics.
