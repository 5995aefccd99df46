"""Muon on several devices: its values, each device's share of the work, and what travels."""

import contextlib
import math
import re

import jax
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from optax.contrib import MuonDimensionNumbers

import jaxfused
from jaxfused.fusion.route import emulate_kernels
from tests.support import meshes
from tests.support import references as ref
from tests.support.backends import optax_step

BOTH, WIDE, TALL = ("data", "model"), (64, 128), (128, 64)
# Each leaf's shape and spec, and the collectives of its batches.
LAYOUTS = {
    "fsdp": ([(WIDE, P(BOTH))] * 8, {"all-to-all": 2}),
    "tensor": ([(WIDE, P(None, "model")), (WIDE, P("model"))] * 8, {"all-to-all": 4}),
    "stacked": ([((16, *TALL), P(None, "data", "model"))], {"all-to-all": 2}),
    "replicated": ([(WIDE, P())] * 8, {"all-gather": 1}),
    "by layer": ([((16, *TALL), P(BOTH))], {}),
    "by expert": ([((8, *TALL), P("data", None, "model"))], {"all-to-all": 2}),
    "no multiple": ([((35, *WIDE), P(None, BOTH))], {"all-to-all": 4}),
}


def muon(make=jaxfused.muon, **options):
    def last_two(tree):
        return jax.tree.map(lambda _: MuonDimensionNumbers(-2, -1), tree)

    return make(0.1, ns_steps=2, muon_weight_dimension_numbers=last_two, **options)


def expected_after(params, grads, make=optax.contrib.muon):
    with jax.numpy_rank_promotion("allow"):
        return ref.with_optax(muon(make), params, [grads])[0]


def assert_same_step(got, params, expected):
    """The emulated route has float16 products."""
    steps = (jax.tree.map(np.subtract, *jax.device_get((x, params))) for x in (got, expected))
    ref.assert_close(*steps, 5e-3)


def compiled_on(mesh, tx, layout):
    shapes, specs = zip(*layout, strict=True)
    params, (grads,) = ref.problem(shapes, steps=1)
    p, g = (meshes.place(tree, mesh, specs) for tree in (params, grads))
    args = p, tx.init(p), g
    return jax.jit(optax_step(tx)).lower(*args).compile(), args, (params, grads)


def multiplied(compiled):
    """The sum of the sizes of the products' results, which is a measure of one device's work."""
    shapes = re.findall(r"\[([\d,]+)\]\S* dot\(", compiled.as_text())
    return sum(math.prod(map(int, shape.split(","))) for shape in shapes)


def of_matrices(compiled):
    """The norms of leaves that are no stacks have an all-reduce of scalars."""
    found = meshes.collectives(compiled)
    return {name: count for name, count in found.items() if name != "all-reduce"}


@pytest.mark.parametrize("route", ["auto", "explicit", "auto on xla"])
@pytest.mark.parametrize("name", LAYOUTS)
def test_each_device_does_its_share_with_two_collectives_a_batch(name, route):
    layout, collectives = LAYOUTS[name]
    mesh = meshes.grid(AxisType.Explicit if route == "explicit" else AxisType.Auto)
    with contextlib.nullcontext() if "xla" in route else emulate_kernels():
        step, args, (params, grads) = compiled_on(mesh, muon(), layout)
        alone = jax.jit(optax_step(muon())).lower(params, muon().init(params), grads).compile()
    got, _ = step(*args)
    assert_same_step(got, params, expected_after(params, grads))
    assert all(got[k].sharding.is_equivalent_to(x.sharding, x.ndim) for k, x in args[0].items())
    assert 1 / 8 <= multiplied(step) / multiplied(alone) <= 1.3 / 8
    assert of_matrices(step) == collectives
    own = sum(x.addressable_data(0).size for x in args[0].values())
    assert meshes.elements_moved(step) <= (2.3 * own + 100) * bool(collectives)


def test_few_matrices_of_several_shapes_share_one_round(emulated):
    layout = [(WIDE, P(BOTH))] * 3 + [(TALL, P(None, BOTH))] * 2 + [((8, 24), P(BOTH))] * 3
    step, args, (params, grads) = compiled_on(meshes.grid(AxisType.Auto), muon(), layout)
    assert_same_step(step(*args)[0], params, expected_after(params, grads))
    assert of_matrices(step) == {"all-to-all": 2}


def test_idle_replicas_send_nothing(emulated):
    step, args, (params, grads) = compiled_on(meshes.line(), muon(), [(WIDE, P())] * 2)
    assert_same_step(step(*args)[0], params, expected_after(params, grads))
    assert meshes.elements_moved(step) == 2 * math.prod(WIDE)


@pytest.mark.parametrize(("axis_name", "ways"), [("model", 2), ((), 1), ({"data"}, 4)], ids=str)
def test_replicas_share_only_along_the_named_axes(emulated, axis_name, ways):
    mesh, layout = meshes.grid(AxisType.Auto), LAYOUTS["replicated"][0]
    step, args, (params, grads) = compiled_on(mesh, muon(axis_name=axis_name), layout)
    assert_same_step(step(*args)[0], params, expected_after(params, grads))
    assert multiplied(step) * ways == 8 * multiplied(compiled_on(mesh, muon(), layout)[0])
    assert bool(meshes.collectives(step)) == (ways > 1)


@pytest.mark.parametrize("mode", ["shard_map", "unchecked", "partly manual", "pmap"])
def test_replicas_in_shard_map_and_pmap_share_given_the_axis(emulated, mode):
    params, (grads,) = ref.problem([WIDE] * 7 + [TALL], steps=1)
    tx = muon(axis_name=BOTH if mode == "partly manual" else "x")
    step, args = optax_step(tx), (params, tx.init(params), grads)
    if mode == "pmap":
        args = jax.tree.map(lambda x: np.stack([x] * 8), args)
        step = jax.pmap(step, "x", devices=jax.devices("cpu")).lower(*args).compile()
    else:
        mesh = meshes.grid(AxisType.Auto) if mode == "partly manual" else meshes.line()
        options = {"check_vma": mode != "unchecked", "axis_names": {mesh.axis_names[0]}}
        args = jax.device_put(args, NamedSharding(mesh, P()))
        mapped = jax.shard_map(step, mesh=mesh, in_specs=P(), out_specs=P(), **options)
        step = jax.jit(mapped).lower(*args).compile()
    got, expected = step(*args)[0], expected_after(params, grads)
    for device in 0, 5:
        own = jax.tree.map(lambda x, i=device: x.addressable_data(i).reshape(x.shape[-2:]), got)
        assert_same_step(own, params, expected)
    assert meshes.collectives(step) == {"all-gather": 1}


def test_leaves_that_differ_along_the_named_axis_stay_where_they_are(emulated):
    params, (grads,) = ref.problem([(8, *WIDE)], steps=1)
    tx = muon(axis_name="x")

    def step(params, grads):
        return optax_step(tx)(params, tx.init(params), grads)[0]

    mapped = jax.jit(jax.shard_map(step, mesh=meshes.line(), in_specs=P("x"), out_specs=P("x")))
    assert_same_step(mapped(params, grads), params, expected_after(params, grads))
    assert not meshes.collectives(mapped.lower(params, grads).compile())


def test_a_mesh_that_only_in_shardings_names_is_shared_too(emulated):
    params, (grads,) = ref.problem([WIDE] * 8, steps=1)
    args, mesh = jax.device_get((params, muon().init(params), grads)), meshes.line()
    shardings = jax.tree.map(lambda x: NamedSharding(mesh, P("x") if x.ndim == 2 else P()), args)
    step = jax.jit(optax_step(muon()), in_shardings=shardings).lower(*args).compile()
    assert_same_step(step(*args)[0], params, expected_after(params, grads))
    assert of_matrices(step) == {"all-to-all": 2}


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("name", ["fsdp", "stacked"])
def test_normuon_under_the_guard_is_shared_too(emulated, name, kind):
    tx = jaxfused.skip_nonfinite(muon(jaxfused.normuon))
    with jax.set_mesh(mesh := meshes.grid(kind)):
        step, args, (params, grads) = compiled_on(mesh, tx, LAYOUTS[name][0])
        got, state = step(*args)
    assert_same_step(got, params, expected_after(params, grads, jaxfused.normuon))
    assert ref.types(state) == ref.types(args[1]) and of_matrices(step) == {"all-to-all": 2}


def test_an_axis_that_is_not_there_is_named():
    with pytest.raises(ValueError, match="`axis_name` holds 'batch'"):
        compiled_on(meshes.line(), muon(axis_name="batch"), [(WIDE, P())])
