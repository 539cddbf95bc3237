import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch import Trainer

from torch_lifelong import Model, Task, runs
from torch_lifelong.core.unlearned import unlearned
from torch_lifelong.data.synthetic import dictionary
from torch_lifelong.learners import EWALL, Continual, Hierarchical, Isolated, Pooled, Portfolio
from torch_lifelong.report import plots
from torch_lifelong.representations import Bank


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Squares(Isolated):
    """A user's learner, which fits curves and shares nothing."""

    def fit_task(self, task):
        design = torch.cat([task.x**0, task.x, task.x**2], 1)
        weights = design.pinverse() @ task.y
        return self._curve(weights), weights

    def absorb(self, task, statistics):
        self.fits.put_many([task.name], statistics[None])

    def predictor(self, name):
        return self._curve(self.fits[name or self.names[0]].weights)

    def _curve(self, weights):
        return lambda x: torch.cat([x**0, x, x**2], 1) @ weights


class NeedsCompany(Pooled):
    def consolidate(self):
        if len(self.names) == 1:
            raise RuntimeError("One task is too few.")
        super().consolidate()


class Noisy(Pooled):
    def predictor(self, name):
        predict, noise = super().predictor(name), torch.rand(()) * (len(self.names) == 1)
        return lambda x: predict(x) + noise


def curved(n_tasks, n_rows):
    """Return tasks that each have a parabola of their own."""
    random = np.random.default_rng(0)
    task, x = np.arange(n_tasks).repeat(n_rows), random.uniform(-2, 2, n_tasks * n_rows)
    a, b, c = random.normal(size=(3, n_tasks))[:, task]
    y = a + b * x + c * x**2 + 0.2 * random.normal(size=len(x))
    return pd.DataFrame({"task": task.astype(str), "x": x, "y": y})


def seasonal(n_tasks, n_rows):
    """Return tasks that each have a week of their own."""
    random = np.random.default_rng(0)
    task, day = np.divmod(np.arange(n_tasks * n_rows), n_rows)
    y = 2 * random.normal(size=(n_tasks, 7))[task, day % 7] + 0.5 * random.normal(size=len(day))
    date = pd.Timestamp("2024-01-01") + pd.to_timedelta(day, "D")
    return pd.DataFrame({"task": task, "date": date, "y": y})


def related(n_tasks=24):
    return dictionary(n_tasks=n_tasks, n_rows=12, n_features=10).table()


def train(learner, table, out="a", **options):
    return runs.train(Model(learner, "task", "y"), table, out=out, **options)


def tasks_of(result):
    return pd.read_csv(result.folder / "tasks.csv", dtype={"task": str}).set_index("task")


@pytest.mark.draws
def test_curves_are_not_credited_to_sharing_anywhere():
    result = train(Squares(), curved(30, 20))
    summary, tasks, page = result.summary, tasks_of(result), Path("a/report.html").read_text()
    assert summary["score"] < summary["baselines"]["isolated"]["score"] / 2
    for text in (str(result), page):
        assert "Sharing made no clear difference. On a random sample of 16 of the 30 tasks" in text
    assert "% less RMSE than squares alone" in page
    assert tasks.gain.dropna().tolist() == [0] * 16
    assert [summary[key] for key in ("forward_transfer", "n_helped", "n_hurt")] == [0, 0, 0]
    assert tasks.isolated_score.notna().all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("table", "roles"), [(curved(10, 150), {}), (seasonal(10, 150), {"time": "date"})]
)
def test_auto_takes_no_credit_for_curves_or_seasons(table, roles):
    summary = runs.train(Model(task="task", target="y", **roles), table, out="a").summary
    assert summary["sharing"]["isolated"]["gain"]["low"] > 0
    assert summary["sharing"]["outcome"] == "unclear"


@pytest.mark.parametrize("order", ["tasks", "rows"])
def test_the_scores_alone_are_those_of_a_new_learner(order):
    model = Model(Hierarchical(), "task", "y")
    data = runs.split(model, related(8), order=order, batch=16)
    tasks = tasks_of(runs.train(model, data, out="a"))
    for test in data.test:
        learner = Hierarchical()
        learner.learn_many([piece for piece in data.train if piece.name == test.name])
        error = (learner.predict(test.name, test.x) - test.y).square().mean().sqrt()
        assert tasks.same_learner_score[test.name] == pytest.approx(float(error))


def test_related_tasks_are_helped_and_the_figures_agree():
    result = train(Hierarchical(), related(40))
    sharing, tasks = result.summary["sharing"], tasks_of(result)
    assert "Sharing helped." in str(result)
    assert "a random sample of 16 of the 40 tasks" in str(result)
    assert tasks.same_learner_score.count() == sharing["same_learner"]["n_tasks"] == 16
    assert tasks.gain.mean() == pytest.approx(sharing[sharing["reference"]]["gain"]["value"])
    assert result.summary["n_helped"] == (tasks.gain > 0).sum()


def test_pooling_unlike_tasks_hurts():
    assert "Sharing hurt." in str(train(Pooled(), curved(12, 40)))


def test_only_the_rows_that_a_run_learned_are_learned_alone():
    assert train(Pooled(), related(), max_tasks=5).summary["sharing"]["isolated"]["n_tasks"] == 5
    model = Model(Pooled(), "task", "y")
    data = runs.split(model, curved(3, 20).sample(frac=1, random_state=0), order="rows")
    trainer = Trainer(accelerator="cpu", logger=False, max_steps=20)
    tasks = tasks_of(runs.train(model, data, out="b", trainer=trainer))
    assert tasks.rows.sum() == 20
    np.testing.assert_allclose(tasks.same_learner_score, tasks.isolated_score, rtol=1e-4)


def test_a_continued_model_is_judged_on_its_new_tasks():
    table, model = related(12), Model(Pooled(), "task", "y")
    known = table.task.unique()[:4]
    model.learn(earlier := table[table.task.isin(known)][::2])
    table = table.drop(earlier.index)
    result = runs.train(model, runs.split(model, table, test_fraction=0.3), out="a")
    tasks = tasks_of(result)
    assert "the model had other rows of them: 4." in str(result)
    assert set(tasks.index[tasks.gain.isna()]) == set(map(str, known))
    new = tasks.dropna()  # One task pooled with no other is isolated, unless history leaks in.
    np.testing.assert_allclose(new.same_learner_score, new.isolated_score, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("n_scored_rows", "n_compared"), [(200, 5), (20, None)])
def test_a_large_table_is_judged_on_whole_tasks(n_scored_rows, n_compared, command, monkeypatch):
    monkeypatch.setattr("torch_lifelong.model.large.source.HOLDOUT_ROWS", n_scored_rows)
    curved(12, 40).to_csv("t.csv", index=False)
    command(
        "train", "data.path=t.csv data.task=task data.target=y learner=pooled engine=arrow out=a"
    )
    tasks = pd.read_csv("a/tasks.csv")
    if n_compared is None:  # The model has more rows of the one scored task than any baseline.
        assert "Sharing" not in Path("a/report.html").read_text()
    else:
        assert len(tasks) == n_compared
        np.testing.assert_allclose(tasks.same_learner_score, tasks.isolated_score, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda: Hierarchical(refresh=3),
        lambda: Portfolio({"a": Pooled(), "b": Hierarchical()}, seed=2),
        lambda: EWALL(Bank([torch.nn.Linear(3, 2) for _ in range(2)])),
    ],
)
def test_a_learner_with_a_history_is_reset_to_a_new_one(make):
    torch.manual_seed(0)
    learner, x = make(), torch.randn(3, 12, 3)
    new, tasks = unlearned(learner), [Task(str(i), x[i], x[i, :, i]) for i in range(3)]
    learner.learn_many(tasks[:2])
    reset = unlearned(learner)
    for each in (new, reset):
        each.learn_many(tasks[2:])
    assert (reset.names, learner.names) == (["2"], ["0", "1"])
    assert torch.equal(reset.predict("2", x[0]), new.predict("2", x[0]))


def test_the_global_random_state_does_not_change_the_verdict():
    summaries = []
    for seed in (1, 2):
        torch.manual_seed(seed)
        summaries.append(train(Noisy(), related(6), out=str(seed)).summary["sharing"])
    assert summaries[0] == summaries[1]


def test_a_learner_that_fails_alone_loses_only_the_verdict():
    result = train(NeedsCompany(), related(6))
    assert "failed on a task alone. RuntimeError: One task is too few." in str(result)
    assert "sharing" not in result.summary
    assert result.score > 0


def test_no_task_is_learned_alone_without_baselines():
    summary = train(NeedsCompany(), related(6), baselines=False).summary
    assert not {"sharing", "failure_alone"} & summary.keys()


@pytest.mark.slow
def test_a_network_keeps_its_baselines_and_claims_nothing(shops):
    model = Model(Continual(scenario="task"), "shop", "region", kind="multiclass")
    result = runs.train(model, shops, out="a")
    assert set(result.summary["baselines"]) == {"isolated", "pooled"}
    assert "for a linear model of each task alone" in str(result)
    assert "Sharing" not in str(result)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["schools", "computer_survey"])
def test_sharing_helps_on_public_data(name, real_data, command, capsys):
    command("train", f"data={name} data.root={real_data} out=a")
    assert "Sharing helped." in capsys.readouterr().out


@pytest.mark.draws
@pytest.mark.parametrize("n_tasks", [5, 50])
def test_the_chart_says_where_it_cuts_a_loss_off(n_tasks):
    gain = pd.Series(np.linspace(-0.9, 0.5, n_tasks)).rename(str)
    assert "cut off" not in plots.gains(gain, "RMSE", "isolated")
    gain.iloc[0] = -12.5
    assert re.search("-1,250%, cut off|cut off.*-1,250%", plots.gains(gain, "RMSE", "isolated"))


def test_a_scenario_does_not_turn_the_gains_around():
    (learner := Hierarchical()).set_scenario("task")
    tasks = tasks_of(train(learner, related()))
    best = tasks.loc[tasks.gain.idxmax()]
    gain = best.gain / (best.score + best.gain)
    assert f"<td>{gain:+.1%}</td>" in Path("a/report.html").read_text()
