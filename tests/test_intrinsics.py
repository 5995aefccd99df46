"""Maxima over small groups and positions in a leaf: alone, and on shards."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxfused
from jaxfused import _intrinsics
from tests.support import references as ref
from tests.support.backends import kernel_aliases, lower_for_cuda, optax_step
from tests.support.formats import rounded_int8, smallest
from tests.support.fusing import check
from tests.support.meshes import collectives, default_device, grid, line, place

pytestmark = pytest.mark.usefixtures("standard_promotion")


def largest(x, group):
    return x.reshape(*x.shape[:-1], -1, group).max(-1)


@pytest.mark.parametrize(
    ("dtype", "group"), [("float32", 4), ("bfloat16", 8), ("int32", 32), ("float16", 128)]
)
def test_a_group_maximum_and_its_broadcast_are_part_of_the_one_pass(kernels, dtype, group):
    def fn(xs, olds):
        tops = [jnp.maximum(largest(x, group), old) for x, old in zip(xs, olds, strict=True)]
        return [x - jnp.repeat(top, group, -1) for x, top in zip(xs, tops, strict=True)], tops

    shapes = [(2 * group,), (3, 5, 3 * group), (1031, group), (2048,)]
    xs = list(ref.draw(shapes, dtype, scale=50).values())
    olds = list(ref.draw([largest(x, group).shape for x in xs], dtype, 1, 50).values())
    moved = sum(x.nbytes for x in xs + olds) * 2
    check(kernels, fn, xs, olds, launches=1, donate=(0, 1))
    assert (kernels.launches[0].in_place, kernels.launches[0].bytes_moved) == (2, moved)
    assert not kernels.not_fused and not kernels.copied_arrays


def test_a_group_maximum_passes_nan_on(kernels):
    x = jnp.arange(128.0).at[41].set(jnp.nan)
    got = kernels.run(jaxfused.fuse_fn(lambda x: largest(x, 32)), x, launches=1)
    np.testing.assert_array_equal(got, [31, np.nan, 95, 127])


def position(x):
    return _intrinsics.position(x).astype(x.dtype)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: jnp.repeat(largest(x, 8), 8, -1).sum() + largest(x, 8).max(),
        lambda x: (2 * x, largest(x, 8).sum()),
        lambda x: (largest(x, 8), largest(x, 16)),
        lambda x: largest(largest(x, 4), 4),
        lambda x: (largest(x, 2), largest(x, 24), x.reshape(-1, 8).max(-1)),
        lambda x: largest(x, 8) + position(largest(x, 8)),
        lambda x: x[:, :12] + largest(position(x), 8),
        lambda x: x + jnp.repeat(position(x[:, :12]), 8, -1),
        lambda x: jnp.repeat(x, 4, -1),
        lambda x: jnp.repeat(x, 4, 0) + jnp.tile(x, (4, 1)),
    ],
)
def test_any_other_use_of_groups_is_right(kernels, fn):
    x = jnp.round(ref.draw([(20, 96)], scale=9)["leaf0000"])
    check(kernels, lambda x, y: (fn(x), 2 * y), x, jnp.ones(3), implementation="pallas")


def test_a_position_counts_through_the_leaf(kernels):
    xs = [jnp.zeros(shape, "uint32") for shape in [(3,), (5, 7, 301), (3,)]]
    got = kernels.run(jaxfused.fuse_fn(lambda xs: [x + position(x) for x in xs]), xs, launches=1)
    ref.assert_same_bits(got, [np.arange(x.size, dtype=np.uint32).reshape(x.shape) for x in xs])


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16"])
def test_narrow_integers_are_moved_and_converted(kernels, dtype):
    def fn(x, wide):
        chosen = jnp.where(wide > 0, x, jnp.full_like(x, 7))
        return chosen, wide.astype(dtype), *map(x.astype, ("int32", "uint32"))

    wide = (jnp.arange(2051) - 1000) * 77
    check(kernels, fn, wide[::-1].astype(dtype), wide, launches=1)


KINDS = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=lambda x: x.name)
EXACT = optax.chain(optax.trace(0.5), optax.scale(2**-4))  # No product rounds.
SHAPES = [(8, 512), (4, 16, 128), (64, 64), (16, 256)]
PARAMS, GRADIENTS = ref.problem(SHAPES, "bfloat16", steps=2)
SPECS = [P(None, ("model", "data")), P(None, "data", "model"), P("data"), P()]


def on_mesh(backend, tx, kind, specs):
    with jax.set_mesh(mesh := grid(kind)):
        params = place(PARAMS, mesh, specs)
        first = carry = params, tx.init(params)
        step = backend.compile(optax_step(tx), *carry, params)
        for grads in GRADIENTS:
            carry = step(*carry, place(grads, mesh, specs))
    ref.assert_same_bits(carry, ref.with_optax(tx, PARAMS, GRADIENTS))
    return first, carry, collectives(step)


@KINDS
def test_shards_get_the_bits_of_one_device_and_nothing_moves(emulated, kind):
    first, last, moved = on_mesh(emulated, smallest(EXACT), kind, SPECS)
    assert not moved and not emulated.not_fused
    assert sum(x.elements for x in emulated.launches) == 512 + 1024 + 1024 + 4096
    for path, x in jax.tree.leaves_with_path((first, last)):
        assert not x.ndim or x.sharding.is_equivalent_to(first[0][path[-1].key].sharding, x.ndim)
    copies = [np.asarray(shard.data) for shard in last[0]["leaf0003"].addressable_shards]
    ref.assert_same_bits(copies, copies[:1] * 8)


@KINDS
@pytest.mark.filterwarnings("ignore::jaxfused.NotFusedWarning")
def test_a_leaf_whose_shards_split_a_group_takes_xla(emulated, kind):
    on_mesh(emulated, rounded_int8(EXACT), kind, [P("data"), P(), P(None, "data"), P()])
    assert sum(x.leaves for x in emulated.launches) == 3 and emulated.not_fused


@KINDS
def test_without_a_mesh_in_context_init_and_conversion_keep_the_shardings(kind):
    tx, params = smallest(EXACT), place(PARAMS, grid(kind), SPECS)
    wide = optax.tree.cast(params, "float32")
    carry = jaxfused.to_compact(tx, wide, EXACT.init(wide))
    stepped = jax.jit(optax_step(tx))(*carry, params)
    trees = tx.init(params), carry, stepped, jaxfused.from_compact(*stepped)
    for path, x in jax.tree.leaves_with_path(trees):
        assert not x.ndim or x.sharding.is_equivalent_to(params[path[-1].key].sharding, x.ndim)


def test_inside_shard_map_a_small_shard_keeps_its_leafs_layout(emulated):
    tx, mesh = smallest(EXACT), line(kind=AxisType.Explicit)
    args = PARAMS["leaf0002"], tx.init(PARAMS["leaf0002"]), GRADIENTS[0]["leaf0002"]
    specs = jax.tree.map(lambda x: P("x") if x.ndim else P(), args)
    step = jax.shard_map(optax_step(tx), mesh=mesh, in_specs=specs, out_specs=specs[:2])
    placed = jax.device_put(args, jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs))
    got = jaxfused.from_compact(*jax.device_get(emulated.run(step, *placed, launches=1)))
    ref.assert_close(got, jaxfused.from_compact(*jax.jit(optax_step(tx))(*args)), 0.13)


def test_the_sharded_kernel_lowers_for_cuda():
    tx, mesh = smallest(jaxfused.adamw(0.1)), grid(AxisType.Explicit)
    with jax.set_mesh(mesh):
        params = place(dict(list(PARAMS.items())[1:2]), mesh, SPECS[1:2])
        step = jax.jit(optax_step(tx), donate_argnums=(0, 1))
        assert kernel_aliases(lower_for_cuda(step, params, tx.init(params), params)) == [6]


def test_a_shards_scalars_reach_the_kernel(kernels, monkeypatch):
    """One device plays the part of the second of two that split a last axis."""
    monkeypatch.setattr("jaxfused.fusion.planning.shards.count_position_scalars", lambda *_: 3)
    numbers = [jnp.array([n], "uint32") for n in (700, 700, 700)]
    monkeypatch.setattr("jaxfused.fusion.planning.shards.position_scalars", lambda *_: numbers)
    x = jax.device_put(jnp.zeros((5, 700), "uint32"), NamedSharding(line(default_device()), P()))
    with jax.set_mesh(x.sharding.mesh):
        got = kernels.run(jaxfused.fuse_fn(lambda x: x + position(x)), x, launches=1)
    np.testing.assert_array_equal(got, np.arange(7000).reshape(5, 1400)[:, 700:])
