import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from torch_lifelong import Task, metrics
from torch_lifelong.metrics.scores import area_under_curve, score


@given(st.lists(st.tuples(st.integers(0, 4), st.booleans()), min_size=1))
def test_auc_matches_scikit_learn_with_ties(pairs):
    scores, labels = zip(*pairs, strict=True)
    found = area_under_curve(torch.tensor(scores), torch.tensor(labels))
    expected = roc_auc_score(labels, scores) if len(set(labels)) == 2 else math.nan
    assert found == pytest.approx(expected, nan_ok=True)


def test_a_label_that_was_never_learned_counts_as_wrong():
    test = Task("a", [[0], [0]], ["b", "new"], "multiclass")
    assert score(torch.tensor([[0.1, 0.9], [0.1, 0.9]]), ("a", "b"), test) == 0.5


@pytest.mark.parametrize("sign", [1, -1])
def test_the_formulas_on_a_worked_example(sign):
    matrix = sign * torch.tensor([[5, math.nan, math.nan], [9, 4, math.nan], [6, 7, math.nan]])
    arrival, final, alone = matrix.diagonal(), matrix[-1], sign * torch.tensor([5.0, 1.0, 2.0])
    assert metrics.ScoreOnArrival()(arrival) == sign * 4.5
    assert metrics.ForwardTransfer(sign > 0)(arrival, alone) == 1.5
    assert metrics.BackwardTransfer(sign > 0)(arrival, final) == 2
    assert metrics.Forgetting(sign > 0)(matrix, final) == 1.5

    running, resumed = metrics.FinalScore(), metrics.FinalScore()
    running.update(final[:1])
    resumed.load_state_dict(running.state_dict())
    resumed.update(final[1:])
    assert (resumed.compute(), resumed.n_undefined) == (sign * 6.5, 1)
