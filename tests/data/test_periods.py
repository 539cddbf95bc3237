"""Periods, centuries and time zones."""

import numpy as np
import pandas as pd
import pytest

from tests.support.tables import model_of
from torch_lifelong import Model, load
from torch_lifelong.data.split import Rule
from torch_lifelong.data.table import Table
from torch_lifelong.errors import InputError
from torch_lifelong.learners import Hierarchical

pytestmark = pytest.mark.filterwarnings("ignore::torch_lifelong.errors.InputWarning")


def table_of(cells, name="at"):
    return pd.DataFrame({"shop": "s", name: cells, "sold": np.arange(len(cells)) + 0.5})


def read(model, cells):
    (feature,) = model.encoding.features
    days = feature.values(model.pipeline.read_unlabelled(table_of(cells, feature.name)))
    return pd.to_datetime(days, unit="D").round("s").tolist()


def moments(*cells):
    return list(map(pd.Timestamp, cells))


@pytest.mark.parametrize(
    ("first", "later", "start"),
    [
        (range(202340, 202353), 202401, "2024-01-01"),
        ([202051, 202052], "202053", "2020-12-28"),
        (range(202301, 202313), 202402, "2024-02-01"),
        ([20233, 20234, 20241], 20242, "2024-04-01"),
        ([2024013122, 2024013123], 2024020106, "2024-02-01 06:00"),
        ([202401312230, 202401312330], 202402010630, "2024-02-01 06:30"),
        (["2009-10", "2010-11"], "2011-12", "2011-01-01"),
        (["2011-10", "2011-11"], "2011-12", "2011-12-01"),
        (["1998/1999", "1999/2000"], "2000/01", "2000-01-01"),
        (["FY22", "FY23"], "FY 2024", "2024-01-01"),
        (["Q3 FY23", "Q4 FY23"], "FY24 Q2", "2024-04-01"),
        (["3Q23", "4Q23"], "Q1 '24", "2024-01-01"),
        (["2023-H1", "2023-H2"], "H2 2024", "2024-07-01"),
        (["Week 51, 2023", "Week 52, 2023"], "2024 wk 2", "2024-01-08"),
        (["Nov-23", "Dec-23", "Jan-24"], "Feb-24", "2024-02-01"),
    ],
)
def test_a_later_period_is_read_as_those_of_training_were(first, later, start, tmp_path):
    model_of(table_of(first), time="at").save(tmp_path)
    model, record = load(tmp_path), {"shop": "s", "at": later}
    assert read(model, [later]) == moments(start)
    expected = model.predict([record | {"at": start}])["prediction"][0]
    assert model.predictor()(record)["prediction"] == pytest.approx(expected)


@pytest.mark.parametrize("frequency", ["W", "W-WED", "M", "2M", "Q", "D", "h", "min", "s", "ms"])
def test_pandas_periods_are_their_first_moments(frequency):
    periods = pd.period_range("2023-12-25", periods=8, freq=frequency)
    model = model_of(table_of(periods), time="at")
    assert read(model, periods) == periods.start_time.round("s").tolist()


def test_the_name_or_the_setting_tells_early_weeks_from_months():
    early = range(202401, 202410)
    by_name = model_of(table_of(early, "week"))
    by_setting = model_of(table_of(early), time="at", dates="year_week")
    assert read(by_name, [202413]) == read(by_setting, [202413]) == moments("2024-03-25")
    with pytest.raises(InputError, match=r"data\.dates=year_week"):
        read(model_of(table_of(early), time="at"), [202413])


def test_a_part_of_a_table_reads_its_codes_as_the_whole_does():
    model = Model(Hierarchical(), "shop", "sold", time="at")
    rows = model.pipeline.read(table_of(range(202401, 202416)))
    assert model.pipeline.encode(rows.take(np.arange(8)), ()).encoder.features[0].period == "week"


def test_numbers_that_only_resemble_periods_stay_numbers():
    for cells in ([201301, 201304, 201310, 200021], range(200001, 200040)):
        assert model_of(table_of(cells, "postcode")).encoding.features[0].type == "number"


def test_a_key_of_periods_is_known_in_another_spelling():
    weeks = pd.date_range("2023-12-04", periods=8, freq="7D")
    model = model_of(table_of(weeks.strftime("%G%V").astype(int)), time="at", key="at")
    assert len(model.pipeline.new_rows(table_of(weeks.strftime("%G-W%V")))) == 0


def test_days_without_their_year_are_refused():
    with pytest.raises(InputError, match="without its year"):
        model_of(table_of(pd.date_range("2024-01-20", periods=30).strftime("%b-%d")))


@pytest.mark.parametrize(
    ("name", "years", "later"),
    [
        ("at", range(1945, 1996), 1941),
        ("at", range(1950, 1961), 1961),
        ("at", range(1930, 2020), 1935),
        ("at", range(1995, 2025), 2040),
        ("at", range(2020, 2050), 2055),
        ("date_of_birth", range(1928, 1935), 1929),
        ("maturity", range(2045, 2072), 2073),
    ],
)
@pytest.mark.parametrize("form", ["%d/%m/%y", "%Y-%m-%d"])
def test_two_digit_years_take_the_century_that_fits(name, years, later, form):
    dates = pd.to_datetime([f"{year}-03-21" for year in years])
    model = model_of(table_of(cells := dates.strftime(form), name))
    assert read(model, cells) == dates.tolist()
    assert read(model, [f"21/03/{later % 100}"]) == moments(f"{later}-03-21")


@pytest.mark.parametrize("n_dates", [1, 10, 19])
def test_serial_numbers_among_dates_are_dates(n_dates):
    dates = pd.date_range("1990-01-01", periods=20, freq="600D")
    serials = (dates - pd.Timestamp("1899-12-30")).days.astype(str)
    cells = [*dates[:n_dates].strftime("%d %b %Y"), *serials[n_dates:]]
    assert read(model_of(table_of(cells)), cells) == dates.tolist()


HOURS = pd.date_range("2024-01-10", periods=12, freq="h")


@pytest.mark.parametrize(
    ("first", "later", "expected"),
    [
        (HOURS.tz_localize("Europe/Paris"), "2024-07-01 12:00", "2024-07-01 10:00"),
        (HOURS.tz_localize("Europe/Paris"), pd.Timestamp("2024-02-01 12:00"), "2024-02-01 11:00"),
        (HOURS.tz_localize("Europe/Paris"), "2024-07-01T12:00-04:00", "2024-07-01 16:00"),
        (HOURS.tz_localize("Europe/Paris"), "2024-10-27 02:30", None),
        (HOURS.tz_localize("UTC"), "2024-07-01 12:00", "2024-07-01 12:00"),
        (HOURS.strftime("%Y-%m-%dT%H:%M+01:00"), "2024-07-01", "2024-06-30 23:00"),
        (HOURS.strftime("%Y-%m-%dT%H:%M+01:00"), pd.Timestamp("2024-07-01 12:00"), None),
        (HOURS.strftime("%d %b %Y %I:%M %p EST"), "2024-07-01 12:00", None),
        (HOURS, pd.Timestamp("2024-07-01 12:00", tz="Asia/Tokyo"), None),
        (HOURS, "2024-07-01T12:00Z", None),
        (HOURS, pd.Timestamp("2024-07-01", tz="Asia/Tokyo"), "2024-07-01"),
    ],
)
def test_a_time_is_put_in_the_columns_zone_or_refused(first, later, expected, tmp_path):
    model_of(table_of(first)).save(tmp_path)
    model, record = load(tmp_path), {"shop": "s", "at": later}
    if expected is None:
        for predict in (model.predictor(), lambda record: model.predict([record])):
            with pytest.raises(InputError, match="time zone"):
                predict(record)
    else:
        assert read(model, [later]) == moments(expected)
        prediction = model.predict([record])["prediction"][0]
        assert model.predictor()(record)["prediction"] == pytest.approx(prediction)


@pytest.mark.parametrize(
    ("cells", "after"),
    [
        ([202351, 202352, 202401], "2023-12-31"),
        (["2010-11", "2011-12", "2012-13"], "2011-12"),
        (["21/03/50", "21/03/60", "21/03/70"], "01/01/61"),
        (["5 min", "10 min", "1 h"], "10"),
        (HOURS[:3].tz_localize("Asia/Tokyo"), "2024-01-10 01:00"),
    ],
)
def test_a_cut_off_is_read_as_its_column_is(cells, after):
    held_out = Rule("at", after).held_out(Table.of(table_of(cells)), 0.2, 0)
    assert held_out.tolist() == [False, False, True]
