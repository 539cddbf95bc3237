import numpy as np
import onnxruntime
import pandas as pd
import pyarrow as pa
import pytest
import torch

from torch_lifelong import Model, load
from torch_lifelong.data.encode.scale import Scale
from torch_lifelong.errors import InputError
from torch_lifelong.learners import ELLA, Auto, Hierarchical, Isolated

pytestmark = pytest.mark.filterwarnings("ignore::torch_lifelong.errors.InputWarning")
WORDS = ["none", "poor", "fair", "good", "great"]
FAR = pd.DataFrame({"task": ["a", "b", "new", "a"], "x": [-30.0, 30.0, 0.0, -0.7]})


def ratings(n=180, seed=0, step=1.0):
    random = np.random.default_rng(seed)
    task, x = random.integers(6, size=n), random.normal(size=n)
    y = np.round((3.4 + task / 8 + 0.7 * x + random.normal(0, 0.9, n)) / step) * step
    return pd.DataFrame({"task": np.array(list("abcdef"))[task], "x": x, "y": y.clip(1, 5)})


def worded(table):
    return table.assign(y=np.array(WORDS)[table.y.astype(int) - 1])


def test_bounding_agrees_with_a_search_of_the_steps():
    steps, random = np.array([1, 1.5, 3, 4, 5]), np.random.default_rng(0)
    means, widths = random.uniform(-1, 7, 300), random.exponential(1, (300, 1))
    values = means[:, None] + widths * [0, -0.4, 0.4, -1, 1, 0.7]
    for row, found in zip(values, Scale(tuple(steps)).bounded(values, [0.5, 0.9]), strict=True):
        mean = min(max(row[0], 1), 5)
        nearest, quantile = (steps[np.abs(steps - value).argmin()] for value in (mean, row[5]))
        narrow = [nearest, *steps[(row[1] <= steps) & (steps <= row[2])]]
        wide = [*steps[(row[3] <= steps) & (steps <= row[4])]]
        wide += [steps[steps <= mean].max(), steps[steps >= mean].min()]
        assert found.tolist() == [mean, min(narrow), max(narrow), min(wide), max(wide), quantile]


@pytest.mark.parametrize(("make", "step"), [(Auto, 1), (Hierarchical, 1), (Hierarchical, 0.5)])
def test_intervals_lie_on_the_steps_and_cover_as_asked(make, step):
    model, test = (
        Model(make(), kind="ordinal").learn(ratings(400, step=step)),
        ratings(2000, 1, step),
    )
    found = model.predict(test, [0.5, 0.9], quantiles=[0.1, 0.999])
    assert found.iloc[:, 1:].isin(np.arange(1, 5.1, step)).all(axis=None)
    assert found.prediction.between(found["lower_0.9"], found["upper_0.9"]).all()
    for level in (0.5, 0.9):
        covered = test.y.between(found[f"lower_{level}"], found[f"upper_{level}"])
        assert covered.mean() == pytest.approx(level, abs=0.07)
    assert model.check(test).rows.is_far.sum() == len(model.check(test).tasks) == 0


@pytest.mark.parametrize("make", [ELLA, Isolated])
def test_any_regression_learner_predicts_its_clipped_mean(make):
    plain = Model(make()).learn(ratings()).predict(FAR).prediction
    assert plain.min() < 1 < 5 < plain.max()
    found = Model(make(), kind="ordinal").learn(ratings()).predict(FAR).prediction
    assert np.allclose(found, plain.clip(1, 5))


@pytest.mark.parametrize("source", ["levels", "categorical"])
def test_named_levels_are_learned_as_their_positions(source, tmp_path):
    numbers, table = Model(Hierarchical(), kind="ordinal").learn(ratings()), worded(ratings())
    if source == "levels":
        model = Model(Hierarchical(), levels=WORDS).learn(table.assign(y=table.y.str.upper()))
    else:
        ordered = pd.Categorical(table.y, WORDS, ordered=True)
        model = Model(Hierarchical(), kind="ordinal").learn(table.assign(y=ordered))
    model.save(tmp_path)
    model = load(tmp_path)
    found, expected = (each.predict(FAR, quantiles=[0.3]) for each in (model, numbers))
    assert np.allclose(found.position, expected.prediction)
    for name, column in expected.items():
        assert found[name].tolist() == [WORDS[round(value) - 1] for value in column]
    served = pd.DataFrame(model.predictor(quantiles=[0.3])(FAR.to_dict("records")))
    pd.testing.assert_frame_equal(served.drop(columns="new_task").astype(found.dtypes), found)
    test = ratings(60, 1)
    assert model.score(worded(test)) == pytest.approx(numbers.score(test))
    assert set(model.prequential(worded(test)).prediction) <= set(WORDS)


def test_categoricals_of_numbers_and_of_bins_keep_their_unseen_levels():
    table = ratings().query("y > 1")
    stars = pd.Categorical(table.y.astype(int), [5, 4, 3, 2, 1], ordered=True)
    model = Model(Hierarchical(), kind="ordinal").learn(table.assign(y=stars))
    assert model.predict(FAR).prediction[:2].tolist() == [1, 5]
    model = Model(Hierarchical(), kind="ordinal").learn(
        table.assign(y=pd.cut(table.y, [0, 1, 3, 5]))
    )
    assert model.predict(FAR).prediction[:2].tolist() == ["(0, 1]", "(3, 5]"]


def test_levels_that_mix_words_and_numbers_are_all_text():
    table = ratings().astype({"y": int}).astype({"y": str}).replace({"y": {"1": "U"}})
    model = Model(Hierarchical(), levels=["U", 2, 3, 4, 5]).learn(table)
    assert model.predict(pa.table(FAR))["prediction"].to_pylist()[:2] == ["U", "5"]


@pytest.mark.parametrize("make", [Auto, Hierarchical])
def test_a_later_rating_joins_the_scale_and_leaves_with_its_task(make):
    model = Model(make(), kind="ordinal").learn(ratings(60))
    model.learn(ratings(6, 1).assign(task="odd", y=[0.5, 1, 2, 4.5, 5, 5]))
    assert model.pipeline.scale.steps == (0.5, 1, 2, 3, 4, 4.5, 5)
    assert model.forget("odd").pipeline.scale.steps == (1, 2, 3, 4, 5)


def test_a_later_named_level_needs_its_place():
    model = Model(Hierarchical(), levels=WORDS).learn(worded(ratings()))
    later = ratings(4, 1).assign(y=["superb", "fine", "good", "none"])
    before, longer = model.predict(FAR), [*WORDS[:3], "fine", *WORDS[3:], "superb"]
    with pytest.raises(InputError, match=r"'superb' is not one of the levels .* data\.levels"):
        model.learn(later)
    with pytest.raises(InputError, match="in the same order"):
        model.learn(later, levels=longer[::-1])
    pd.testing.assert_frame_equal(model.predict(FAR), before)
    other = Model(Hierarchical(), levels=WORDS).learn(worded(ratings()))
    other.learn(later.assign(y=pd.Categorical(later.y, longer, ordered=True)))
    model.learn(later, levels=longer)
    assert model.pipeline.scale == other.pipeline.scale
    assert model.pipeline.scale.steps == (1, 2, 3, 3.5, 4, 5, 6)
    assert model.predict(FAR).prediction[1] == "superb"


@pytest.mark.parametrize(
    ("settings", "y", "message"),
    [
        ({"kind": "ordinal"}, ["low", "high"], "order of the levels of 'y' is not known"),
        ({"levels": [1, 2, 3]}, [1, 33], "'33' is not one of the levels"),
        ({"levels": ["a", "a"]}, [1, 2], "two or more different values"),
        ({"levels": "abc"}, [1, 2], "a list"),
        ({"levels": [1, 2], "kind": "count"}, [1, 2], "Levels are for an ordinal target"),
    ],
)
def test_an_unclear_scale_is_refused(settings, y, message):
    with pytest.raises(InputError, match=message):
        Model(**settings).learn(ratings(20).assign(y=y * 10))


@pytest.mark.slow
def test_the_commands_train_update_predict_and_export_named_levels(command):
    worded(ratings()).to_csv("first.csv", index=False)
    ratings(4, 1).assign(y="superb").to_csv("later.csv", index=False)
    FAR.to_csv("far.csv", index=False)
    levels = ",".join(WORDS)
    settings = "data.task=task data.target=y learner=hierarchical"
    command("train", f"data.path=first.csv {settings} data.levels=[{levels}] out=m")
    assert pd.read_csv("m/held_out.csv").upper.max() == 5
    command("update", f"model=m data.path=later.csv data.levels=[{levels},superb]")
    command("predict", "model=m data.path=far.csv out=found.csv")
    found = pd.read_csv("found.csv")
    assert found.prediction[:2].tolist() == ["none", "superb"]
    command("export", "model=m out=m.onnx")
    feed = {"task": FAR.task.to_numpy(object), "x": FAR.x.to_numpy()}
    labels, positions = onnxruntime.InferenceSession("m.onnx").run(["prediction", "position"], feed)
    assert labels.tolist() == found.prediction.tolist()
    assert np.allclose(positions, found.position)
    command("export", "model=m task=a out=a.pt2")
    assert torch.export.load("a.pt2").module()(torch.tensor([[-30.0], [30]]).double()).tolist() == [
        1,
        6,
    ]
