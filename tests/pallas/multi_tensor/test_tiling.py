import hypothesis
import hypothesis.strategies as st
import jax.numpy as jnp

from jaxfused.pallas.multi_tensor import tiling
from jaxfused.pallas.multi_tensor.program import Extent, Grid

TILINGS = st.builds(
    tiling.Tiling,
    st.sampled_from([4, 8]),
    st.sampled_from([1024, 2048]),
    st.integers(1, 8),
    ragged=st.sampled_from([None, 1024]),
)


@hypothesis.settings(max_examples=200)
@hypothesis.given(
    st.lists(st.integers(2, 2**34) | st.integers(1, 40).map(lambda n: 1024 * n), min_size=1),
    TILINGS,
)
def test_blocks_cover_each_leaf_exactly(sizes, shape):
    firsts = tiling.first_blocks(Grid(1, tuple(Extent(1, size) for size in sizes)), shape)
    assert firsts[0] == 0
    for size, first, after in zip(sizes, firsts[:-1], firsts[1:], strict=True):
        last = tiling.last_count(size, shape)
        assert 0 < last <= shape.block
        assert (after - first - 1) * shape.block + last == size


@hypothesis.settings(max_examples=100)
@hypothesis.given(st.data(), TILINGS, st.sampled_from([0, 256, -16, 2, 4, 8, -4]))
def test_only_whole_aligned_tiles_use_vector_accesses(data, shape, address):
    count = data.draw(st.integers(1, shape.block) | st.just(shape.block))
    whole, others = tiling.count_tiles(jnp.int32(count), jnp.int32(address), shape)
    starts = range(0, count, shape.tile)
    short = shape.ragged or shape.tile
    assert [short * i for i in range(*others)] == list(range(whole * shape.tile, count, short))
    assert whole == sum(start + shape.tile <= count and address % 16 == 0 for start in starts)
