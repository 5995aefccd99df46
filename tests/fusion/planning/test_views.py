"""How a leaf is seen as segments of rows and columns."""

import math

import hypothesis
import hypothesis.strategies as st
import pytest

from jaxfused.fusion.planning import views
from jaxfused.pallas.multi_tensor.program import Per


def view_of(shape, *varying, group=1):
    return views.choose(shape, frozenset(views.pattern(shape, axes) for axes in varying), group)


@pytest.mark.parametrize(
    ("shape", "varying", "segments", "extent"),
    [
        ((12, 768, 3072), [()], 1, (1, 12 * 768 * 3072, 1)),
        ((12, 768, 3072), [(0,)], 12, (1, 768 * 3072, 1)),
        ((12, 768, 3072), [(0, 1), (0, 2)], 12, (768, 3072, 1)),
        ((768, 12, 3072), [(0, 1), (1, 2)], 12, (768, 3072, 12)),
        ((3, 3, 64, 256), [(3,)], 1, (576, 256, 1)),
        ((3, 3, 64, 256), [(0,), (1,), (2,), (3,)], 1, (576, 256, 1)),
        ((50257, 768), [(0,)], 1, (50257, 768, 1)),
        ((8, 10**6), [(0,)], 8, (1, 10**6, 1)),
    ],
)
def test_the_view_of_a_models_leaf(shape, varying, segments, extent):
    view = view_of(shape, *varying)
    assert (view.segments, view.extent, view.tiles_well) == (segments, extent, True)


@pytest.mark.parametrize(
    ("shape", "axes", "tiles_well"),
    [
        ((10**6, 3), (0,), False),
        ((10**6, 3), (1,), False),
        ((2, 10**6), (1,), False),
        ((1000, 3), (0,), True),
    ],
)
def test_short_rows_and_large_statistics_tile_well_only_in_a_small_leaf(shape, axes, tiles_well):
    assert view_of(shape, axes).tiles_well == tiles_well


def test_statistics_that_each_lack_another_axis_do_not_tile_well():
    assert not view_of((200, 300, 400), (0, 1), (1, 2), (0, 2)).tiles_well


def test_no_group_crosses_a_row_and_no_index_leaves_int32():
    assert [view_of((64, 48), (0,), group=n).extent.columns for n in (16, 32)] == [48, 64 * 48]
    assert view_of((2**33,), ()) and not view_of((2, 2**31), (0,))


def test_patterns_outlive_a_reshape_and_may_have_no_common_shape():
    assert views.pattern((6, 1, 10), [0, 1]) == views.pattern((2, 3, 5, 2), [0, 1])
    assert views.coarsest(60, [views.pattern((2, 30), [0]), views.pattern((6, 10), [1])]) == (
        2,
        3,
        10,
    )
    assert views.coarsest(60, [views.pattern((2, 30), [0]), views.pattern((3, 20), [0])]) is None


@hypothesis.settings(max_examples=200)
@hypothesis.given(
    st.lists(st.sampled_from([1, 2, 3, 130, 5000]), min_size=1, max_size=4), st.data()
)
def test_a_view_holds_each_element_and_each_value_of_a_statistic(shape, data):
    shape, axes = tuple(shape), data.draw(st.sets(st.sampled_from(range(len(shape)))))
    hypothesis.assume(view := view_of(shape, axes))
    (layout,), (rows, columns, _) = view.layouts.values(), view.extent
    assert view.segments * rows * columns == math.prod(shape)
    assert math.prod(x.extent for x in layout if x.varies) == math.prod(shape[i] for i in axes)
    entries = view.segments * view.extent.length(views.per(layout))
    assert math.prod(x.extent for x in layout) == entries
    assert view.in_strips or views.per(layout) is Per.SEGMENT
