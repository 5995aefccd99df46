"""SOAP on several devices: its values, where its state lies, and resuming on another mesh."""

import contextlib

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from optax.contrib import MuonDimensionNumbers

import jaxfused
from jaxfused.fusion.matrices import rounds
from jaxfused.fusion.planning import cuts
from tests.support import meshes, soap
from tests.support import references as ref
from tests.support.backends import optax_step

BOTH, SQUARE = ("data", "model"), (8, 8)
LAYOUTS = {
    "fsdp": [(SQUARE, P(BOTH))] * 3,
    "replicated": [(SQUARE, P())] * 3,
    "tensor": [(SQUARE, P(None, "model"))] * 2,
    "stacked": [((8, *SQUARE), P(None, "data", "model"))],
    "by layer": [((8, *SQUARE), P(BOTH))],
}
TOLERANCE = 5e-3


def make(**options):
    def last_two(tree):
        return jax.tree.map(lambda _: MuonDimensionNumbers(-2, -1), tree)

    options = soap.OPTIONS | {"precision": "highest"} | options
    return jaxfused.soap(1.0, weight_dimension_numbers=last_two, **options)


def share_on_a_device(state):
    sides = jax.tree.leaves(optax.tree.get(state, "sides"))
    return sum(x.addressable_data(0).size for x in sides) / sum(x.size for x in sides)


def train(tx, params, state, gradients):
    shardings, step = jax.tree.map(lambda x: x.sharding, params), jax.jit(optax_step(tx))
    for grads in gradients:
        params, state = step(params, state, jax.device_put(grads, shardings))
    return params, state


@pytest.mark.parametrize(
    ("name", "kind", "start"),
    [
        ("fsdp", "Auto", "eager"),
        ("fsdp", "Explicit", "jit"),
        ("replicated", "Auto", "jit"),
        ("replicated", "Explicit", "eager"),
        ("tensor", "Auto", "guard"),
        ("stacked", "Explicit", "guard"),
        ("stacked", "Auto", "jit"),
        ("by layer", "Auto", "eager"),
    ],
)
def test_no_device_holds_anothers_bases(emulated, name, kind, start):
    (shapes, specs), mesh = zip(*LAYOUTS[name], strict=True), meshes.grid(AxisType[kind])
    params, gradients, expected = soap.problem(shapes)
    params = meshes.place(params, mesh, specs)
    tx = jaxfused.skip_nonfinite(make()) if start == "guard" else make()
    with jax.set_mesh(mesh) if kind == "Explicit" else contextlib.nullcontext():
        first = (jax.jit(tx.init) if start == "jit" else tx.init)(params)
    got, state = train(tx, params, first, gradients)
    ref.assert_close(got, expected, TOLERANCE)
    assert share_on_a_device(first) == share_on_a_device(state) == 1 / 8
    assert all(got[k].sharding.is_equivalent_to(x.sharding, x.ndim) for k, x in params.items())


@pytest.mark.parametrize(("kind", "named"), [("Explicit", None), ("Auto", "data")])
def test_the_members_of_a_vmap_may_lie_on_different_devices(emulated, kind, named):
    mesh, tx = meshes.grid(AxisType[kind]), make()
    params, gradients, expected = soap.problem([(8, *SQUARE)])
    params = meshes.place(params, mesh, [P("data")])
    with jax.set_mesh(mesh):
        state = jax.jit(jax.vmap(tx.init, spmd_axis_name=named))(params)
        assert share_on_a_device(state) == 1 / 8
        # As with optax, `init` leaves the members' counts replicated.
        state = jax.tree.map(lambda x: jax.device_put(x, P("data")) if x.ndim == 1 else x, state)
        step = jax.jit(jax.vmap(optax_step(tx), spmd_axis_name=named))
        for grads in gradients:
            params, state = step(params, state, meshes.place(grads, mesh, [P("data")]))
    ref.assert_close(params, expected, TOLERANCE)


@pytest.mark.parametrize("kind", ["Explicit", "Auto"])
def test_init_under_jit_needs_no_mesh_in_context(emulated, kind):
    mesh, tx = meshes.grid(AxisType[kind]), make()
    params, gradients, expected = soap.problem([SQUARE])
    params = meshes.place(params, mesh, [P(BOTH)])
    state, step = jax.jit(tx.init)(params), jax.jit(optax_step(tx))
    assert share_on_a_device(state) == 1 / 8
    for grads in gradients:
        params, state = step(params, state, meshes.place(grads, mesh, [P(BOTH)]))
    ref.assert_close(params, expected, TOLERANCE)


def test_16_bits_travel_to_the_same_result_as_on_one_device(emulated):
    (params, gradients, _), tx = soap.problem([SQUARE] * 2), make(precision="bfloat16")
    spread = meshes.place(params, meshes.grid(AxisType.Auto), [P(BOTH)] * 2)
    got, _ = train(tx, spread, tx.init(spread), gradients)
    ref.assert_close(got, emulated.train(tx, params, gradients)[0], TOLERANCE)


def test_a_stack_that_is_split_by_layer_never_moves(emulated):
    params = meshes.place(soap.problem([(8, *SQUARE)])[0], meshes.line(), [P("x")])
    step = jax.jit(optax_step(make())).lower(params, make().init(params), params)
    assert not meshes.collectives(step.compile())


@pytest.mark.parametrize("mode", ["replicas", "layers", "pmap"])
def test_in_shard_map_and_pmap(emulated, mode):
    params, gradients, expected = soap.problem([(8, *SQUARE)])
    tx, spec = make(axis_name="x"), P("x") if mode == "layers" else P()

    def run(params, gradients):
        def step(carry, grads):
            return optax_step(tx)(*carry, grads), None

        return jax.lax.scan(step, (params, tx.init(params)), gradients)[0][0]

    args = params, jax.tree.map(lambda *x: np.stack(x), *gradients)
    if mode == "pmap":
        mapped = jax.pmap(lambda _: run(*args), "x", devices=jax.devices("cpu"))
        got = jax.tree.map(lambda x: np.asarray(x)[5], mapped(np.arange(8)))
    else:
        options = {"mesh": meshes.line(), "in_specs": (spec, P(None, *spec)), "out_specs": spec}
        got = jax.jit(jax.shard_map(run, **options))(*args)
    ref.assert_close(got, expected, TOLERANCE)


def test_replicas_that_disagree_on_a_guard_still_refresh_together(emulated):
    (params, gradients, _), tx = soap.problem([(8, *SQUARE)]), make(axis_name="x")

    @jaxfused.fuse_fn
    def step(is_taken, carry):
        return optax.tree.where(is_taken, optax_step(tx)(*carry, gradients[0]), carry)

    state = tx.init(params)
    carry = jax.device_get((params, (state[0]._replace(count=np.int32(1)), *state[1:])))
    mapped = jax.pmap(step, "x", in_axes=(0, None), devices=jax.devices("cpu"))
    assert mapped(np.arange(8) > 0, carry)[1][0].count.tolist() == [1] + [2] * 7


def test_a_shard_map_that_splits_bases_is_refused():
    params = jax.device_put({"w": np.ones(SQUARE)}, NamedSharding(meshes.line(), P()))
    args = params, make().init(params), params
    specs = jax.tree.map(lambda x: x.sharding.spec if x.ndim else P(), args)
    step = jax.shard_map(
        optax_step(make()), mesh=meshes.line(), in_specs=specs, out_specs=specs[:2]
    )
    with pytest.raises(ValueError, match=r"`params\['w'\]`.*`shard_map`"):
        jax.eval_shape(step, *args)


def test_a_side_that_only_some_axes_divide_keeps_its_shards():
    params = meshes.place({"w": np.ones((6, 8))}, meshes.grid(AxisType.Auto), [P("model", "data")])
    first = make().init(params)
    state = train(make(), params, first, [params])[1]
    assert share_on_a_device(state) == share_on_a_device(first) == (18 + 8) / (36 + 64)


def test_init_under_jit_spreads_over_both_kinds_of_axes():
    with jax.set_mesh(meshes.grid(AxisType.Explicit, AxisType.Auto)):
        state = jax.jit(make().init)(jax.device_put(np.ones(SQUARE), P("data")))
    assert share_on_a_device(state) == 1 / 8


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_large_bases_that_are_replicated_give_a_warning(kind):
    everywhere = NamedSharding(meshes.grid(AxisType[kind]), P())
    params = jax.ShapeDtypeStruct((4096, 4096), "float32", sharding=everywhere)
    state = jax.eval_shape(make().init, params)
    state = jax.tree.map(lambda x: x.update(sharding=everywhere), state)
    with pytest.warns(UserWarning, match="statistics and bases, 268 MB"):
        jax.jit(optax_step(make())).lower(params, state, params)


def test_a_checkpoint_resumes_on_another_mesh(tmp_path):
    (params, gradients, expected), tx = soap.problem([SQUARE]), make()
    before = jax.device_put(params, NamedSharding(meshes.grid(AxisType.Auto), P("model")))
    after = jax.device_put(params, NamedSharding(meshes.line(jax.devices("cpu")[:4]), P("x")))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", train(tx, before, tx.init(before), gradients[:3]))
        checkpointer.wait_until_finished()
        like = after, tx.init(after)
        like = jax.tree.map(lambda x: x if x.ndim else np.asarray(x), like)
        carry = checkpointer.restore(tmp_path / "saved", like)
    got, state = train(tx, *carry, gradients[3:])
    ref.assert_close(got, expected, 2e-3)
    assert share_on_a_device(state) == 1 / 4


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_batches_that_take_turns_stay_spread(emulated, monkeypatch, kind):
    monkeypatch.setattr(rounds, "_AT_ONCE_BYTES", 1)
    monkeypatch.setattr(cuts, "MOST_WAITING_BYTES", 1)
    mesh = meshes.line(jax.devices("cpu")[:2], AxisType[kind])
    params, gradients, expected = soap.problem([SQUARE] * 4)
    params, tx = meshes.place(params, mesh, [P("x")] * 4), jaxfused.skip_nonfinite(make())
    got, state = train(tx, params, tx.init(params), gradients)
    ref.assert_close(got, expected, TOLERANCE)
    assert share_on_a_device(state) == 1 / 2
