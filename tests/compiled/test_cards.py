"""The main steps, compiled for each card. `docs/cards.md` says which must hold kernels."""

import re

import jax
import jax.numpy as jnp
import optax
import pytest

import jaxfused
from jaxfused.pallas import probe
from jaxfused.pallas.multi_tensor import ops
from jaxfused.pallas.multi_tensor.program import Extent, Grid
from tests.pallas.multi_tensor import test_ops
from tests.support import hlo
from tests.support.backends import lower_for_cuda, optax_step
from tests.support.compile_only import CARDS, compile_for, compile_lowered, placed
from tests.support.formats import smallest
from tests.support.optimizers import clip_adamw
from tests.support.pages import ROOT

SMALL = [(64, 256), (1000, 32), (128,)]
# The optimizer, and its leaves' shapes and dtype.
STEPS = {
    "clip_adamw": (clip_adamw, SMALL, "float32"),
    "forced": (lambda: clip_adamw("pallas"), SMALL, "float32"),
    "guarded": (lambda: jaxfused.skip_nonfinite(clip_adamw(), loss_scale=8.0), SMALL, "float16"),
    "lamb": (lambda: jaxfused.lamb(0.1), SMALL, "bfloat16"),
    "five_bytes": (lambda: smallest(jaxfused.adamw(0.1)), SMALL[:2], "bfloat16"),
    "adafactor": (
        lambda: jaxfused.fuse(optax.adafactor(0.1, min_dim_size_to_factor=8)),
        [(2, 64, 256), (2, 30, 50)],
        "float32",
    ),
    "muon": (lambda: jaxfused.muon(0.1, ns_steps=2), [(3840, 1920)], "bfloat16"),
}
MAIN = [name for name in STEPS if name != "forced"]


def documented():
    """For each card, its cells in the table of `docs/cards.md`, by the name of their column."""
    lines = (ROOT / "docs" / "cards.md").read_text().splitlines()
    header, *rows = (re.split(r" ?\| ?", x)[1:-1] for x in lines if re.match(r"\| (Card|sm_)", x))
    return {row[0]: dict(zip(header, row, strict=True)) for row in rows}


def has_kernels(card):
    return documented()[card]["JAX {}.{}".format(*jax.__version_info__)] != "not used"


def step_and_types(name):
    make, shapes, dtype = STEPS[name]
    tx, params = make(), [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]
    step = jax.jit(optax_step(tx), donate_argnums=(0, 1))
    return step, (params, jax.eval_shape(tx.init, params), params)


def lower_step(devices, name):
    step, types = step_and_types(name)
    return step.lower(*placed(types, devices))


def test_the_table_has_each_card_and_claims_a_run_only_where_there_was_one():
    table = documented()
    assert list(table) == list(CARDS)
    cells = {(card, x): row[x] for card, row in table.items() for x in row if x.startswith("JAX")}
    assert set(cells.values()) == {"run", "compiled", "not used"}
    assert [key for key, cell in cells.items() if cell == "run"] == [("sm_90", "JAX 0.11")]


@pytest.fixture(scope="module", params=list(filter(has_kernels, CARDS)))
def card(request):
    """Each card that takes the kernels. Its scope keeps a card's tests together, in one process."""
    return request.param


@pytest.mark.parametrize("name", MAIN)
def test_a_step_compiles_to_kernels_that_work_in_place(card, name):
    compiled = compile_for(card, lower_step, name)
    launches, products = compiled.report.launches, compiled.report.symmetric_products
    assert launches and compiled.kernels == len(launches) + products
    assert products == 6 * (name == "muon" and card == "sm_90")
    assert not compiled.warnings and not compiled.copied_arrays


@pytest.mark.parametrize("old", [card for card in CARDS if not has_kernels(card)])
def test_a_card_that_is_too_old_takes_xla_and_is_told_why(old):
    cure = "an Ampere card or later" if old == "sm_75" else "Install JAX 0.11"
    compiled = compile_for(old, lower_step, "clip_adamw")
    assert not compiled.kernels and [cure in x for x in compiled.warnings] == [True]
    with pytest.raises(ValueError, match=f"implementation='pallas'.*{cure}"):
        compile_for(old, lower_step, "forced")


def lower_operations(devices):
    def fn(operands):
        each = {"f": test_ops.on_floats, "V": test_ops.on_floats}  # bfloat16 is of kind "V".
        return [each.get(x.dtype.kind, test_ops.on_integers)(x, y) for x, y in operands]

    with jax.enable_x64():
        types = [[jax.ShapeDtypeStruct((9,), x)] * 2 for x in sorted(ops.NUMBERS, key=str)]
        return jax.jit(jaxfused.fuse_fn(fn, implementation="pallas")).lower(placed(types, devices))


def test_every_operation_compiles_for_the_oldest_card():
    oldest = next(filter(has_kernels, CARDS))
    assert compile_for(oldest, lower_operations).kernels == len(ops.NUMBERS)


def lower_probe(devices):
    grid = Grid(1, (Extent(1, 3), Extent(1, 9)))
    types = placed(([jnp.ones((1, 2))], [[jnp.ones(3), jnp.ones(9)]] * 2), devices)
    return jax.jit(lambda *args: probe.widest_launch(probe._PROGRAM, grid, *args)).lower(*types)


def test_the_probe_compiles_wherever_it_is_tried(card):
    assert compile_for(card, lower_probe).kernels == 1


def load_export(devices, name, is_placed):
    """Exports a step for arrays that are on the devices, or nowhere, and calls it there."""
    step, types = step_and_types(name)
    there = placed(types, devices)
    exported = jax.export.export(step, platforms=["cuda"])(*there if is_placed else types)
    return jax.jit(exported.call).lower(*there)


@pytest.mark.parametrize("name", ["clip_adamw", "muon"])
def test_an_export_from_a_cpu_loads_on_an_a100(name):
    compiled = compile_for("sm_80", load_export, name, False)
    assert bool(compiled.kernels) == has_kernels("sm_80")
    assert ["Install JAX 0.11" in x for x in compiled.warnings] == [True] * (not compiled.kernels)


def test_an_export_for_a_hopper_holds_nothing_that_only_a_hopper_can_run():
    own = compile_for("sm_90", lower_step, "muon").report
    exported = compile_for("sm_90", load_export, "muon", True)
    assert own.symmetric_products
    assert exported.kernels == len(own.launches) * has_kernels("sm_80")


@pytest.mark.parametrize("name", ["clip_adamw", "guarded", "five_bytes"])
def test_eight_gpus_each_work_in_place_on_their_shards(name):
    alone, eight = (compile_for("sm_90", lower_step, name, count=n) for n in (1, 8))
    assert eight.kernels == alone.kernels and not eight.warnings and not eight.copied_arrays
    found = re.findall(r" (all-\w+|collective-permute|reduce-scatter)(?:-start)?\(", eight.text)
    assert found == ["all-reduce"] * (name != "five_bytes")


def lower_large(devices):
    tx = clip_adamw()
    params = [jax.ShapeDtypeStruct((4096, 4096), "float32")] * 4
    types = placed((params, jax.eval_shape(tx.init, params), params), devices)
    return jax.jit(optax_step(tx), donate_argnums=(0, 1)).lower(*types)


@pytest.mark.parametrize("count", [1, 8])
def test_a_step_on_256_mb_of_parameters_has_under_1_mb_of_temporaries(count):
    compiled = compile_for("sm_90", lower_large, count=count)
    assert compiled.kernels == 2 and compiled.temporary_bytes < 2**20


def test_a_copy_would_be_counted():
    swap = jax.jit(lambda x, y: (y, x + y), donate_argnums=(0, 1))
    assert hlo.copied_arrays(compile_lowered("sm_90", lower_for_cuda(swap, *jnp.ones((2, 9)))))
