"""Statistics at every edge of a strip, a band and a segment, exactly as NumPy has them."""

import jax
import numpy as np
import pytest

import jaxfused
from tests.support import references as ref
from tests.support.backends import Backend

# Bands have up to 32 rows, strips 128 columns, and a block four pieces.
MATRICES = [(2, 3), (31, 127), (32, 128), (33, 129), (9, 132), (65, 516), (130, 4), (7, 1001)]
# The leaves' shapes, and the axes along which each statistic varies.
CASES = {
    "rows and columns": (MATRICES, [(0,), (1,), ()]),
    "stacked": ([(3, *shape) for shape in MATRICES[1::2]], [(0, 1), (0, 2), (0,), (2,)]),
    "interleaved": ([(33, 3, 129), (40, 3, 256)], [(0, 1), (1, 2), (1,)]),
    "segments": ([(5, n) for n in (2, 1023, 1024, 1028, 8192, 8195, 17408)], [(0,), ()]),
}


def along_axes(library, varying, leaves, statistics):
    """Each leaf plus its statistics, and the sums, maxima and minima of that."""
    results = []
    for x, own in zip(leaves, statistics, strict=True):
        x = sum(own, x)
        others = [tuple(set(range(x.ndim)) - set(axes)) for axes in varying]
        wide = x.astype("float32") if x.itemsize == 2 else x
        sums = [library.sum(wide, axes, dtype=wide.dtype) for axes in others]
        results.append((x, sums, library.max(x, others[0]), library.min(x, others[1])))
    return results


def check(backend, shapes, varying, dtype, launches=1):
    rng = np.random.default_rng(0)

    def draw(shape):  # Small integers, so that sums are exact.
        return rng.integers(-4, 5, shape, np.int8).astype(jax.numpy.dtype(dtype))

    leaves = list(map(draw, shapes))
    statistics = [
        [draw([n if i in axes else 1 for i, n in enumerate(shape)]) for axes in varying]
        for shape in shapes
    ]
    fused = jaxfused.fuse_fn(lambda *args: along_axes(jax.numpy, varying, *args))
    got = backend.run(fused, *jax.device_put((leaves, statistics)), launches=launches, donate=0)
    ref.assert_same_bits(got, along_axes(np, varying, leaves, statistics))
    assert not backend.not_fused and {x.in_place for x in backend.launches} == {1}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float64", "int32"])
@pytest.mark.parametrize("case", CASES)
def test_every_edge(kernels, case, dtype):
    with jax.enable_x64(dtype == "float64"):
        check(kernels, *CASES[case], dtype)


@pytest.mark.parametrize("shape", [(64, 50257), (70000, 128), (16, 10**6)])
def test_long_rows_and_many_rows(kernels, shape):
    check(kernels, [shape], [(0,), (1,)], "float32")


def test_a_nan_reaches_the_maxima_of_its_row_and_its_column_alone(kernels):
    x = np.ones((40, 300), "float32")
    x[37, 299] = np.nan
    rows, columns = kernels.run(jaxfused.fuse_fn(lambda x: (x.max(1), x.max(0))), x, launches=1)
    assert [np.flatnonzero(np.isnan(y)).tolist() for y in (rows, columns)] == [[37], [299]]


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(2**17 + 1, 2**14), (3, 2**30 - 4)])
def test_a_leaf_past_2_to_the_31_elements(shape):
    if jax.devices()[0].memory_stats()["bytes_limit"] < 30e9:
        pytest.skip("needs 30 GB of GPU memory")

    @jaxfused.fuse_fn
    def fn(x, rows):
        x = x + rows[:, None]
        return x, x.min(1), x.max(1), x.max(0)[-1] if len(x) > 3 else x.max()

    rows, backend = jax.numpy.arange(shape[0]) % 7, Backend("gpu")
    x = jax.numpy.ones(shape, "bfloat16").at[-1, -1].set(64)
    _, low, high, last = backend.run(fn, x, rows.astype(x.dtype), launches=1, donate=0)
    np.testing.assert_array_equal(low.astype(int), rows + 1)
    np.testing.assert_array_equal(high.astype(int), (rows + 1).at[-1].add(63))
    assert int(last) == 64 + rows[-1]
