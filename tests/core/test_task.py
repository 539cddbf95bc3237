import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from torch_lifelong import Task
from torch_lifelong.data.split import split_rows
from torch_lifelong.errors import InputError


@pytest.mark.parametrize(
    ("x", "y", "settings", "message"),
    [
        ([[1.0], [np.inf]], [1, 2], {}, "inf at row 1, column 0"),
        ([[1.0]], [np.nan], {}, "y of task 'a' has nan"),
        (np.empty((0, 3)), [], {}, "has no rows"),
        ([[1.0]], [1, 2], {}, "shape"),
        ([["x"]], [1], {}, "must hold numbers"),
        ([[1.0]], [1], {"kind": "ranking"}, "'ranking'"),
        ([[1.0]], ["yes"], {"kind": "binary"}, "needs two classes"),
        ([[1.0]], [None], {"kind": "multiclass"}, "label None at row 0"),
        ([[1.0]], [5], {"kind": "multiclass", "classes": [1, 2]}, "outside its classes: 5"),
    ],
)
def test_bad_input_is_named(x, y, settings, message):
    with pytest.raises(InputError, match=message):
        Task("a", x, y, **settings)


def test_labels_of_any_container_give_the_same_task():
    for y in ([3, 9, 3], np.array([3.0, 9, 3]), torch.tensor([3, 9, 3]), pd.Series([3, 9, 3])):
        task = Task("a", np.ones((3, 1), np.uint8)[::-1], y, "multiclass")
        assert (task.classes, task.y.tolist()) == ((3, 9), [0, 1, 0])
    assert Task("a", [[1]], [1], "binary").y.tolist() == [1]


@given(st.lists(st.sampled_from("abcd"), min_size=1), st.floats(0, 0.99), st.integers(0, 99))
def test_a_split_loses_no_row_and_trains_on_every_task(names, fraction, seed):
    names = pd.Series(names)
    train, test = split_rows(names, fraction, seed)
    assert sorted([*train, *test]) == list(range(len(names)))
    assert names[train].unique().tolist() == names.unique().tolist()
