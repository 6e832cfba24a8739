"""Filling tensors on several threads gives what filling them in order does."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tenure.state.tracking import memory

SLICES = st.tuples(st.integers(0, 2), st.integers(0, 63), st.integers(1, 3))


@settings(max_examples=30, deadline=None)
@given(st.lists(SLICES, max_size=8))
def test_views_that_overlap_are_filled_in_their_order(slices):
    plain, threaded = ([torch.zeros(64) for _ in range(3)] for _ in range(2))

    def pairs(bases):
        views = [bases[base][start::step] for base, start, step in slices]
        return [(view, torch.full(view.shape, at + 1.0)) for at, view in enumerate(views)]

    for live, saved in pairs(plain):
        memory.fill(live, saved)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        memory.fill_all(pairs(threaded), least_bytes_for_threads=0)
    finally:
        torch.set_num_threads(threads)
    assert all(map(torch.equal, plain, threaded))
