import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from torch_lifelong.numerics.frame import Frame
from torch_lifelong.numerics.summary import merge, summarise


@given(st.integers(0, 10_000), st.integers(1, 12), st.integers(1, 12))
def test_merged_summaries_and_frames_say_what_the_rows_do(seed, first, second):
    values = torch.from_numpy(np.random.default_rng(seed).normal(5, 3, (first + second, 5)))
    values[:, 0] = 0.1
    x, y = values[:, :4], values[:, 4:]
    frame = Frame.of(x[:first], y[:first, 0]).merge(Frame.of(x[first:], y[first:, 0]))
    assert torch.allclose(frame.mean, values.mean(0))
    assert torch.allclose(frame.variance, values.var(0, correction=0))
    assert frame.inverse_scale()[0] == 0

    summary = merge(summarise(x[:first], y[:first]), summarise(x[first:], y[first:]), y.shape[1])
    placed = torch.cat(frame.place(summary), 1)
    rows = torch.cat([frame.design(x), y - y.mean()], 1)
    assert torch.allclose(placed.T @ placed, rows.T @ rows)
    assert len(placed) <= 6
    assert torch.allclose(torch.cat(frame.place(frame.store(placed, summary.n_rows)), 1), placed)
