"""Free text beside the numbers."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.sparse import csr_array
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from torch_lifelong import Model, load
from torch_lifelong.core.schema import TOKEN_CODES
from torch_lifelong.data.encode.text import CODES, text_codes, tokens_of
from torch_lifelong.errors import InputWarning
from torch_lifelong.learners import Hierarchical
from torch_lifelong.learners.auto.text import ridges

pytestmark = pytest.mark.filterwarnings("ignore::torch_lifelong.errors.InputWarning")


def table(n=1000, spaced=True):
    """Return notes of eight words out of 60, and what those words add to the target."""
    random = np.random.default_rng(0)
    words = [f"{a}o{b}" for a in "bcdfgh" for b in "klmnprstvz"]
    words = np.array(words if spaced else [chr(0x4E00 + at) for at in range(60)])
    chosen = random.random((n, 60)).argsort(1)[:, :8]
    notes = [(" " * spaced).join(row) for row in words[chosen]]
    rows = pd.DataFrame({"task": np.arange(n) % 5, "note": notes, "x": random.normal(size=n)})
    effect = random.normal(size=60)[chosen].sum(1)
    return rows.assign(y=random.normal(effect + rows.x + rows.task)), effect


@pytest.fixture(scope="module")
def model():
    return Model().learn(table()[0][:700])


def test_the_codes_are_those_that_saved_models_hold():
    assert CODES == TOKEN_CODES
    expected = [3147816428632820, 3606867818313342, 2308484993384448]
    assert text_codes("Not working.", 3) == text_codes(" not  WORKING", 3) == expected
    assert tokens_of("很好 ok")[1:] == ["很", "好", "ok", "很 好", "好 ok"]
    assert tokens_of("हिंदी भाषा")[1:3] == ["हिंदी", "भाषा"]
    assert "มาก" in tokens_of("ดีมาก")


def test_the_ridges_are_those_of_a_dense_solve():
    random = np.random.default_rng(0)
    design, y = random.normal(size=(80, 30)) * (random.random((80, 30)) < 0.2), random.random(80)
    weights, penalties = random.random((80, 3)), random.random(30) + 0.5
    solved = ridges(csr_array(design), y, weights, penalties, np.zeros((30, 3)))
    for slopes, w in zip(solved.T, weights.T, strict=True):
        dense = np.linalg.solve(design.T * w @ design + np.diag(penalties), design.T * w @ y)
        np.testing.assert_allclose(slopes, dense, atol=0.01)


def test_words_count_and_the_intervals_cover(model, tmp_path):
    rows, effect = table()
    model.save(tmp_path)
    test, predicted = rows[700:], load(tmp_path).predict(rows[700:])
    assert (predicted.prediction - test.y).std() < 1.15  # The noise is 1, and the words add 2.2.
    assert 0.85 < test.y.between(predicted.lower, predicted.upper).mean() < 0.96
    served = model.predictor()(test[:3].to_dict("records"))
    np.testing.assert_allclose([row["prediction"] for row in served], predicted.prediction[:3])
    assert np.corrcoef(model.explain(test[:40])["shared", "note"], effect[700:740])[0, 1] > 0.85
    with pytest.warns(InputWarning, match="no column 'note'"):
        without = model.predict(test.drop(columns="note"))
    pd.testing.assert_frame_equal(without, model.predict(test.assign(note=None)))


@pytest.mark.parametrize("spaced", [True, False])
def test_text_alone_is_as_good_as_tf_idf(spaced):
    rows, effect = table(spaced=spaced)
    rows = rows[["note"]].assign(y=effect + np.random.default_rng(1).logistic(size=1000) > 0)
    words = TfidfVectorizer(analyzer="word" if spaced else "char").fit_transform(rows.note)
    peer = LogisticRegression().fit(words[:700], rows.y[:700]).decision_function(words[700:])
    chances = Model(task=None).learn(rows[:700]).predict(rows[700:])["probability"]
    assert roc_auc_score(rows.y[700:], chances) > roc_auc_score(rows.y[700:], peer) - 0.02


def test_words_tell_classes_apart():
    rows, effect = table(600)
    rows["y"] = np.array([*"abc"])[np.argmax([effect, -effect, 1.5 * rows.x + 1], 0)]
    predicted = Model().learn(rows[:450]).predict(rows[450:])["prediction"]
    assert (predicted == rows.y[450:]).mean() > 0.7


def test_noise_and_identifiers_change_nothing():
    rows, effect = table(400)
    rows = rows.assign(y=rows.y - effect, order=[f"order {at}" for at in range(400)])
    rows["code"] = [f"k{at:x}z" for at in range(400)]
    model, plain = Model().learn(rows), Model(features=["x"]).learn(rows)
    assert [feature.type for feature in model.encoding.features] == ["text", "number", "text"]
    np.testing.assert_allclose(model.predict(rows), plain.predict(rows), atol=0.05)
    assert Model(Hierarchical()).learn(rows).encoding.names == ["x"]


def test_a_forgotten_tasks_words_are_gone(model):
    rows = table()[0]
    other = rows[:30].assign(task=9, note=rows.note[:30] + " secret")
    forgetful = Model().learn(rows[:700]).learn(other).forget("9")
    tables = [each.learner.tabular.basis[""].token_table for each in (forgetful, model)]
    torch.testing.assert_close(*tables)
    np.testing.assert_allclose(forgetful.predict(rows[700:]), model.predict(rows[700:]), atol=1e-5)


@pytest.mark.parametrize("first", ["a few rows", "no such column"])
def test_text_may_begin_in_a_later_table(first):
    rows = table()[0]
    model = Model().learn(rows[:15] if first == "a few rows" else rows[:15].drop(columns="note"))
    model.learn(rows[15:700]).learn(rows[15:700])
    assert model.learner.schedule.n_rows == 700
    assert model.score(rows[700:]) < 1.15


@pytest.mark.slow
def test_exports_take_the_codes_of_a_text_and_know_the_parts_of_a_task(tmp_path):
    runtime, rows = pytest.importorskip("onnxruntime"), table(190)[0]
    rows = rows.assign(shop=[f"S/{at % 4}" for at in range(190)], y=rows.y + 3 * rows.task)
    model = Model(task=["shop", "task"]).learn(rows[:180])
    basis = model.learner.tabular.basis[""]
    assert min(basis.level_table.shape[1], basis.token_table.shape[1]) > 20
    rows.loc[186:, "shop"] = "new"
    rows, expected = rows[160:], model.predict(rows[160:])["prediction"].to_numpy()
    width = model.export(tmp_path / "all.onnx")["columns"][0]["width"]
    codes, x = np.array([text_codes(note, width) for note in rows.note]), rows.x.to_numpy()
    cells = {name: rows[name].astype(str).to_numpy(object) for name in ("shop", "task")}
    session = runtime.InferenceSession(tmp_path / "all.onnx")
    (exported,) = session.run(None, cells | {"note": codes, "x": x})
    np.testing.assert_allclose(exported, expected, atol=1e-5)
    # Torch programs take no names. Rows 0 and 20 are of the first task, and only 0 was learned.
    name = model.export(tmp_path / "all.pt2")["tasks"][0]
    assert model.export(name, tmp_path / "one.pt2")["widths"] == {"note": width}
    every, one = (torch.export.load(tmp_path / f"{key}.pt2").module() for key in ("all", "one"))
    codes, x = torch.tensor(codes[::20]), torch.tensor(x[::20])
    np.testing.assert_allclose(every(torch.zeros(2).long(), codes, x), expected[::20], atol=1e-6)
    np.testing.assert_allclose(one(torch.column_stack([codes, x])), expected[::20], atol=1e-6)
