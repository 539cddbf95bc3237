"""Cells as people write them. To fuzz for longer, set FUZZ_EXAMPLES."""

import io
import os
import warnings
from contextlib import suppress
from dataclasses import replace
from datetime import date, datetime, timedelta

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from torch_lifelong.data.encode.features import Feature
from torch_lifelong.data.encode.target import Target, has_code, has_value
from torch_lifelong.data.io import header
from torch_lifelong.data.parse import dates, quantities, sentinels
from torch_lifelong.data.parse.cells import (
    Column,
    are_codes,
    has_no_number,
    read_numbers,
    shown_decimal,
)
from torch_lifelong.data.table import Table
from torch_lifelong.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore::torch_lifelong.errors.InputWarning")
N_EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", 0))
fuzzed = settings(
    max_examples=N_EXAMPLES or 40, derandomize=not N_EXAMPLES, deadline=None, database=None
)


def column(*cells):
    return Column(pd.Series(cells, dtype="string", name="a"))


NUMBERS = {
    1234.5: "US$1,234.50|R$ 1.234,50|1 234,50 zł|CHF 1'234.50|1\u2019234.50|Rs. 1,234.5|1234.5 USD|kr 1.234,50|฿1234.5|EUR1234.5",
    -1234.5: "($1,234.50)|$ (1,234.50)|-£1,234.50|£-1,234.50|1.234,50-|1,234.50- €|\u20131234.5|(1.234,50 €)|- $ 1,234.50",
    0: "$ -|$-|- €|<1",
    12: "12,-|CHF 12.\u2013|12,-- €|12+|12 or more|≥12|>= 12|>11|under 13",
    -0.05: "(5%)|-5 %|(5.0)%",
    1234567: "12,34,567|₹12,34,567.00",
    2500: "$2.5k|\uff12\uff15\uff10\uff10円",
    52_200: "14:30|2:30 PM|02:30:00 p.m.|14h30|2.30pm",
    0.0001: "0:00:00.0001|<0.0001",
}


@pytest.mark.parametrize("value", NUMBERS)
def test_numbers(value):
    for cell in NUMBERS[value].split("|"):
        assert read_numbers(column(cell, "NA"), None)[0] == pytest.approx(value), cell


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (("$5", "€5"), "not in the currency of"),
        (("USD 5", "5 EUR"), "not in the currency of"),
        (("US$5", "HK$5"), "not in the currency of"),
        (("5.00", "5.00 CR"), "credit or a debit"),
        (("1:02:03", "59:30"), "minutes and seconds"),
        (("5", "$"), "not a number"),
        (("5", "5k"), "not a number"),
        (("5", "٣"), "not a number"),
    ],
)
def test_numbers_in_doubt_are_refused(cells, message):
    with pytest.raises(InputError, match=message):
        read_numbers(column(*cells), None)


@pytest.mark.parametrize(
    "cells", ["R1 R2 R3", "<50 >=50", "0 1+", "5K 10K", "A+ B+ O-", "1-2 3-5 6+"]
)
def test_labels_are_no_numbers(cells):
    assert not column(*cells.split()).looks_numeric


DATES = {
    "2024-01-31": "20240131|31JAN2024|2024-Jan-31|Jan-31-2024|31. 1. 2024|31st of January, 2024|2024年1月31日|2024-W05-3|Wed, 31/01/24|2024. 1. 31.|45322|1706659200",
    "2024-04-01": "Apr-24|Apr '24|04/2024|2024/04|2024M04|2024Q2|Q2 2024|2024-q2|April, 2024|2024 Apr",
    "2024-09-30 15:00": "Sept 30, 2024 at 3:00\u202fPM|2024/9/30 3 p.m.|30/Sep/2024:17:00:00 +0200|Mon Sep 30 15:00:00 UTC 2024|30SEP2024:15:00:00|20240930T150000Z|2024-09-30 11:00 EDT|2024-09-30 15:00:00+00",
}


@pytest.mark.parametrize("day", DATES)
def test_dates(day):
    expected = (pd.Timestamp(day) - pd.Timestamp(0)) / pd.Timedelta(days=1)
    for cell in DATES[day].split("|"):
        assert dates.days(column(cell, ""), None, near=19_500)[0] == expected, cell
        assert cell.isdigit() or dates.looks_like_dates(column(cell)), cell


@pytest.mark.parametrize(
    "cell",
    [
        "marketing 2024",
        "2024-02-30",
        "2024-01-31 25:00",
        "31 Jan 2024 3:00 XYZ",
        "2024-W60",
        "Sep 30 15:00:00",
        "12",
    ],
)
def test_what_is_no_date_is_refused(cell):
    with pytest.raises(InputError, match="not a date"):
        dates.days(column(cell), None, near=19_500)


@fuzzed
@given(
    st.lists(st.integers(-(10**11), 10**11), min_size=1, max_size=4),
    st.sampled_from([".", ".,", ".'", ". ", ",", ",.", ",\u00a0"]),
    st.sampled_from(["{}", "${}", "US$ {}", "{} €", "{} kr.", "EUR {}", "{}CHF", "R {}", "{} 円"]),
    st.sampled_from(["-{}", "({})", "{}-", "\u2212{}"]),
    st.booleans(),
)
def test_any_amount_is_read_rightly(cents, marks, money, minus, is_inside):
    def written(value):
        digits = f"{abs(value) / 100:,.2f}".translate({ord(","): marks[1:], ord("."): marks[0]})
        sign = minus if value < 0 else "{}"
        return money.format(sign.format(digits)) if is_inside else sign.format(money.format(digits))

    cells = column(*map(written, cents))
    assert cells.looks_numeric
    assert read_numbers(cells, None).tolist() == [each / 100 for each in cents]


@fuzzed
@given(
    st.lists(st.datetimes(datetime(1969, 1, 1), datetime(2068, 1, 1)), min_size=1, max_size=4),
    st.sampled_from(
        [
            "%Y-%m-%d",
            "%Y/%-m/%-d",
            "%d.%m.%Y",
            "%-m/%-d/%y",
            "%d-%m-%y",
            "%y-%m-%d",
            "%-d %b %Y",
            "%A, %B %-d, %Y",
            "%d%b%y",
            "%G-W%V-%u",
        ]
    ),
    st.sampled_from([" %H:%M:%S", " %-I:%M:%S %p", " %H:%M:%S UTC", ", %-H:%M:%S"]),
)
def test_any_dates_are_read_rightly_or_refused_as_unclear(moments, form, clock):
    form += clock * ("W" not in form)
    cells = [each.strftime(form) for each in moments]
    expected = [
        (datetime.strptime(each, form.replace("%-", "%")) - datetime(1970, 1, 1)) / timedelta(1)
        for each in cells
    ]
    try:
        found = dates.days(column(*cells), None, calendar=dates.Calendar())
    except InputError as error:
        assert "several ways" in str(error)  # noqa: PT017
        order = {"%d": "day_first", "%-": "month_first", "%y": "year_first"}[form[:2]]
        found = dates.days(column(*cells), order, calendar=dates.Calendar())
    assert found.tolist() == pytest.approx(expected, abs=1e-9)


PIECES = [
    *"0123456789.,-+()%$€ :/'<>eETZkh\u2212\u00a0²٣\n\\\"",
    "USD",
    "Jan",
    "pm",
    "2024",
    "000",
    "inf",
    "days ",
    "Q",
    "W",
    "CR",
    "kg",
    "FY",
    "--",
    "NA",
    "9" * 400,
]
CELLS = st.lists(st.sampled_from(PIECES), max_size=9).map("".join) | st.text(max_size=6)


@pytest.mark.slow
@fuzzed
@given(
    st.lists(CELLS, min_size=1, max_size=3),
    st.sampled_from([None, ".", ","]),
    st.sampled_from([None, *dates.ORDERS]),
)
def test_any_cells_give_values_or_an_input_error(cells, decimal, order):
    found = column(*cells)
    found.looks_numeric, are_codes(found), shown_decimal([found])
    dates.looks_like_dates(found), dates.are_compact(found), dates.shown_order(found.text)
    for read, is_empty in (
        (lambda: read_numbers(found, decimal), has_no_number),
        (lambda: dates.days(found, order, near=19_500), dates.has_no_date),
    ):
        with suppress(InputError), warnings.catch_warnings(action="error", category=RuntimeWarning):
            assert (np.isfinite(read()) != is_empty(found.text)).all()


ENDINGS = [
    "",
    "",
    "",
    "%",
    " kg",
    "g",
    " lb",
    "°F",
    " min",
    " rooms",
    "h 5m",
    " €",
    "+",
    ".70",
    ".00",
    "Z",
]
STEMS = [
    "5",
    "0",
    "0.5",
    "-999",
    "99",
    "1,5",
    "1:46",
    "18.00",
    "08.30",
    "25:61",
    "45322",
    "--",
    "X",
]
STEMS += ["202401", "202453", "20241", "2011-12", "2023-24", "FY24", "Jan-31", "21/03/52", "<3"]
STEMS += ["2024-10-27 02:30", "9999-12-31 23:59+14:00", "0001-01-01", "1 Jan 2024 3:00 +99", ""]
TYPED = st.tuples(st.sampled_from(STEMS), st.sampled_from(ENDINGS)).map("".join)
ALIKE = st.tuples(
    st.lists(st.sampled_from(STEMS), min_size=1, max_size=3), st.sampled_from(ENDINGS)
)
COLUMNS = st.lists(TYPED | CELLS, min_size=1, max_size=3) | ALIKE.map(
    lambda alike: [stem + alike[1] for stem in alike[0]]
)


@pytest.mark.slow
@fuzzed
@given(COLUMNS, COLUMNS, st.booleans(), st.sampled_from([None, "Europe/Paris", "+05:30"]))
def test_any_later_cells_give_values_or_an_input_error(first, later, flag, zone):
    def table(cells):
        rows = Table.of(pd.DataFrame({"a": pd.Series(cells, dtype="string")}))
        return replace(rows, names=pd.Series("task", rows.rows.index))

    def labelled(cells):
        rows = table(cells)
        return rows.without(~has_value(rows.column("a")) | has_code(rows.column("a"), "all"))

    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        with suppress(InputError):
            settings = {"categorical": False, "scale": flag, "asked": True, "is_time": flag}
            if feature := Feature.fit(table(first * 6), "a", **settings):
                feature = replace(feature, zone=zone or feature.zone)
                assert not np.isinf(feature.grown(table(later)).parse(table(later))).any()
        with suppress(InputError):
            rows, more = labelled(first * 6), labelled(later)
            if len(rows) and len(more):
                target = Target.fit(rows, "a", None, None).grown(more, is_guess=flag)
                assert target.read(more).notna().all()


@fuzzed
@given(
    st.lists(
        st.tuples(
            st.integers(1, 10**6), st.sampled_from([("g", 1), (" KG", 1e3), (" lbs", 453.59237)])
        ),
        min_size=1,
        max_size=4,
    )
)
def test_any_masses_are_converted_rightly(masses):
    cells = column(*(f"{tenths / 10:,.1f}{unit}" for tenths, (unit, _) in masses))
    expected = [tenths / 10 * grams / 1000 for tenths, (_, grams) in masses]
    assert cells.looks_numeric
    assert quantities.read(cells, None, "kg", None).tolist() == pytest.approx(expected)


@fuzzed
@given(st.lists(st.integers(0, 500_000), min_size=1, max_size=4), st.sampled_from(".,"))
def test_any_lap_times_are_read_rightly(hundredths, mark):
    def written(time):
        return f"{time // 6000}:{time // 100 % 60:02}{mark}{time % 100:02}"

    cells = column(*map(written, hundredths))
    seconds = quantities.read(cells, None, quantities.shown_unit(cells), None)
    assert (100 * seconds).tolist() == pytest.approx(hundredths)


@fuzzed
@given(st.dates(date(1950, 1, 1), date(2090, 1, 1)), st.integers(14, 60))
def test_any_run_of_week_codes_is_a_week_apart(day, n_weeks):
    weeks = pd.date_range(day - timedelta(day.weekday()), periods=n_weeks, freq="7D")
    table = Table.of(pd.DataFrame({"a": weeks.strftime("%G%V").astype(int)}))
    feature = Feature.fit(table, "a", categorical=False, scale=True, asked=True, is_time=True)
    assert feature.values(table).tolist() == (weeks - pd.Timestamp(0)).days.tolist()


@fuzzed
@given(
    st.lists(
        st.tuples(
            st.sampled_from([-9999, -999, -99.9, -9, -1, 0, 1, 98, 99, 999, np.nan])
            | st.floats(-1e4, 1e4),
            st.integers(1, 12),
        ),
        max_size=25,
    ),
    st.none() | st.tuples(st.floats(-100, 100), st.none() | st.floats(0.01, 100), st.booleans()),
)
def test_only_the_usual_codes_are_ever_taken_for_missing_values(runs, training):
    values = np.array([value for value, count in runs for _ in range(count)], float)
    known = training and sentinels.Known(quantities.Usual(*training[:2]), training[2])
    with suppress(InputError), np.errstate(divide="raise", invalid="raise"):
        codes = sentinels.find(Column(pd.Series(values)), values, "all", known)
        assert set(codes) <= sentinels.SUSPECTS["all"]
        assert all(sentinels.is_code(values, (code,)).any() for code in codes)


@fuzzed
@given(
    st.lists(
        st.tuples(st.text('ab ,;é"', min_size=1).filter(str.strip), st.integers(-99, 99)),
        min_size=1,
        max_size=8,
    ),
    st.sampled_from(header.SEPARATORS),
    st.sampled_from(["", "Sales, by g and y\n", "\n\n", "a;b;c;d\n\n"]),
    st.lists(st.integers(0, 3), min_size=9, max_size=9),
    st.sampled_from(["\n", "\r\n"]),
)
def test_any_layout_gives_the_same_cells(rows, separator, title, ends, newline):
    lines = [
        "g" + separator + "y",
        *('"{}"{}{}'.format(g.replace('"', '""'), separator, y) for g, y in rows),
    ]
    text = title + "".join(
        line + separator * end + newline for line, end in zip(lines, ends, strict=False)
    )
    (table,) = header.delimited_chunks(io.StringIO(text, ""), ["g", "y"])
    assert table.to_numpy().tolist() == [[g, str(y)] for g, y in rows]


@fuzzed
@given(st.lists(st.sampled_from([*'gy1,;\t| "\n\r', "g,y\n", "a,1\n"]), max_size=40).map("".join))
def test_any_text_gives_a_table_or_an_error_that_the_reader_words(text):
    with suppress(InputError, pd.errors.ParserError):
        for table in header.delimited_chunks(io.StringIO(text, ""), ["g", "y"]):
            assert table.notna().all(axis=None)
