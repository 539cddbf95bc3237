from pathlib import Path

import numpy as np
import pandas as pd
import pyreadstat
import pytest
import torch
from torch.utils.data import TensorDataset

from torch_lifelong import Model, load
from torch_lifelong.data.read import read_table
from torch_lifelong.errors import InputError, InputWarning
from torch_lifelong.learners import Continual, Deep, Hierarchical

pytestmark = pytest.mark.filterwarnings("ignore::torch_lifelong.errors.InputWarning")


def learned(table, **settings):
    return Model(Hierarchical(), "shop", "sold", **settings).learn(table)


def expect_same(model, table, clean_model, clean):
    found, expected = model.predict(table), clean_model.predict(clean)
    assert np.allclose(found.select_dtypes("number"), expected.select_dtypes("number"))


def test_thousands_points_are_known_by_their_column_and_remembered(shops):
    clean = shops.assign(visits=300 + 23 * shops.index, sold=(shops.sold * 30).round())
    typed = clean.astype(str).assign(
        **{
            key: clean[key].map("{:,.0f}".format).str.replace(",", ".")
            for key in ("visits", "sold")
        }
    )
    with pytest.warns(InputWarning, match="mark thousands"):
        model = learned(typed)
    expect_same(model, typed[-1:], learned(clean), clean[-1:])
    expect_same(model, clean[-1:].astype(str), learned(clean), clean[-1:])
    assert learned(typed, decimal="point").encoding.features[-1].fill < 200
    fixed = shops.assign(ratio=[f"{1 + i / 100:.3f}" for i in range(119)] + ["999"])
    assert learned(fixed).encoding.grouped == ()


@pytest.mark.parametrize("code", [-999, -9, -1, 99, 9999, 999.9])
@pytest.mark.parametrize("name", ["price", "sold"])
def test_codes_for_missing_values_are_found_and_can_be_declared(shops, name, code, tmp_path):
    shops = shops.assign(sold=shops.sold / 8)
    coded, clean = (
        shops.assign(**{name: shops[name].mask(shops.index % 9 == 0, v)}) for v in (code, np.nan)
    )
    with pytest.warns(InputWarning, match=f"'{name}' has {code}, unlike"):
        found = learned(coded)
    expect_same(found, coded, learned(clean), clean)
    learned(coded.astype(str), missing={name.upper(): code}).save(tmp_path)
    expect_same(model := load(tmp_path), coded, learned(clean), clean)
    for predictor in (model.predictor(), found.predictor()):
        prediction = predictor(coded.iloc[0].to_dict())["prediction"]
        assert prediction == pytest.approx(model.predict(clean[:1]).prediction[0])


@pytest.mark.slow
def test_codes_are_declared_on_the_command_line(shops, command):
    shops.assign(price=shops.price.astype(object).mask(shops.index < 3, "unknown")).to_csv(
        "t.csv", index=False
    )
    command(
        "train",
        "data.path=t.csv data.task=shop data.target=sold out=a",
        "data.missing=[unknown,7]",
    )
    command("predict", "model=a data.path=t.csv out=p.csv")
    assert "7" in load("a").learner
    assert pd.read_csv("p.csv").price[0] == "unknown"


@pytest.mark.filterwarnings("error")
def test_a_usual_value_that_is_no_outlier_is_no_code(shops):
    model = learned(shops.assign(age=shops.index % 100, step=shops.index % 4 - 1))
    assert model.encoding.names == ["price", "region = north", "region = south", "age", "step"]
    centres = [feature.centre for feature in model.encoding.features[-2:]]
    assert centres == pytest.approx([np.mean(shops.index % 100), 0.5])  # 99 and -1 are counted.


@pytest.mark.parametrize(
    "later", [("Y", "N"), ("TRUE", "false"), (1, 0), (True, False), ("1.0", "0.0"), ("Ja", "Nein")]
)
@pytest.mark.parametrize("first", [("yes", "no"), (1, 0), (True, False)])
def test_flags_may_change_their_spelling(shops, first, later):
    def spelt(pair):
        return shops.assign(
            region=np.where(shops.region == "north", *pair), sold=np.where(shops.sold > 40, *pair)
        )

    model = learned(spelt(first)[:60]).learn(spelt(later)[60:])
    clean = learned(spelt(first)[:60]).learn(spelt(first)[60:])
    assert model.encoding.names == clean.encoding.names
    assert np.allclose(
        model.predict(spelt(later)).probability, clean.predict(spelt(first)).probability
    )
    assert model.predictor()(spelt(later).iloc[0].to_dict()) == pytest.approx(
        clean.predictor()(spelt(first).iloc[0].to_dict())
    )


def test_flags_of_several_spellings_in_one_table_are_two_values(shops):
    is_north, turn = shops.region == "north", shops.index % 3
    mixed = np.where(is_north, np.array(["Yes", "Y", "1"])[turn], np.array(["No", "no", "0"])[turn])
    encoding = learned(shops.assign(region=mixed, sold=mixed[::-1])).encoding
    assert (len(encoding.names), encoding.target.kind) == (3, "binary")


def test_dates_and_times_may_change_their_spelling(shops):
    moments = pd.Timestamp("2024-01-13") + pd.to_timedelta(shops.index * 1501, "min")
    first = shops.assign(day=moments.strftime("%Y%m%d").astype(int), at=moments.strftime("%H:%M"))
    model = learned(first)
    assert [each.type for each in model.encoding.features[-2:]] == ["date", "number"]
    for day in (moments.strftime("%d-%b-%y"), (moments - pd.Timestamp("1899-12-30")).days):
        expect_same(model, shops.assign(day=day, at=moments.strftime("%I:%M:%S %p")), model, first)


@pytest.mark.parametrize("scale", [True, False])
@pytest.mark.parametrize("form", ["double", "single", "zero"])
def test_a_column_that_is_constant_but_for_rounding_has_no_effect(shops, form, scale):
    units = (1 + shops.index % 39).to_numpy(np.float32 if form == "single" else float)
    fee = ((4.99 * units).round(2) / units).astype(float) - 4.99 * (form == "zero")
    assert np.ptp(fee) > 0
    model = learned(shops.assign(fee=fee), scale=scale)
    expect_same(model, shops.assign(fee=5.49), model, shops.assign(fee=fee))


def test_small_differences_that_are_real_are_kept(shops):
    for price in (1e-15 * shops.price, 1.7e9 + shops.price):
        table = shops.assign(price=price)
        assert learned(table).score(table) < 1.5


MORE_HEADERS = [
    "name,EUR,,units\n",
    ",(£),,\n",
    'Which shop?,Its price?,Where?,Sales?\n{"id":1},{"id":2},{"id":3},{"id":4}\n',
]


@pytest.mark.parametrize("more", MORE_HEADERS)
def test_further_header_rows_are_left_out(shops, more, tmp_path):
    names, body = shops.to_csv(index=False).split("\n", 1)
    (tmp_path / "t.csv").write_text(f"{names}\n{more}{body}")
    pd.read_csv(tmp_path / "t.csv", dtype=str, na_filter=False).to_excel(
        tmp_path / "t.xlsx", index=False
    )
    for name in ("t.csv", "t.xlsx"):
        with pytest.warns(InputWarning, match="further header"):
            table = read_table(tmp_path / name, ["shop", "sold"])
        assert table.price.astype(float).tolist() == shops.price.tolist()


@pytest.mark.parametrize("separator", [" ", "\t", ",", "aligned"])
def test_the_output_of_r_is_read_with_its_row_names(shops, separator, tmp_path):
    shops = shops if separator == "aligned" else shops.replace({"york": "new york"})
    text = shops.to_string()
    if separator != "aligned":
        text = shops.rename(str).to_csv(sep=separator, quoting=2, index_label=False)
    (tmp_path / "t.txt").write_text(text)
    expect_same(
        learned(table := read_table(tmp_path / "t.txt", ["shop", "sold"])),
        table,
        learned(shops),
        shops,
    )


def test_stata_and_spss_files_are_read_and_others_are_named(shops, tmp_path):
    coded = shops.assign(region=(shops.region == "north").astype(int))
    labels = {"region": {0: "south", 1: "north"}, "price": {99: "refused"}}
    coded.to_stata(tmp_path / "t.dta", write_index=False, version=118, value_labels=labels)
    pyreadstat.write_sav(coded, tmp_path / "t.sav", variable_value_labels=labels)
    for name in ("t.dta", "t.sav"):
        expect_same(learned(tmp_path / name), shops, learned(shops), shops)
    for name, message in {
        "a.dta": "not a valid Stata",
        "a.sav": "not a valid SPSS",
        "a.rds": "R files",
    }.items():
        (tmp_path / name).write_bytes(b"\0\1")
        with pytest.raises(InputError, match=message):
            read_table(tmp_path / name)


@pytest.mark.parametrize("shape", [(3,), (2, 2)])
def test_arrays_and_a_dataset_may_follow_each_other(shape):
    x, task = (
        torch.randn(40, *shape, generator=torch.Generator().manual_seed(0)),
        torch.arange(40) % 4,
    )
    y = x.flatten(1).sum(1)
    forms = {"x": x, "y": y, "task": task}, TensorDataset(x, y, task)
    for first, later in (forms, forms[::-1]):
        model = Model(Hierarchical()).learn(first).learn(later, repeats=True)
        assert np.allclose(model.predict(later).prediction, y, atol=0.05)


def test_a_split_array_holds_rows_out_or_is_mentioned(command):
    x, split = np.random.default_rng(0).normal(size=(40, 2)), np.repeat(["train", "test"], [28, 12])
    np.savez("t.npz", x=x, y=x.sum(1), task=np.arange(40) % 4, split=split)
    command("train", "data.path=t.npz learner=pooled out=a")
    assert "data.split.column=split" in Path("a/report.html").read_text()
    command("train", "data.path=t.npz learner=pooled out=b data.split.column=split")
    assert pd.read_csv("b/held_out.csv").row.tolist() == list(range(28, 40))
    assert load("a").learner.n_features == load("b").learner.n_features == 2


@pytest.mark.parametrize(
    "name", [name for name in torch.optim.__all__ if name[0].isupper() and name != "Optimizer"]
)
def test_every_optimiser_learns_or_is_refused_at_once(name, shops):
    table = shops[: 6 if name == "LBFGS" else 24].assign(sold=shops.region)
    for make in (
        lambda **options: Deep(**options | {"options": {"max_iter": 2} if name == "LBFGS" else {}}),
        lambda **options: Continual(min_steps=2, **options),
    ):
        if name in ("Muon", "SparseAdam"):
            with pytest.raises(InputError, match=f"{name} takes only"):
                make(optimizer=name)
        else:
            model = Model(make(optimizer=name), "shop", "sold", kind="multiclass").learn(table)
            assert model.predict(table).probability.between(0.5, 1).all()


@pytest.mark.parametrize(
    "cells", ["T F N", "0 1 N", "rs7412 rs429358 rs12", "RM1 RM2 RM10", "1 2 2- 3 3-"]
)
def test_codes_that_look_like_flags_or_money_stay_apart(shops, cells):
    values = np.resize(cells.split(), len(shops))
    encoding = learned(shops.assign(region=values, sold=values), kind="multiclass").encoding
    assert len(encoding.features[1].levels) == len(encoding.target.classes) == len(cells.split())
    if "-" not in cells and "0" not in cells:
        assert learned(shops.assign(sold=values)).encoding.target.kind == "multiclass"


def test_what_training_showed_settles_later_numbers(shops):
    model = learned(shops.assign(at=np.resize(["09:00", "14:30", "18:00"], len(shops))).astype(str))
    later = shops[:3].assign(at=["09:00", "12:00", "18:00"], price=[2, 3, 1.25])
    typed = later.assign(at=[0.375, 0.5, 0.75], price=["2", "3", "1.250"])
    expect_same(model, typed, model, later)
    with pytest.raises(InputError, match="not a valid time, such as"):
        model.predict(later.assign(at="0900"))


def test_a_declared_code_is_a_whole_cell_as_a_number(shops):
    cells = np.resize(["99,000", "9,999", "-$999", "1,087,250"], len(shops))
    model = learned(shops.assign(price=cells), missing=[99, 9999, -999])
    assert model.encoding.features[0].fill == (99_000 + 1_087_250) / 2


def test_real_rows_and_columns_are_not_taken_for_headers_or_row_names(tmp_path):
    (path := tmp_path / "t.csv").write_text(
        "g,y\na,unknown\n" + "".join(f"b,{i}\n" for i in range(8))
    )
    assert len(read_table(path, ["g", "y"])) == 9
    path.write_text("id;g;y\n" + "".join(f"{i};a;{i};0\n" for i in range(8)))
    with pytest.raises(InputError, match="more cells"):
        read_table(path, ["g", "y"])
