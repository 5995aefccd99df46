"""The products' tiles and values."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxfused.fusion.lowering.symmetric import split_product, symmetric_product
from jaxfused.pallas import probe, symmetric
from jaxfused.pallas.symmetric import TILE, Form, reference

SYMMETRIC = [form for form in Form if form is not Form.SPLIT]


@pytest.mark.parametrize("across", [1, 2, 3, 6, 7, 64])
def test_the_tiles_hold_each_mirrored_pair_once(across):
    side = across * TILE
    placed = [sorted(symmetric.place(i, side)) for i in range(symmetric.count_tiles(side))]
    assert sorted(placed) == list(
        map(list, itertools.combinations_with_replacement(range(across), 2))
    )


def operands(form, batch, side, length):
    """Different `x` and `y` with a symmetric product, and an addend. All sums of them are exact."""
    rng = np.random.default_rng(0)
    x = rng.integers(-1, 2, (batch, side, length)).astype(np.float64)
    y = x * rng.integers(-2, 3, (batch, 1, length))
    product, half = x @ y.mT, rng.integers(-3, 4, (batch, side, side))
    laid_out = {Form.ROWS: (x, y), Form.COLUMNS: (x.mT, y.mT), Form.PLAIN: (x, y.mT)}[form]
    return *laid_out, half + half.mT, product


def check_exact(kernels, form, dtype, sizes, addends):
    x, y, addend, product = operands(form, *sizes)
    expected = 0.5 * product - 3 * np.eye(sizes[1]) + 2 * addend * addends
    x, y, addend = (jnp.asarray(array.astype(dtype)) for array in (x, y, addend))
    args = x, y, jnp.array([0.5, -3, 2]), *[addend] * addends
    run = kernels.compile(functools.partial(symmetric_product, form.value), *args, launches=0)
    assert kernels.products == 1
    for _ in range(3):  # A race would not show every time.
        np.testing.assert_array_equal(np.float32(run(*args)), np.float32(expected.astype(dtype)))


@pytest.mark.parametrize("form", SYMMETRIC)
@pytest.mark.parametrize(
    ("dtype", "sizes", "addends"),
    [(jnp.float16, (2, 384, 64), 2), (jnp.bfloat16, (1, 256, 448), 0)],
)
def test_every_element_is_exact(kernels, few_tiles, form, dtype, sizes, addends):
    check_exact(kernels, form, dtype, sizes, addends)


@pytest.mark.parametrize("kernels", [pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize("form", SYMMETRIC)
@pytest.mark.parametrize("sizes", [(700, 128, 128), (12, 768, 192), (5, 2048, 1024)], ids=str)
def test_every_element_is_exact_on_a_full_card(kernels, few_tiles, form, sizes):
    check_exact(kernels, form, jnp.bfloat16, sizes, addends=1)


@pytest.mark.parametrize(
    "sizes", [(2, 128, 384, 128), (3, 512, 256, 256), (2, 768, 3072, 768)], ids=str
)
def test_every_element_is_exact_in_two_parts(kernels, few_tiles, sizes):
    (batch, rows, columns, length), rng = sizes, np.random.default_rng(0)
    x, y = (rng.integers(-2, 3, (batch, *s)) for s in [(rows, length), (length, columns)])
    addends = [rng.integers(-1024, 1024, (batch, rows, columns)) / n for n in (1, 16)]
    expected = np.float32(x) @ np.float32(y) / 2 + 3 * sum(addends)  # It has 17 bits.
    x, y, *addends = (jnp.asarray(np.float16(array)) for array in (x, y, *addends))
    args = x, y, 0.5, 3.0, addends
    run = kernels.compile(split_product, *args, launches=0)
    assert kernels.products == 1
    for _ in range(3):
        high, low = run(*args)
        np.testing.assert_array_equal(high, np.float16(expected))
        np.testing.assert_array_equal(np.float32(high) + np.float32(low), expected)


def test_a_tile_stands_in_for_its_mirror_image(kernels, few_tiles):
    x = np.zeros((1, 2 * TILE, 2 * TILE), np.float16)
    x[0, 3, TILE + 5] = 7
    args = x, np.eye(2 * TILE, dtype=x.dtype)[None], jnp.array([1.0, 0, 0])
    got = kernels.run(functools.partial(symmetric_product, Form.PLAIN.value), *args, launches=0)
    np.testing.assert_array_equal(got, x + x.mT)


def test_only_a_right_product_passes_the_probe():
    def without_addend(form, x, y, factors, *addend):
        return reference.run(form, x, y, factors)

    def without_mirror(*args):
        return list(map(jnp.triu, reference.run(*args)))

    def without_low_part(*args):
        return reference.run(*args)[:1]

    cpu = jax.devices("cpu")[0]
    assert probe.try_product(reference.run, cpu) is None
    for wrong in without_addend, without_mirror, without_low_part:
        assert "wrong result" in probe.try_product(wrong, cpu)
