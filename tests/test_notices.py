import warnings

import pytest

from torch_lifelong.errors import InputWarning
from torch_lifelong.notices import Notice, collecting_notices, merging_notices, warn


def test_a_notice_is_a_warning_from_the_callers_line():
    with pytest.warns(InputWarning, match="^Something was guessed.$") as caught:
        warn("guess", "Something was guessed.")
    assert caught[0].filename == __file__


def test_collected_notices_are_not_warned_of_and_go_to_the_innermost_collector():
    with warnings.catch_warnings(action="error"), collecting_notices() as outer:
        with collecting_notices() as inner:
            warn("a", "First.", column="price", count=2)
        warn("b", "Second.")
    assert (inner, outer) == ([Notice("a", "First.", "price", 2)], [Notice("b", "Second.")])


def test_notices_are_merged_by_code_and_column_whatever_their_wording():
    with collecting_notices() as merged, merging_notices():
        warn("missing", "Price lacks two.", column="price", count=2)
        warn("missing", "Quite other words.", column="price", count=1000)
        warn("missing", "Price lacks two.", column="size", count=2)
        warn("general", "The same in each piece.")
        warn("general", "The same in each piece.")
    assert [(each.code, each.column, each.count) for each in merged] == [
        ("missing", "price", 1002),
        ("missing", "size", 2),
        ("general", None, None),
    ]
    assert merged[0].message == (
        "This applies to 2 of the table's pieces, and to 1,002 rows in all. "
        "In the first piece: Price lacks two."
    )
    assert merged[2].message == "The same in each piece."
