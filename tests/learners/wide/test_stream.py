"""The bank for wide features within a stream, a ``Model`` and a run."""

import json
from copy import deepcopy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from tests.support.wide import N_SCORED, WIDTH, classes, error, groups, taught
from torch_lifelong import Model, load
from torch_lifelong.curricula import Diversity, InfoMax, TargetedInfoMax, VarianceReduction
from torch_lifelong.curricula.stream import TaskStream
from torch_lifelong.learners import Auto
from torch_lifelong.learners.wide.members import Members
from torch_lifelong.runs import split, train
from torch_lifelong.testing.fixtures import expect_same, saved


def as_table(tasks, rows=slice(-N_SCORED)):
    parts = [
        pd.DataFrame(task.x[rows].numpy())
        .add_prefix("x")
        .assign(task=task.name, y=task.y[rows].numpy())
        for task in tasks
    ]
    return pd.concat(parts, ignore_index=True)


@pytest.fixture
def fits(monkeypatch):
    """The number of tasks in each fit that is made."""
    sizes, fit = [], Members.fit

    def counted(self, tasks, *arguments):
        sizes.append(len(tasks))
        return fit(self, tasks, *arguments)

    monkeypatch.setattr(Members, "fit", counted)
    return sizes


def test_a_fit_waits_until_it_is_needed_and_gives_what_it_would_have_then(fits):
    tasks = [task[:6] for task in classes(n_tasks=23)]
    late, early = Auto(), Auto()
    solutions = [late.learn(task) for task in tasks]
    late.learn(tasks[0][:1])
    assert fits == []
    for task in tasks:
        on_arrival = early.learn(task).predict(task.x)
    early.learn(tasks[0][:1])
    assert fits == [1, 1, 2, 3, 4, 5, 7, 9, 12, 15, 19]
    assert torch.equal(solutions[-1].predict(tasks[-1].x), on_arrival)
    resumed = Auto()
    resumed.load_state_dict(saved(late))
    assert torch.equal(resumed.predict("3", tasks[0].x), early.predict("3", tasks[0].x))


def test_old_tasks_improve_and_new_rows_count_at_once(fits):
    tasks = classes()
    learner = taught(Auto(), tasks[:4])
    before = error(learner, tasks[:4])
    assert error(taught(learner, tasks[4:]), tasks[:4]) < 0.7 * before
    x, n_fits = tasks[0].x[-1:], len(fits)
    learner.predict("0", x)
    learner.learn(tasks[0][-1:].replace(classes=(0, 1, "late")))
    assert learner.classes("0")[learner.predict("0", x).argmax()] in (2, "late")
    assert learner.predict("0", x).shape == (1, 4)
    assert len(fits) == n_fits


def test_a_new_class_counts_at_once_if_no_task_is_named():
    learner, late = Auto(), classes(1, n_tasks=1, shots=12)[0]
    learner.set_scenario("class")
    taught(learner, classes(named=True, n_tasks=50, shots=3))
    learner.learn(late[:-N_SCORED].replace(name="late", classes=("a", "b", "c")))
    guesses = [
        learner.classes(None)[at] for at in learner.predict(None, late.x[-N_SCORED:]).argmax(1)
    ]
    assert np.mean(np.array(guesses) == np.array(list("abc"))[late.y[-N_SCORED:]]) > 0.4  # of 15


@pytest.mark.parametrize("make", [classes, groups])
def test_forgetting_leaves_no_trace(make):
    tasks = make(n_tasks=14)
    learner = taught(Auto(), tasks)
    learner.forget("0", "5")
    expect_same(saved(learner), saved(taught(Auto(), tasks[1:5] + tasks[6:])), "a trace is left")


def test_rows_are_kept_in_single_precision_only_if_that_loses_nothing():
    single, double = (task[:6] for task in classes(n_tasks=2))
    learner = Auto()
    learner.learn_many([single.replace(x=single.x.float()), double])
    assert learner.rows["0"].x.dtype == torch.float32
    assert torch.equal(learner.rows_of("0").x, single.x.float().double())
    assert torch.equal(learner.rows_of("1").x, double.x)


@pytest.mark.parametrize("store", [False, True])
def test_a_model_saves_loads_and_unlearns_rows_of_classes(store, tmp_path):
    table = as_table(classes(n_tasks=8, shots=3)).astype({"y": str})
    model = Model(task="task", target="y", kind="multiclass").learn(table)
    model.save(tmp_path, store=store)
    loaded = load(tmp_path)
    pd.testing.assert_frame_equal(loaded.predict(table), model.predict(table))
    loaded.unlearn(table.iloc[[2, 10]])
    assert loaded.learner.rows_of("0").y.bincount().tolist() == [3, 3, 2]
    assert loaded.learner.rows_of("1").y.bincount().tolist() == [3, 2, 3]


def test_a_class_whose_rows_are_all_unlearned_is_no_longer_predicted():
    table = as_table(classes(n_tasks=3))
    table["y"] = table.task + " " + table.y.astype(str)
    model = Model(task="task", target="y").learn(table).unlearn(table[table.y == "1 2"])
    assert model.learner.classes("1") == ("1 0", "1 1")
    assert "1 2" not in model.learner.classes(None)
    assert len(model.learner.rows_of("1")) == 4


def test_a_wide_table_corrects_rows_by_key_and_takes_a_new_column():
    table = as_table(groups(n_tasks=6)).reset_index(names="id")
    model = Model(task="task", target="y", key="id").learn(table.assign(y=table.y + 50))
    extra = np.arange(len(table)) % 2
    with pytest.warns(UserWarning, match="replace the earlier|new features"):
        model.learn(table.assign(extra=extra, y=table.y + 10 * extra), add="extra")
    assert model.learner.member_weights()
    low, high = (model.predict(table.assign(extra=value)).prediction.mean() for value in (0, 1))
    assert abs(low) < 3 < high


def test_a_table_column_counts_beside_a_network():
    random = np.random.default_rng(0)
    price = random.normal(size=600)
    images = list(random.normal(size=(600, WIDTH)).astype("f4"))
    table = pd.DataFrame({"task": np.arange(600) % 20, "x": images, "price": price})
    table["y"] = price * np.where(table.task % 2, 1, -1) + 0.1 * random.normal(size=600)
    model = Model(task="task", target="y", input="x", extractor=torch.nn.Identity())
    assert model.learn(table[:300]).score(table[300:]) < 0.2
    assert "table ridge" in model.learner.member_weights()


def test_a_row_is_unlearned_though_the_network_rounds_it_differently():
    tasks, network = groups(n_tasks=2), torch.nn.Linear(WIDTH, 16)
    rows = {"x": tasks[0].x.float(), "y": tasks[0].y, "task": [0] * len(tasks[0])}
    model = Model(extractor=network).learn(rows)
    with torch.no_grad():
        network.bias += 1e-6
    model.unlearn({key: values[:5] for key, values in rows.items()})
    assert torch.equal(model.learner.rows_of("0").y, tasks[0].y[5:])


def test_effects_find_the_one_column_that_matters():
    table = as_table(groups(n_tasks=10, n_rows=60))
    table["dose"] = np.random.default_rng(0).normal(size=len(table))
    effects = Model(task="task", target="y").learn(table.assign(y=3 * table.dose)).effects()
    dose = effects.xs("dose", axis=1, level=1)
    assert dose.effect.to_numpy() == pytest.approx(3, abs=0.1)
    assert ((dose.lower < dose.effect) & (dose.effect < dose.upper)).all()


def test_suggested_rows_go_to_the_task_that_has_none():
    tasks = groups(n_tasks=6)
    model = Model(task="task", target="y").learn(as_table(tasks[1:]))
    offered = as_table(tasks, slice(-N_SCORED, None)).drop(columns="y")
    assert model.suggest(offered, n=3, level="rows").task.tolist() == ["0"] * 3


def chosen(curriculum, tasks, count):
    stream = TaskStream(Auto(), tasks).start(curriculum, count)
    list(stream)
    return stream.order


def test_targeted_selection_takes_the_targets_group():
    target, *pool = (task[:20] for task in groups(n_tasks=41, n_groups=4))
    order = chosen(TargetedInfoMax([target]), pool, 7)[1:]
    assert [int(pool[position].name) % 4 for position in order].count(0) >= 4  # of 6


def test_selectors_tell_noisy_labels_from_clean_ones():
    tasks = [task[:12] for task in classes(n_tasks=30, pool=6)]
    shuffled = torch.tensor(np.random.default_rng(0).permutation(12))
    pool = [t.replace(y=t.y[shuffled]) if int(t.name) % 2 else t for t in tasks[10:]]
    learner = Auto()
    learner.learn_many(tasks[:10])
    for curriculum, is_noisy in ((InfoMax(None), 0), (Diversity(None), 1)):
        curriculum.start(learner, pool)
        best = [index % 2 for index, _ in curriculum.ranking(learner, range(20))[:5]]
        assert best == [is_noisy] * 5
        whole = curriculum.scores(learner, range(20))
        part = curriculum.judge(learner, curriculum._probes.part(slice(3, 8)))
        torch.testing.assert_close(part, whole[3:8])


def test_variance_takes_the_tasks_with_most_to_tell():
    tasks = [task[: 20 if int(task.name) % 3 == 0 else 3] for task in groups(n_tasks=12)]
    assert {position % 3 for position in chosen(VarianceReduction(), tasks, 4)} == {0}


@pytest.mark.slow
def test_factors_stay_on_the_gpu(gpu):
    tasks = groups(n_tasks=30)
    expected = taught(Auto(), tasks)
    with gpu:
        learner = taught(deepcopy(Auto()).to("cuda"), tasks)
        assert "clusters" in learner.member_weights()
        assert error(learner, tasks) == pytest.approx(error(expected, tasks), rel=0.05)


@pytest.mark.slow
def test_the_report_shows_the_weights_and_keeps_names_as_text(tmp_path):
    table = as_table(classes(n_tasks=20, shots=4)).assign(task=lambda rows: "<i>" + rows.task)
    model = Model(task="task", target="y", kind="multiclass")
    result = train(model, split(model, table, learn_held_out=False), out=tmp_path)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["members"] == load(tmp_path).learner.member_weights()
    loan, page = summary["borrowed"]["loans"][0], Path(tmp_path, "report.html").read_text()
    assert f"{loan['from_task']}: ".replace("<i>", "&lt;i&gt;") in page
    assert "<i>" not in page
    assert "like classes" in str(result)
