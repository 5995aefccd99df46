import re
import types
import warnings

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import PartitionSpec as P

import jaxfused
from jaxfused.pallas import devices, probe
from jaxfused.pallas.multi_tensor import reference, tiling
from jaxfused.pallas.multi_tensor.program import Extent, Grid
from tests.support import meshes
from tests.support import references as ref
from tests.support.backends import kernel_aliases, lower_for_cuda, optax_step
from tests.support.optimizers import clip_adamw


def wrong_store(program, grid, scalars, arrays):
    return [list(arrays[0])], reference.run(program, grid, scalars, arrays)[1]


def wrong_sum(program, grid, scalars, arrays):
    stored, partials = reference.run(program, grid, scalars, arrays)
    return stored, [partials[0][..., 1:]]


def crash(program, grid, scalars, arrays):
    raise RuntimeError("no kernel image")


def test_only_a_right_answer_passes():
    cpu = jax.devices("cpu")[0]
    assert probe.try_launch(reference.run, cpu) is None
    assert "wrong result" in probe.try_launch(wrong_store, cpu)
    assert "wrong result" in probe.try_launch(wrong_sum, cpu)
    assert "no kernel image" in probe.try_launch(crash, cpu)


def buffers(fn, *args):
    """The most that one kernel of the program is passed, not counting a buffer's second use."""
    text = lower_for_cuda(jax.jit(fn), *args).as_text()
    calls = re.findall(r"%\w+(?::(\d+))? = \S+ @mosaic_gpu_v2\((.*?)\)(.*)", text)
    return max(
        int(results or 1) + operands.count("%") - rest.count("#stablehlo.output_operand_alias")
        for results, operands, rest in calls
    )


def test_the_probe_passes_as_many_buffers_as_the_widest_launch():
    leaves = [jax.ShapeDtypeStruct((2,), "float32")] * tiling.MAX_BUFFERS
    widest = buffers(jaxfused.global_norm, leaves)
    grid, operands = Grid(1, (Extent(1, 3),) * 2), ([jnp.ones((1, 2))], [[jnp.ones(3)] * 2] * 2)
    probed = buffers(lambda *args: probe.widest_launch(probe._PROGRAM, grid, *args), *operands)
    assert probed >= widest > tiling.MAX_BUFFERS


@pytest.mark.parametrize(
    ("capability", "cure"),
    [("7.5", "Ampere"), ("8.0", "JAX 0.11" if jax.__version_info__ < (0, 11) else "widest_launch")],
)
def test_the_widest_launch_is_tried_unless_it_would_abort(monkeypatch, capability, cure):
    card = types.SimpleNamespace(compute_capability=capability, device_kind="a card")
    monkeypatch.setattr(devices, "gpus", lambda: [card])
    monkeypatch.setattr(probe, "try_launch", lambda run, _: f"{run.__name__} was tried")
    assert cure in probe.failure.__wrapped__()


def test_the_probe_runs_whatever_the_program_that_asks_is_inside(monkeypatch):
    verdicts = []

    def asking(x):
        with jax.transfer_guard("disallow_explicit"), jax.no_tracing():
            verdicts.append(probe._first_failure(lambda x: probe.try_launch(reference.run, x)))
        return x + jax.lax.axis_index("x")

    monkeypatch.setattr(devices, "gpus", lambda: jax.devices("cpu")[1:2])
    with jax.set_mesh(meshes.line()):
        got = jax.jit(jax.shard_map(asking, in_specs=P("x"), out_specs=P("x")))(jnp.zeros(8, int))
    assert verdicts == [None] and got.tolist() == list(range(8))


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
