"""A column remembers its unit, and converts to it or refuses."""

import numpy as np
import pandas as pd
import pytest

from tests.support.tables import model_of
from torch_lifelong import Model, load
from torch_lifelong.errors import InputError
from torch_lifelong.learners import Hierarchical

pytestmark = pytest.mark.filterwarnings("ignore::torch_lifelong.errors.InputWarning")
AMOUNTS = 5 + np.arange(60) * 7 % 36
FORMS = {
    "plain": AMOUNTS,
    "fractions": AMOUNTS / 100,
    "percent": [f"{each}%" for each in AMOUNTS],
    "dollars": [f"${each}.50" for each in AMOUNTS],
    "american": [f"${each}.50 USD" for each in AMOUNTS],
    "small": AMOUNTS / 45,
    "millions": [f"{each / 10}m" for each in AMOUNTS],
    "races": [f"{each}:{each:02}" for each in AMOUNTS],
    "canadian": [f"CAD {each}" for each in AMOUNTS],
    "kg": [f"{each} kg" for each in AMOUNTS],
    "celsius": [f"{each}°C" for each in AMOUNTS],
    "rooms": [f"{each} rooms" for each in AMOUNTS],
    "minutes": [f"{each} min" for each in AMOUNTS],
    "heights": [f"5'{each % 12}\"" for each in AMOUNTS],
    "laps": [f"01:{each:02}.70" for each in AMOUNTS],
    "short": [f"00:01:{each:02}" for each in AMOUNTS],
    "clock": [f"{each % 24:02}:{each:02}" for each in AMOUNTS],
    "dotted": [f"{each % 24:02}.{each:02}" for each in AMOUNTS],
    "thrice dotted": [f"{each % 24:02}.{each:02}.00" for each in AMOUNTS],
}


def table_of(cells, name="a"):
    return pd.DataFrame({"shop": "s", name: cells, "sold": 2.5 * AMOUNTS[: len(cells)]})


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    saved = {}
    for form, cells in FORMS.items():
        model_of(table_of(cells)).save(folder := tmp_path_factory.mktemp("model"))
        saved[form] = load(folder)
    return saved


def read(model, *cells):
    (feature,) = model.encoding.features
    return feature.values(model.pipeline.read_unlabelled(table_of(cells, feature.name))).tolist()


@pytest.mark.parametrize(
    ("form", "cell", "value"),
    [
        ("percent", "15 %", 0.15),
        ("percent", 15, 0.15),
        ("percent", 0.15, 0.15),
        ("percent", 0, 0),
        ("plain", "15%", 15),
        ("fractions", "15%", 0.15),
        ("plain", "$15", 15),
        ("dollars", "USD 7", 7),
        ("dollars", 7, 7),
        ("canadian", "$7", 7),
        ("canadian", "$7 CAD", 7),
        ("american", "$7", 7),
        ("millions", 2.5, 2.5),
        ("races", "25:30:00", 91_800),
        ("clock", "00:25:30", 1530),
        ("kg", "1,500.0 g", 1.5),
        ("kg", "10lbs", 4.5359237),
        ("kg", "12 KG", 12),
        ("kg", 12, 12),
        ("celsius", "50 °F", 10),
        ("rooms", "1 Room", 1),
        ("minutes", "1.5 hours", 90),
        ("minutes", "1h 30m", 90),
        ("minutes", "45m", 45),
        ("kg", "1 lb 8 oz", 0.680388555),
        ("heights", "6 ft", 72),
        ("heights", "5 ft 11 in", 71),
        ("minutes", "00:20:30", 20.5),
        ("minutes", pd.Timedelta(minutes=20), 20),
        ("laps", "1:46", 106),
        ("laps", "1:46,5", 106.5),
        ("laps", "0:01:46", 106),
        ("laps", 95.5, 95.5),
        ("laps", 90 / 86_400, 90),
        ("laps", "1.5 min", 90),
        ("short", "01:30", 90),
        ("clock", "2:30 pm", 52_200),
        ("dotted", "14.30", 52_200),
        ("thrice dotted", "10.11.12", 36_672),
        ("thrice dotted", "14:30", 52_200),
    ],
)
def test_a_later_cell_is_converted_to_the_columns_unit(models, form, cell, value):
    model = models[form]
    assert read(model, cell) == [pytest.approx(value)]
    record = {"shop": "s", "a": cell}
    expected = model.predict([record])["prediction"][0]
    assert model.predictor()(record)["prediction"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("form", "cell", "message"),
    [
        ("percent", 1, "fraction or a percentage"),
        ("percent", "$15", "column's unit, %"),
        ("dollars", "¥750", r"currency of the column, \$"),
        ("dollars", "HK$7", "currency"),
        ("dollars", "7%", "currency"),
        ("dollars", "7 kg", "currency"),
        ("canadian", "US$7", "currency"),
        ("american", "$20 CAD", "currency of the column, USD"),
        ("dollars", "$20 CAD", "currency"),
        ("small", "0.5%", "learned without one"),
        ("millions", 2_500_000, "millions"),
        ("races", "00:25:30", "minutes and seconds"),
        ("races", "25 min", "minutes and seconds"),
        ("kg", "7 km", "unit, kg"),
        ("kg", "$7", "unit, kg"),
        ("rooms", "7 beds", "unit, room"),
        ("plain", "7 lb", "learned without one"),
        ("plain", "01:30", "learned without one"),
        ("plain", "900%", "learned without one"),
        ("minutes", "01:30", "unit, min"),
        ("clock", "01:46.70", "hours and minutes"),
        ("laps", 1.75, "valid time"),
    ],
)
def test_a_later_cell_in_another_unit_is_refused(models, form, cell, message):
    model, record = models[form], {"shop": "s", "a": cell, "sold": 1}
    for use in (model.predictor(), lambda r: model.predict([r]), lambda r: model.learn([r])):
        with pytest.raises(InputError, match=f"'a'.*{message}"):
            use(record)


@pytest.mark.parametrize("form", ["2024{:02}", "2024-W{:02}"])
def test_a_month_among_weeks_is_refused(form):
    model = model_of(table_of([form.format(week) for week in range(1, 41)], "week"))
    assert read(model, "2024-W05") == read(model, "202405")
    with pytest.raises(InputError, match="may be a month or a week"):
        read(model, "2024-05")


def test_a_target_of_two_parts_refuses_three_that_show_minutes():
    table = table_of(AMOUNTS).assign(sold=FORMS["races"])
    with pytest.raises(InputError, match="minutes and seconds"):
        model_of(table).learn(table[:1].assign(sold="00:25:30"))


def test_a_first_table_may_mix_units_that_convert():
    typed = [f"{1000 * each} g" if each % 3 == 0 else f"{each} kg" for each in AMOUNTS]
    assert model_of(table_of(typed)).encoding.features[0].fill == pytest.approx(AMOUNTS.mean())
    with pytest.raises(InputError, match="'7' has no unit"):
        model_of(table_of([*typed[1:], "7"]))
    named = model_of(table_of([*typed[1:], "5"], "Weight (kg)"))
    assert named.encoding.features[0].fill == pytest.approx(AMOUNTS.mean())


def test_a_currency_that_first_comes_in_a_later_table_is_remembered():
    model = model_of(table_of(AMOUNTS)).learn(table_of(["€5", "€6"]))
    with pytest.raises(InputError, match="currency of the column, €"):
        read(model, "$5")


def test_a_target_keeps_its_unit_and_its_rows_are_known_in_another():
    first = pd.DataFrame({"shop": "s", "a": np.arange(60.0), "sold": FORMS["kg"]})
    model = model_of(first)
    assert model.encoding.target.kind == "regression"
    in_grams = first.assign(sold=[f"{1000 * each}g" for each in AMOUNTS])
    assert model.tasks(in_grams)[0].y.tolist() == AMOUNTS.tolist()
    assert len(model.pipeline.new_rows(in_grams)) == 0
    with pytest.raises(InputError, match=r"'sold'.*unit, kg"):
        model.learn(first.assign(sold=FORMS["dollars"]))


@pytest.mark.parametrize(
    "cells",
    ["500 g|1 l|2 kg", "none|5 mg|10 mg", "1a|1b|1g|2a", "3G|4G|5G", "1 Low|2 Mid", "1|2|3 plus"],
)
def test_labels_with_figures_stay_categories(cells):
    (feature,) = model_of(table_of(np.resize(cells.split("|"), 60))).encoding.features
    assert (feature.type, len(feature.levels)) == ("category", cells.count("|") + 1)


@pytest.mark.parametrize("cells", ["1|2|3|4|U", "1|X|2", "250 ml|500 ml|750 ml"])
def test_a_target_of_grades_or_sizes_has_classes(cells):
    labels = cells.split("|")
    model = model_of(table_of(AMOUNTS).assign(sold=np.resize(labels, 60)))
    assert model.learner.classes(None) == tuple(sorted(labels))
    assert len(model.pipeline.read(table_of(AMOUNTS[:2]).assign(sold=labels[:2]))) == 2


def test_a_rare_letter_among_grades_names_the_kind():
    table = table_of(AMOUNTS).assign(sold=["U", *np.resize(list("1234"), 59)])
    with pytest.raises(InputError, match=r"'U'.*data.kind=multiclass"):
        model_of(table)
    assert len(model_of(table, kind="multiclass").learner.classes(None)) == 5


@pytest.mark.parametrize("kind", [None, "multiclass"])
def test_a_target_of_free_text_is_refused(kind):
    table = table_of(AMOUNTS).assign(sold=[f"It went well on day {i % 45}" for i in range(60)])
    with pytest.raises(InputError, match=r"free text.*data.target"):
        model_of(table, kind=kind)
    answers = table.assign(sold=[f"I agree with point {i % 4}." for i in range(60)])
    assert len(model_of(answers, kind=kind).learner.classes(None)) == 4


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("form", ["{}{}", "{}-{}", "{1}{0}"])
def test_plain_codes_give_no_warning(form):
    codes = [form.format(letter, digit) for letter in "ABC" for digit in "12345"]
    model = Model(Hierarchical(), "shop", "sold").learn(table_of(codes * 4))
    assert len(model.encoding.names) == 15


def test_each_input_names_its_unit(models):
    named = {form: models[form].encoding.features[0].parsed_unit for form in FORMS}
    assert [named[form] for form in ("plain", "dollars", "kg", "laps")] == [
        None,
        "$",
        "kg",
        "seconds",
    ]
