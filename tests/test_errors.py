import pandas as pd
import pytest

from torch_lifelong import Model
from torch_lifelong.errors import InputError, InputWarning, require_count, require_positive
from torch_lifelong.learners import Isolated


def test_a_warning_points_at_the_callers_line():
    table = pd.DataFrame({"task": "a", "x": [1, 2, 3], "blank": "", "y": [2.0, 4.5, 6.0]})
    with pytest.warns(InputWarning, match="'blank' is empty") as caught:
        Model(Isolated()).learn(table)
    assert caught[0].filename == __file__


@pytest.mark.parametrize("check", [require_count, require_positive])
def test_only_an_optional_setting_may_be_none(check):
    check("size", None, optional=True)
    for value, optional in ((None, False), (0, True), ("1", True)):
        with pytest.raises(InputError, match="size must be"):
            check("size", value, optional=optional)
