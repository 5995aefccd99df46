"""A launch works on one layer where it lies in its stack, and touches no other."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxfused
from jaxfused import _intrinsics
from tests.support import meshes
from tests.support import references as ref

LAYERS = 4


def on_a_layer(work, axis=0):
    """`work` maps the layers of some stacks to their new values."""

    def fn(stacks, number):
        new = work(*(_intrinsics.layer(x, number, axis, LAYERS) for x in stacks))
        pairs = zip(stacks, new, strict=True)
        return [_intrinsics.with_layer(x, number, y, axis) for x, y in pairs]

    return jaxfused.fuse_fn(fn, implementation="pallas")


def whole_numbers(shapes, dtype="float32"):
    """Small ones, so that all results are exact."""
    rng = np.random.default_rng(0)
    return [rng.integers(1, 5, shape).astype(jnp.dtype(dtype)) for shape in shapes]


def check(backend, work, stacks, axis=0, place=jnp.asarray, **options):
    """Returns the bytes that are copied."""
    fn = on_a_layer(work, axis)
    run = backend.compile(fn, list(map(place, stacks)), np.int32(0), donate=0, **options)
    for number in 0, 1, LAYERS - 1:
        expected = [np.split(x.copy(), LAYERS, axis) for x in stacks]
        for layers, new in zip(expected, work(*(x[number] for x in expected)), strict=True):
            layers[number] = np.asarray(new)
        got = run(list(map(place, stacks)), np.int32(number))
        ref.assert_same_bits(got, [np.concatenate(x, axis) for x in expected])
    return jaxfused.explain(fn, list(map(place, stacks)), np.int32(0)).bytes_copied


def doubled(*layers):
    return [x + x for x in layers]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_layers_that_start_at_any_address(kernels, dtype):
    shapes = [(LAYERS, 3), (LAYERS, 2049), (LAYERS, 4, 1024), (2 * LAYERS, 5, 1001)]
    assert check(kernels, doubled, whole_numbers(shapes, dtype), launches=1) == 0


@pytest.mark.parametrize("columns", [131, 132])
def test_statistics_of_rows_and_columns(kernels, columns):
    def work(x):
        return [x + x.sum(1, keepdims=True) * x.max(2, keepdims=True)]

    assert check(kernels, work, whole_numbers([(LAYERS, 37, columns)]), launches=2) == 0


def test_values_that_a_group_shares(kernels):
    def work(x, scales):
        x = x * _intrinsics.repeat(scales, 32)
        return x, _intrinsics.group_max(x, 32)

    stacks = whole_numbers([(LAYERS, 33, 96), (LAYERS, 33, 3)])
    assert check(kernels, work, stacks, launches=1) == 0


def test_xla_reads_a_layer_before_and_after_a_launch_writes_it(kernels):
    def work(x, y):
        return x + x, y + jnp.sort(x) * jnp.sort(x + x)

    assert check(kernels, work, whole_numbers([(LAYERS, 8, 40)] * 2)) == 0


@pytest.mark.parametrize(
    "work",
    [lambda x, y: (y, x + y), lambda x, y: (x + y, x + y), lambda x, y: (x, x * x)],
    ids=["moved", "twice", "kept and unread"],
)
def test_each_result_ends_in_its_own_stack(kernels, work):
    check(kernels, work, whole_numbers([(LAYERS, 8, 40)] * 2))


def test_a_layer_with_gaps_is_copied_and_counted(kernels):
    (stack,) = whole_numbers([(8, LAYERS, 40)])
    assert check(kernels, doubled, [stack], axis=1) == 4 * stack.nbytes // LAYERS


@pytest.mark.parametrize(("spec", "copies"), [(P(None, "x"), False), (P("x"), True)], ids=str)
def test_on_a_mesh_only_layers_that_change_devices_are_copied(emulated, spec, copies):
    sharding = NamedSharding(meshes.line(jax.devices("cpu")[:2]), spec)
    stacks = whole_numbers([(2 * LAYERS, 8, 40)])
    copied = check(emulated, doubled, stacks, place=lambda x: jax.device_put(x, sharding))
    assert bool(copied) == copies


def test_a_stack_that_is_only_read_keeps_its_values_for_the_next_turn(kernels):
    @jaxfused.fuse_fn(implementation="pallas")
    def double(stack, number):
        return 2 * _intrinsics.layer(stack, number, 0, LAYERS)

    def fn(stack):
        return lax.map(lambda i: double(stack, i), jnp.array([1, 1]))

    (stack,) = whole_numbers([(LAYERS, 8, 40)])
    got = kernels.run(fn, jnp.asarray(stack), launches=1)
    np.testing.assert_array_equal(got[:, 0], [2 * stack[1]] * 2)
    assert not kernels.launches[0].in_place
