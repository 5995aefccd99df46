import warnings

import jax
import pytest

import jaxfused
from jaxfused.pallas import emulation, probe
from tests.support import references as ref
from tests.support.backends import kernel_aliases, lower_for_cuda, optax_step
from tests.support.optimizers import clip_adamw


def wrong_store(program, scalars, arrays):
    return [list(arrays[0])], emulation.run(program, scalars, arrays)[1]


def wrong_sum(program, scalars, arrays):
    stored, partials = emulation.run(program, scalars, arrays)
    return stored, [partials[0][:, 1:]]


def crash(program, scalars, arrays):
    raise RuntimeError("no kernel image")


def test_only_a_right_answer_passes():
    cpu = jax.devices("cpu")[0]
    assert probe.try_launch(emulation.run, cpu) is None
    assert "wrong result" in probe.try_launch(wrong_store, cpu)
    assert "wrong result" in probe.try_launch(wrong_sum, cpu)
    assert "no kernel image" in probe.try_launch(crash, cpu)


@pytest.fixture
def failing_card(monkeypatch):
    monkeypatch.setattr(probe, "failure", lambda: "a probe launch gave a wrong result")


def test_a_card_that_fails_warns_once_or_raises_if_forced(failing_card):
    params = ref.draw([(9,)])
    args = params, clip_adamw().init(params), params
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert not kernel_aliases(lower_for_cuda(jax.jit(optax_step(clip_adamw())), *args))
    assert [(w.category, "probe" in str(w.message)) for w in caught] == [
        (jaxfused.NotFusedWarning, True)
    ]
    with pytest.raises(ValueError, match="probe"):
        lower_for_cuda(jax.jit(optax_step(clip_adamw("pallas"))), *args)


@pytest.mark.gpu
def test_this_card_passes():
    assert probe.failure() is None


@pytest.mark.gpu
def test_a_card_that_fails_has_the_same_results(failing_card):
    params, (grads,) = ref.problem([(3000,), (7,)], steps=1)
    with pytest.warns(jaxfused.NotFusedWarning, match="probe"):
        got = jax.jit(optax_step(clip_adamw()))(params, clip_adamw().init(params), grads)
    ref.assert_close(got, ref.with_optax(ref.optax_clip_adamw(), params, [grads]))
