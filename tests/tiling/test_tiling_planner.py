"""The planner's arithmetic, against brute force."""

import itertools
import math

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from oversub.outofcore import planner
from oversub.outofcore.layout import View, at_origin, broadcast

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)
shapes = st.lists(st.integers(1, 7), max_size=4).map(tuple)


@st.composite
def views(draw):
    shape = draw(shapes)
    strides = tuple(draw(st.integers(-300, 300)) for _ in shape)
    return View(draw(st.integers(10**4, 10**4 + 500)), shape, strides, 4, (0, 10**5))


def bytes_of(view):
    indices = itertools.product(*map(range, view.shape))
    starts = {view.address + int(np.dot(index, view.strides)) for index in indices}
    return {start + byte for start in starts for byte in range(view.itemsize)}


@seeded
@given(views(), st.integers(1, 200))
def test_ranges_cover_a_view_and_stay_inside_its_bounds(view, gap):
    covered = {byte for start, size in view.ranges(gap) for byte in range(start, start + size)}
    real = bytes_of(view)
    assert real <= covered
    assert (min(covered), max(covered)) == (min(real), max(real))


def test_ranges_leave_out_holes_but_are_never_countless():
    assert View(0, (3, 5), (1000, 4), 4, (0, 0)).ranges(64) == [(0, 20), (1000, 20), (2000, 20)]
    assert View(0, (10**6,), (1000,), 4, (0, 0)).ranges(64) == [(0, 1000 * 10**6 - 996)]
    assert View(0, (3, 0), (1000, 4), 4, (0, 0)).ranges(64) == []


@seeded
@given(views(), views())
def test_no_overlap_is_missed(a, b):
    assert a.may_overlap(b) or not bytes_of(a) & bytes_of(b)


@seeded
@given(st.lists(st.lists(st.integers(0, 3), max_size=3).map(tuple), min_size=1, max_size=3))
def test_broadcast_agrees_with_numpy(given_shapes):
    try:
        expected = np.broadcast_shapes(*given_shapes)
    except ValueError:
        expected = None
    assert broadcast(given_shapes) == expected


@seeded
@given(st.lists(st.integers(1, 700), min_size=1, max_size=2).map(tuple), st.integers(200, 9000))
def test_tiles_cover_everything_once_within_the_limit(shape, limit):
    ones = (1,) * len(shape)
    extents = planner.tile_extents(shape, math.prod, limit, ones, ones)
    visits = np.zeros(shape, int)
    for box in planner.boxes(shape, extents):
        visits[box] += 1
        assert visits[box].size <= limit
    assert (visits == 1).all()
    assert extents == shape or math.prod(extents) > limit // 3


@seeded
@given(st.permutations(range(3)), st.lists(st.integers(1, 3), min_size=3, max_size=3))
def test_coalescing_keeps_the_elements_and_orders_them(order, steps):
    view = np.arange(120).reshape(4, 5, 6)[tuple(slice(None, None, s) for s in steps)]
    view = view.transpose(order)
    merged = np.lib.stride_tricks.as_strided(view, *planner.coalesced(view.shape, view.strides))
    assert merged.ravel().tolist() == sorted(view.ravel())
    assert merged.ndim == 1 or steps != [1, 1, 1]


def philox_fill(count, offset, per_draw, most_threads=8, block=2):
    """A model of PyTorch's kernel: which thread, draw and lane each element comes from."""
    threads = min(most_threads, -(-count // block) * block)
    sources = [
        (n % threads, offset + n // (threads * per_draw), n // threads % per_draw)
        for n in range(count)
    ]
    return sources, offset + -(-count // (threads * per_draw))


@seeded
@given(st.integers(1, 500), st.integers(1, 200), st.sampled_from([2, 4]))
def test_pieces_of_a_random_fill_continue_each_other(count, most, per_draw):
    sources, offset = [], 0
    for piece in planner.pieces(count, most, period=4 * 8):
        assert piece.start == len(sources)
        more, offset = philox_fill(piece.stop - piece.start, offset, per_draw)
        sources += more
    assert (sources, offset) == philox_fill(count, 0, per_draw)


def test_32_bit_launches_halve_with_the_smaller_half_first():
    def lengths(count):
        launches = planner.launches_32_bit(at_origin([count]), [4])
        return [cut.stop - cut.start for (cut,) in launches]

    assert lengths(2**29) == [2**29]
    assert lengths(2**29 + 1) == [2**28, 2**28 + 1]
    assert lengths(2**30 + 1) == [2**29, 2**28, 2**28 + 1]
