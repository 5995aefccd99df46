"""Muon's default, compiled for one GPU and for eight."""

import functools
import re

import jax
import optax
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxfused
from jaxfused.bench import llama, workloads
from tests.support.backends import optax_step
from tests.support.compile_only import compile_for, placed

SHAPE = 1920, 2048
# Each leaf's shape and spec, and the collectives that move matrices.
LAYOUTS = {
    "fsdp": ([(SHAPE, P(("data", "model")))] * 8, ["all-to-all"] * 2),
    "tensor, few": ([(SHAPE, P("model")), (SHAPE, P(None, "model"))] * 2, ["all-to-all"] * 2),
    "replicated": ([((8, *SHAPE), P())], ["all-gather"]),
    "by layer": ([((8, *SHAPE), P(("data", "model")))], []),
}


def lower(devices, name):
    mesh, (shapes, specs) = Mesh(devices, "x"), zip(*LAYOUTS[name][0], strict=True)
    mesh = Mesh(mesh.devices.reshape(4, 2), ("data", "model"))
    numbers = [optax.contrib.MuonDimensionNumbers(-2, -1)] * len(shapes)
    tx = jaxfused.muon(0.1, ns_steps=2, muon_weight_dimension_numbers=numbers)

    def place(path, x):
        spec = specs[path[-1].idx] if x.ndim > 1 else P()
        return x.update(sharding=NamedSharding(mesh, spec))

    params = [jax.ShapeDtypeStruct(shape, "float32") for shape in shapes]
    types = jax.tree.map_with_path(place, (params, jax.eval_shape(tx.init, params), params))
    return jax.jit(optax_step(tx), donate_argnums=(0, 1)).lower(*types)


@pytest.mark.parametrize("name", LAYOUTS)
def test_eight_gpus_run_the_products_kernel_between_two_collectives(name):
    compiled = compile_for("sm_90", lower, name, count=8)
    assert compiled.report.symmetric_products == 6 and not compiled.warnings
    found = re.findall(
        r"= .*? (all-to-all|all-gather|collective-permute)(?:-start)?\(", compiled.text
    )
    assert found == LAYOUTS[name][1]


def lower_alone(devices):
    tx, params = jaxfused.muon(0.1, ns_steps=2), jax.ShapeDtypeStruct((256, 256), "float32")
    types = placed((params, jax.eval_shape(tx.init, params), params), devices)
    return jax.jit(optax_step(tx)).lower(*types)


@pytest.mark.parametrize(("card", "is_narrow"), [("sm_75", False), ("sm_80", True)])
def test_a_card_whose_float32_products_are_exact_keeps_them(card, is_narrow):
    assert (" f16[" in compile_for(card, lower_alone).text) == is_narrow


def lower_scanned(devices, library):
    model = llama.Llama(layers=8, vocabulary=1024, tokens=64, dtype="float32", scanned=True)
    tx = workloads.muon_on_layers(workloads.LIBRARIES[library])
    step = jax.jit(functools.partial(llama.step, tx), donate_argnums=0)
    return step.lower(*placed(model.types(tx), devices))


def test_a_scanned_model_needs_no_more_memory_than_under_optax():
    ours, theirs = (compile_for("sm_90", lower_scanned, x) for x in ("jaxfused", "optax"))
    assert not ours.warnings and ours.temporary_bytes <= theirs.temporary_bytes
