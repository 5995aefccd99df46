"""The self-check of the tricks with `jit`'s tracers."""

import warnings

import optax

import jaxfused
from jaxfused.internals import tracers
from tests.support import references as ref
from tests.support.backends import by_step

PARAMS, (GRADS,) = ref.problem([(5, 7), (300,)], steps=1)


def arguments(tx):
    return PARAMS, tx.init(PARAMS), GRADS


def test_the_self_check_passes():
    assert tracers.can_be_followed()


def test_if_the_self_check_fails_update_takes_xla_and_step_the_kernels(emulated, monkeypatch):
    monkeypatch.delattr(tracers.pe, "DynamicJaxprTracer")
    tracers.can_be_followed.cache_clear()
    tx = jaxfused.adam(0.1)
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            updated = emulated.train(tx, PARAMS, [GRADS], launches=0)
            stepped = emulated.run(by_step(tx), *arguments(tx), launches=1)
    finally:
        tracers.can_be_followed.cache_clear()
    assert ["cannot follow" in str(w.message) for w in caught] == [True]
    expected = ref.with_optax(optax.adam(0.1), PARAMS, [GRADS])
    ref.assert_close((updated, stepped), (expected, expected))
