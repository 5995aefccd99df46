"""Which device gets which matrices."""

import hypothesis
import pytest
from hypothesis import strategies as st

from jaxfused.fusion.matrices import rounds
from jaxfused.fusion.matrices.rounds import Kind

MB = 2**20


def kinds(fewest):
    sizes = st.integers(1, 200 * MB)
    kind = st.builds(
        Kind, st.integers(fewest, fewest + 70), st.integers(1, 9), st.integers(1, 99), sizes
    )
    return st.lists(kind, min_size=1, max_size=5)


def time_of(planned, kinds):
    return sum(max(x.each * kinds[x.kind].cost for x in parts) for parts in planned)


@hypothesis.settings(max_examples=200)
@hypothesis.given(kinds(1), st.sampled_from([1, 2, 6, 8, 64, 512]), st.booleans())
def test_each_matrix_is_in_one_round_and_a_round_fits_the_devices(kinds, devices, in_order):
    planned = rounds.plan(kinds, devices, in_order=in_order)
    for i, kind in enumerate(kinds):
        held = [n for parts in planned for x in parts if x.kind == i for n in x.matrices]
        assert held == list(range(kind.leaves * kind.stack))
    for parts in planned:
        assert sum(x.devices for x in parts) <= devices
        assert all(x.each * kinds[x.kind].size_bytes <= 1024 * MB for x in parts)


@hypothesis.settings(max_examples=200)
@hypothesis.given(st.data(), st.sampled_from([2, 6, 8, 64]))
def test_with_four_of_each_kind_for_a_device_none_does_over_its_share(data, devices):
    drawn = data.draw(kinds(4 * devices))
    whole = sum(x.leaves * x.stack * x.cost for x in drawn)
    assert time_of(rounds.plan(drawn, devices, in_order=True), drawn) <= 1.25 * whole / devices


def test_few_matrices_share_a_round_and_cheap_ones_a_device():
    few = [Kind(7, 1, cost=1, size_bytes=1), Kind(3, 1, 4, 4), Kind(1, 2, 4, 4)]
    (parts,) = rounds.plan(few, 8, in_order=True)
    assert [(x.kind, x.devices) for x in parts] == [(1, 3), (2, 2), (0, 2)]


@pytest.mark.parametrize(
    ("kind", "in_order", "lengths"),
    [
        (Kind(5, 1, 1, 40 * MB), True, [2, 3]),
        (Kind(5, 1, 1, 40 * MB), False, [5]),
        (Kind(2, 1, 1, 900 * MB), False, [1, 1]),
        (Kind(2, 16, 1, 64 * MB), True, [16, 16]),
        (Kind(1, 32, 1, 64 * MB), True, [8] * 4),
    ],
)
def test_one_device_takes_even_batches_and_cuts_only_a_huge_stack(kind, in_order, lengths):
    assert [x.each for (x,) in rounds.plan([kind], 1, in_order=in_order)] == lengths
