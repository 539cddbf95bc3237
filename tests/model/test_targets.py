import json
import pickle
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest

from torch_lifelong import Model, load
from torch_lifelong.data.large import chunks
from torch_lifelong.errors import InputError, InputWarning
from torch_lifelong.learners import Auto, Hierarchical
from torch_lifelong.model.persist import storage

pytestmark = pytest.mark.filterwarnings("ignore::torch_lifelong.errors.InputWarning")
TARGETS = ["sold", "late", "mood"]
MOODS = ["bad", "fair", "good"]


def orders(n=90, seed=0):
    random = np.random.default_rng(seed)
    shop, x = random.integers(3, size=n), random.normal(size=n)
    table = {
        "task": np.array(["york", "leeds", "secret"])[shop],
        "x": x,
        "sold": np.where(random.random(n) < 0.2, np.nan, 5 + shop + x + random.normal(size=n)),
        "late": np.where(x + random.normal(size=n) > 0, "yes", "no"),
        "mood": np.array(MOODS)[np.digitize(x + random.normal(size=n), [-1, 1])],
    }
    return pd.DataFrame(table).assign(late=lambda rows: rows.late.where(shop < 2))


def joint(make=Hierarchical, **settings):
    return Model(make(), target=TARGETS, levels={"mood": MOODS}, **settings)


def alone(name, *tables):
    model = Model(Hierarchical(), target=name, levels=MOODS if name == "mood" else None)
    for table in tables:
        model.learn(table[["task", "x", name]])
    return model


ROWS = orders(8, 5)[["task", "x"]].set_axis([3, 3, 1, 0, 9, 8, 7, 7])


def test_each_target_is_predicted_and_scored_as_by_a_model_of_its_own():
    model = joint().learn(orders())
    options = {
        "sold": {"quantiles": [0.9]},
        "late": {"threshold": 0.1},
        "mood": {"quantiles": [0.9]},
    }
    singles = {name: alone(name, orders()) for name in TARGETS}
    parts = [singles[n].predict(ROWS, **options[n]).add_prefix(f"{n}_") for n in TARGETS]
    found = model.predict(ROWS, quantiles=[0.9], threshold=0.1)
    pd.testing.assert_frame_equal(found, pd.concat(parts, axis=1))
    assert model.predict(pl.from_pandas(ROWS), quantiles=[0.9]).columns == list(found)
    predictor = pickle.loads(pickle.dumps(model.predictor(quantiles=[0.9], threshold=0.1)))
    served = pd.DataFrame(predictor(ROWS.to_dict("records")), ROWS.index)
    pd.testing.assert_frame_equal(served[list(found)].astype(found.dtypes), found)
    answer = predictor({"task": "secret", "x": 0})
    assert (answer["sold_new_task"], answer["late_new_task"]) == (False, True)
    test = orders(40, 1).drop(columns="mood")
    assert model.score(test) == {name: singles[name].score(test) for name in ("sold", "late")}


def test_a_later_table_may_lack_a_target_or_fill_one_in():
    first, later = orders(), orders(30, 1)
    model = joint().learn(first)
    with pytest.warns(InputWarning, match="no values of the target '(sold|mood)'"):
        model.learn(later.drop(columns="sold").assign(mood=None))
    pd.testing.assert_frame_equal(
        model.for_target("sold").predict(ROWS), alone("sold", first).predict(ROWS)
    )
    model.learn(pd.concat([later, model.predict(later)], axis=1))
    for name in TARGETS:
        expected = alone(name, first, later).predict(ROWS)
        pd.testing.assert_frame_equal(model.for_target(name).predict(ROWS), expected)


def test_what_one_target_refuses_no_target_learns():
    model, later = joint().learn(orders()), orders(30, 1)
    before = model.predict(ROWS)
    for table, settings, message in [
        (later.assign(mood="superb"), {}, "'superb' is not one of the levels"),
        (later.drop(columns=TARGETS), {}, "no column 'sold'"),
        (later, {"add": ["late"]}, "'late' is a target"),
    ]:
        with pytest.raises(InputError, match=message):
            model.learn(table, **settings)
    model.for_target("mood").learner.absorb_batch = model.for_target("mood").learner.learn_many = (
        None
    )
    with pytest.raises(TypeError):
        model.learn(later)
    pd.testing.assert_frame_equal(model.predict(ROWS), before)


def test_a_warning_comes_once_and_names_its_target():
    model = joint().learn(orders())
    for task, start in (("hull", "No task"), ("secret", "For 'late': No task")):
        with warnings.catch_warnings(record=True, action="always") as caught:
            model.predict({"task": task, "x": 0})
        assert [str(each.message).startswith(start) for each in caught] == [True]


@pytest.mark.parametrize("store", [False, True])
def test_one_file_is_saved_updated_and_rid_of_a_task(store, tmp_path):
    model = joint().learn(orders())
    model.save(tmp_path, store=store)
    opened = load(tmp_path).learn(orders(30, 1))
    opened.save(tmp_path)
    opened = load(tmp_path)
    pd.testing.assert_frame_equal(opened.predict(ROWS), model.learn(orders(30, 1)).predict(ROWS))
    with pytest.raises(InputError, match="also holds other targets"):
        opened.for_target("sold").save(tmp_path)
    with pytest.raises(InputError, match="no task 'hull'"):
        opened.forget("york", "hull")
    opened.forget("secret").save(tmp_path)
    assert not any(b"secret" in file.read_bytes() for file in tmp_path.iterdir())
    pd.testing.assert_frame_equal(
        load(tmp_path).predict(ROWS), model.forget("secret").predict(ROWS)
    )


def test_a_target_whose_tasks_are_all_forgotten_is_left_out_until_it_learns_again():
    model = joint().learn(orders()).forget("york", "leeds")
    with pytest.warns(InputWarning, match="'late', so it is not predicted"):
        assert "late_prediction" not in model.predict(ROWS)
    assert "late_prediction" in model.learn(orders()).predict(ROWS)


@pytest.mark.slow
@pytest.mark.parametrize("key", [(), "id"])
def test_rows_are_unlearned_from_the_targets_that_have_them(key):
    table = orders(27).assign(id=range(27))
    model = joint(Auto, key=key, ignore=[] if key else ["id"]).learn(table)
    with pytest.raises(InputError, match="holds no row"):
        model.unlearn(pd.concat([table[:8], table[:1].assign(id=99, x=9.0)]))
    model.unlearn(table[:8][["task", "id"]] if key else table[:8])
    for name in TARGETS:
        learner = model.for_target(name).learner
        assert sum(len(learner.rows_of(task)) for task in learner.names) == table[name][8:].count()


def test_large_files_are_learned_and_predicted_in_pieces(tmp_path, monkeypatch):
    orders().to_csv(tmp_path / "first.csv", index=False)
    later = orders(30, 1).query("task != 'secret'").drop(columns="sold")
    later.to_csv(tmp_path / "later.csv", index=False)
    monkeypatch.setattr(chunks, "LARGE", 0)
    monkeypatch.setattr(storage, "SPILLED_BYTES", 0)
    model = joint().learn(tmp_path / "first.csv")
    model.save(tmp_path / "m", store=True)
    model.forget("secret").learn(tmp_path / "later.csv").save(tmp_path / "m")
    assert not any(b"secret" in file.read_bytes() for file in (tmp_path / "m").iterdir())
    found = load(tmp_path / "m").predict(tmp_path / "later.csv")
    pd.testing.assert_frame_equal(found, model.predict(later).set_axis(found.index))


def test_what_needs_one_target_says_how_to_choose_it():
    model = joint().learn(orders())
    for use in (model.effects, lambda: model.explain(ROWS), lambda: model.export("a.onnx")):
        with pytest.raises(InputError, match=r"needs one target.*for_target\('sold'\)"):
            use()
    pd.testing.assert_frame_equal(
        model.for_target("sold").effects(), alone("sold", orders()).effects()
    )
    with pytest.raises(InputError, match="Did you mean 'sold'"):
        model.for_target("sol")
    with pytest.raises(InputError, match="'sale', which is not a target"):
        Model(target=TARGETS, kind={"sale": "count"})
    with pytest.raises(InputError, match="different ones"):
        Model(target=["sold", "Sold"])
    with pytest.raises(InputError, match="No row has values in both 'task' and 'late'"):
        joint().learn(orders().assign(late=None))


@pytest.mark.slow
def test_the_commands_share_one_model(command):
    orders().to_csv("first.csv", index=False)
    orders(30, 1).drop(columns="sold").to_csv("later.csv", index=False)
    settings = "data.task=task data.target=[sold,late,mood] data.levels={mood:[bad,fair,good]}"
    train = f"data.path=first.csv {settings} learner=hierarchical baselines=false out=m"
    command("train", train)
    saved = Path("m/model.pt").read_bytes()
    command("train", train)
    assert [file.read_bytes() for file in Path("m").rglob("*.pt")] == [saved]
    summaries = json.loads(Path("m/summary.json").read_text())["targets"]
    assert [summaries[name]["metric"] for name in TARGETS] == ["rmse", "auc", "rmse"]
    before = load("m").predict(ROWS).filter(["sold_prediction", "late_probability"])
    command("train", "model=m data.path=later.csv baselines=false out=next")
    command("update", "model=m data.path=later.csv")
    for folder in ("m", "next"):
        is_same = load(folder).predict(ROWS)[list(before)] == before
        assert is_same.all().tolist() == [True, False]
    command("forget", "model=m tasks=[secret] out=fewer")
    expected = load("fewer").predict(pd.read_csv("later.csv"))
    for engine in ("memory", "arrow"):
        command("predict", f"model=fewer data.path=later.csv engine={engine} out=found.csv")
        found = pd.read_csv("found.csv")[list(expected)].astype(expected.dtypes)
        pd.testing.assert_frame_equal(found, expected)
    command("export", "model=m data.target=sold task=york out=york.pt2")
    assert Path("york.pt2").exists()
