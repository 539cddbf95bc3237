"""What forgetting leaves of a task, and what one task's export holds of the others."""

import pickle
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from torch_lifelong import Model, load
from torch_lifelong.errors import InputError
from torch_lifelong.learners import ELLA, Auto, Hierarchical, Isolated

pytestmark = pytest.mark.filterwarnings("ignore::torch_lifelong.errors.InputWarning")
LEARNERS = {
    "auto": Auto,
    "wide auto": lambda: Auto(full_width=2),
    "hierarchical": Hierarchical,
    "wide hierarchical": lambda: Hierarchical(full_width=2),
    "ella": lambda: ELLA(2),
    "wide ella": lambda: ELLA(2, narrow_width=2),
}


@pytest.fixture
def patients():
    """Eight patients, of whom the third has a ward, a diagnosis and an income like no other's."""
    random = np.random.default_rng(0)
    rows = pd.DataFrame({"task": np.repeat([*"ab", "secret name", *"cdefg"], 12)})
    rows["ward"] = np.repeat(["east", "west", "Secret Ward", *["east", "west"] * 2, "east"], 12)
    rows["illness"] = random.choice(["flu", "cold"], 96)
    rows["income"] = random.normal(50, 5, 96).round(1)
    rows["seen"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(np.arange(96) % 12, "h")
    rows["y"] = rows.income / 5 + 3 * (rows.illness == "flu") + random.normal(size=96)
    rows.loc[24:35, ["illness", "income"]] = ["Secret Illness", 987.25]
    return rows


def others(rows):
    return rows[rows.task != "secret name"]


def expect_no_trace(model, folder):
    model.save(folder)
    saved = b"".join(file.read_bytes() for file in folder.iterdir())
    model = load(folder)
    assert b"secret" not in (saved + pickle.dumps(model.predictor())).lower()
    return model


@pytest.mark.parametrize("learner", LEARNERS)
def test_forgetting_gives_the_model_that_never_saw_the_task(learner, patients, tmp_path):
    settings = {"parent": "ward"} if learner == "auto" else {}
    model, never = (
        Model(LEARNERS[learner](), **settings).learn(rows) for rows in (patients, others(patients))
    )
    model = expect_no_trace(model.forget(["secret name"]), tmp_path)
    for feature, expected in zip(model.encoding.features, never.encoding.features, strict=True):
        numbers = {
            name: pytest.approx(getattr(expected, name)) for name in ("fill", "centre", "scale")
        }
        assert feature == replace(expected, **numbers)
    assert model.pipeline.statistics["illness"] == never.pipeline.statistics["illness"]
    assert model.pipeline.statistics["income"] == pytest.approx(never.pipeline.statistics["income"])
    assert list(model.effects().columns) == list(never.effects().columns)
    np.testing.assert_allclose(model.predict(patients), never.predict(patients), atol=1e-4)
    assert "secret name" in model.learn(patients).learner


@pytest.mark.parametrize("learner", LEARNERS)
def test_a_label_goes_with_the_only_task_that_had_it(learner, patients, tmp_path):
    patients["y"] = np.where(
        patients.income > 53, "high", np.where(patients.illness == "flu", "mid", "low")
    )
    patients.loc[24:25, "y"], patients.loc[24:35, "income"] = "a secret label", 55
    model, never = (Model(LEARNERS[learner]()).learn(rows) for rows in (patients, others(patients)))
    assert "a secret label" in model.learner.classes("a")
    model, rows = expect_no_trace(model.forget("secret name"), tmp_path), others(patients)
    assert model.learner.classes("a") == ("high", "low", "mid")
    assert model.score(rows) > never.score(rows) - 0.03


@pytest.mark.parametrize("key", ["seen", ()])
@pytest.mark.parametrize("scale", [True, False])
def test_unlearning_rows_leaves_nothing_and_the_others_can_still_go(key, scale, patients, tmp_path):
    patients = patients.replace({"secret name": "a", "Secret Ward": "east"})
    patients.loc[24:35, "seen"] += pd.Timedelta(days=1)
    patients.loc[50, "income"] = np.nan
    model, rest = Model(key=key, scale=scale).learn(patients), patients.drop(index=range(24, 36))
    model = expect_no_trace(model.unlearn(patients[24:36]), tmp_path)
    never = Model(key=key, scale=scale).learn(rest)
    for name in never.learner.names:
        torch.testing.assert_close(model.learner.rows_of(name).x, never.learner.rows_of(name).x)
    assert model.unlearn(rest[2:]).learner.schedule.n_rows == 2


@pytest.mark.parametrize("learner", ["auto", "hierarchical"])
def test_a_column_that_only_the_forgotten_task_varied_has_no_effect(learner, patients):
    patients["dose"] = np.where(patients.task == "secret name", patients.index / 7, 0.1)
    patients["y"] = patients.y > patients.y.median()
    model = Model(LEARNERS[learner]()).learn(patients).forget("secret name")
    expected = model.predict(others(patients))["probability"]
    np.testing.assert_allclose(
        model.predict(others(patients).assign(dose=5))["probability"], expected
    )
    assert model.encoding.features[-1].centre == 0.1


def test_forgetting_every_task_leaves_no_encoding(patients, tmp_path):
    Model(Hierarchical()).learn(patients).forget(*patients.task.unique()).save(tmp_path)
    assert b"secret" not in (tmp_path / "model.pt").read_bytes().lower()
    assert load(tmp_path).learn(others(patients)).learner.names == [*"abcdefg"]


def test_a_refused_name_changes_nothing(patients):
    model = Model(Hierarchical()).learn(patients)
    encoding = model.encoding
    with pytest.raises(InputError, match="no task 'nobody'"):
        model.forget("secret name", "nobody")
    assert (model.encoding, len(model.learner.names)) == (encoding, 8)


def test_under_a_network_the_indicator_stays_but_loses_its_name(patients):
    model = Model(Hierarchical(), extractor=nn.Tanh()).learn(patients).forget("secret name")
    assert "secret" not in repr((model.encoding, model.pipeline.statistics)).lower()
    assert model.score(others(patients)) < 1.2


@pytest.mark.parametrize("name", ["2/auto_roles", "2/stored_roles", "1/hierarchical"])
def test_a_model_of_an_earlier_format_forgets(name, tmp_path):
    file = Path(__file__).parents[1] / "saved" / f"{name}.pt"
    for part in file.parent.glob(f"{file.stem}[.-]*"):
        shutil.copy(part, tmp_path)
    own_rows = file.with_suffix(".rows.csv")
    rows = pd.read_csv(own_rows if own_rows.exists() else file.parent / "rows.csv")
    model, plain = load(tmp_path / file.name), load(tmp_path / file.name)
    first = model.learner.names[0]
    plain.learner.forget(first)  # This leaves the encoding as it was.
    assert model.forget(first).encoding != plain.encoding
    rows = rows[rows.shop != first]
    np.testing.assert_allclose(model.predict(rows), plain.predict(rows), rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("make", [Auto, Hierarchical, Isolated])
def test_the_export_of_a_task_holds_no_values_of_others(make, patients, tmp_path):
    patients.loc[:11, "illness"] = "flu"
    model = Model(make(), parent="ward").learn(patients)
    for name in ("a.onnx", "a.pt2") if make is Hierarchical else ("a.pt2",):
        file = tmp_path / name
        about = model.export("a", file)
        assert b"secret" not in file.read_bytes().lower()
    rows = patients[:12].assign(illness=["flu", "cold"] * 6)  # Others make "cold" a common value.
    cells = pd.get_dummies(rows, columns=["ward", "illness"], prefix_sep=" = ")
    cells["seen"] = (rows.seen - pd.Timestamp(0)) / pd.Timedelta(days=1)
    x = torch.tensor(cells.reindex(columns=about["columns"], fill_value=0).to_numpy(float))
    exported = torch.export.load(tmp_path / "a.pt2").module()(x)
    np.testing.assert_allclose(exported, model.predict(rows)["prediction"], atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("are_shared", [True, False])
def test_the_export_of_a_task_has_no_labels_of_others(are_shared, patients, tmp_path):
    patients["y"] = np.array(["low", "mid", "top"])[np.arange(96) % 3]
    if are_shared:
        patients.loc[24, "y"] = "a secret label"
    else:
        patients["y"] += " of " + patients.task
    model = Model(Hierarchical(), features=["income"]).learn(patients)
    for file in (tmp_path / "a.onnx", tmp_path / "a.pt2"):
        classes = model.export("a", file)["classes"]
        assert b"secret" not in file.read_bytes().lower()
        assert classes == sorted(set(patients.y[:12]))
    chances = torch.export.load(file).module()(torch.tensor(patients[["income"]][:12].to_numpy()))
    np.testing.assert_allclose(chances.sum(1), 1)
    assert [classes[at] for at in chances.argmax(1)] == list(
        model.predict(patients[:12])["prediction"]
    )


@pytest.mark.parametrize("learner", ["auto", "hierarchical", "wide hierarchical", "ella"])
@pytest.mark.parametrize("spread", [0, 1 / 7])
def test_a_column_that_only_the_forgotten_task_filled_leaves_no_mean(learner, spread, patients):
    patients["pay"] = (77_000 + spread * patients.index.to_series()).where(patients.income > 900)
    model = Model(LEARNERS[learner]()).learn(patients).forget("secret name")
    pay = model.encoding.features[-1]
    assert (pay.name, pay.fill, pay.centre, pay.scale) == ("pay", 0, 0, 1)
    assert "pay" not in model.pipeline.statistics
    assert model.score(others(patients)) < 1.2


@pytest.mark.parametrize("is_late", [False, True])
def test_empty_cells_follow_the_mean_of_the_tasks_that_are_left(is_late, patients):
    patients["pay"] = patients.task.map({"secret name": 77_000, "g": 31_000})
    model, is_paid = Model(Hierarchical()), patients.pay.notna()
    tables = [patients[~is_paid].drop(columns="pay"), patients[is_paid]] if is_late else [patients]
    for table in tables:
        model.learn(table)
    fills = [model.forget(name).encoding.features[-1].fill for name in ("secret name", "g")]
    assert fills == [31_000, 0]


@pytest.mark.parametrize("learner", ["auto", "hierarchical", "ella"])
def test_a_binary_label_loses_its_name_until_another_takes_its_place(learner, patients, tmp_path):
    patients["y"] = np.where(patients.index.isin(range(24, 30)), "a secret label", "well")
    model = Model(LEARNERS[learner]()).learn(patients)
    assert model.forget("g").learner.classes("a") == ("a secret label", "well")
    model = expect_no_trace(model.forget("secret name"), tmp_path)
    assert set(model.predict(patients[:24])["prediction"]) == {"well"}
    model.learn(patients[:12].assign(y="ill", income=patients.income + 1))
    assert model.learner.classes("b") == model.encoding.target.classes == ("ill", "well")


@pytest.mark.parametrize("learner", ["auto", "hierarchical"])
def test_a_currency_and_a_code_go_with_the_only_task_that_wrote_them(learner, patients):
    patients["fee"] = [f"CHF {n}" if 24 <= n < 36 else str(n) for n in range(96)]
    patients["age"] = np.where(patients.index.isin([25, 26]), -999, 20 + patients.index % 40)
    model = Model(LEARNERS[learner]()).learn(patients)
    for name, expected in (("g", ("CHF", (-999,))), ("secret name", ("", ()))):
        *_, fee, age = model.forget(name).encoding.features
        assert (fee.unit, age.codes) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "suffix"), [(Auto, "pt2"), (Hierarchical, "onnx"), (Isolated, "pt2")]
)
def test_the_export_of_a_task_holds_no_mean_of_another(make, suffix, patients, tmp_path):
    patients["pay"] = (77_000 + patients.index.to_series() / 7).where(patients.income > 900)
    model, file = (
        Model(make(), features=["income", "pay"]).learn(patients),
        tmp_path / f"a.{suffix}",
    )
    mean = np.float64(model.encoding.features[-1].fill).tobytes()
    assert model.export("a", file)["ignored"] == ["pay"]
    assert mean not in file.read_bytes()
    if suffix == "pt2":
        x = torch.tensor(patients[["income", "pay"]][:12].to_numpy())
        expected = model.predict(patients[:12])["prediction"]
        np.testing.assert_allclose(torch.export.load(file).module()(x), expected, atol=1e-6)
    else:
        model.export("secret name", file)
        assert mean in file.read_bytes()
