"""Outside `jit` a built-in optimizer is traced once, and that never gives a stale result."""

import functools
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxfused
from jaxfused.transforms.common import leafwise
from tests.support import references as ref

pytestmark = pytest.mark.usefixtures("standard_promotion")


def updates_of(tx, grads, params):
    return tx.update(grads, tx.init(params), params)[0]


@pytest.mark.parametrize(
    "rate",
    [
        0.1,
        optax.warmup_cosine_decay_schedule(0.1, 0.2, 2, 9),
        optax.exponential_decay(0.1, 2, 0.5),
        optax.warmup_exponential_decay_schedule(0.1, 0.2, 2, 9, 0.5, end_value=0.01),
    ],
)
def test_equal_calls_are_traced_once(monkeypatch, rate):
    traces, rates = [], leafwise.rates
    monkeypatch.setattr(leafwise, "rates", lambda **decays: traces.append(1) or rates(**decays))
    tx, theirs = jaxfused.adamw(rate), optax.adamw(rate)
    for x in jnp.array([[1.0, 2.0], [3.0, -4.0], [-5.0, 6.0]]):
        ref.assert_close(updates_of(tx, x, 2 * x), updates_of(theirs, x, 2 * x))
    assert len(traces) == 1


def test_each_kind_of_argument_gets_its_own_trace():
    ours, theirs = (
        optax.chain(library.clip_by_global_norm(1.0), library.adamw(0.1, eps=1.0, weight_decay=0.5))
        for library in (jaxfused, optax)
    )
    x, y = jnp.array([3.0, -4.0]), jnp.array([1.0, 2.0])
    calls = [([x, x], [x, x]), ([x, y], [y, x]), ([x, y], [x, y]), ({"a": x}, {"a": y})]
    calls += [({"b": x}, {"b": y}), *((jnp.ones(n), jnp.arange(float(n))) for n in range(2, 9))]
    for grads, params in calls + calls[:3]:
        ref.assert_close(updates_of(ours, grads, params), updates_of(theirs, grads, params))
    narrow = x.astype("bfloat16")
    assert updates_of(ours, narrow, narrow).dtype == "bfloat16"


@pytest.mark.parametrize(
    "changing", ["schedule", "wrapped", "joined", "list", "tuple", "array", "mask"]
)
def test_what_can_change_is_read_at_each_call(changing):
    rate, mask = np.array(1.0, "float32"), {"w": True}
    one, zero = map(optax.linear_schedule, (1.0, 0.0), (1.0, 0.0), (9, 9))
    schedules = [one, zero]

    class Schedule(tuple):
        def __call__(self, _):
            return float(rate)

    given = {
        "schedule": lambda _: float(rate),
        "wrapped": functools.wraps(one)(lambda _: float(rate)),
        "joined": optax.join_schedules([lambda _: float(rate), zero], [5]),
        "list": optax.join_schedules(schedules, [5]),
        "tuple": Schedule(),
        "array": rate,
        "mask": 1.0,
    }[changing]
    tx = jaxfused.adamw(1.0, weight_decay=given, mask=mask if changing == "mask" else None)
    grads, params = {"w": jnp.zeros(2)}, {"w": jnp.ones(2)}
    assert updates_of(tx, grads, params)["w"].tolist() == [-1, -1]
    rate[...], mask["w"], schedules[0] = 0, False, zero
    assert updates_of(tx, grads, params)["w"].tolist() == [0, 0]


def test_a_trace_holds_no_argument_and_goes_with_its_optimizer():
    tx, x = optax.chain(jaxfused.clip_by_global_norm(1.0), jaxfused.adam(0.1)), jnp.ones(17)
    updates_of(tx, x, x)
    array, x = weakref.ref(x), None
    gc.collect()
    assert array() is None

    def count():
        gc.collect()
        return sum(type(x).__name__ == "Jaxpr" for x in gc.get_objects())

    for rate in 0.2, 0.3, 0.4:
        updates_of(jaxfused.adam(rate), jnp.ones(17), jnp.ones(17))
    settled = count()
    for rate in 0.5, 0.6, 0.7:
        updates_of(jaxfused.adam(rate), jnp.ones(17), jnp.ones(17))
    assert 0 < count() <= settled


def test_a_setting_that_changes_the_trace_is_followed():
    tx, x = jaxfused.sgd(0.1), jnp.ones(2)
    updates_of(tx, x, x)
    with jax.enable_x64():
        wide = jnp.ones(2, "float64")
        assert updates_of(tx, wide, wide).tolist() == [-0.1, -0.1]


def test_a_used_optimizer_can_be_sent_to_another_process():
    cloudpickle = pytest.importorskip("cloudpickle")
    tx, x = optax.chain(jaxfused.clip_by_global_norm(1.0), jaxfused.adam(0.1)), jnp.ones(2)
    expected = updates_of(tx, x, x)
    ref.assert_same_bits(updates_of(cloudpickle.loads(cloudpickle.dumps(tx)), x, x), expected)
