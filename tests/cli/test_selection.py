import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from torch_lifelong import load
from torch_lifelong.cli.main import CONF
from torch_lifelong.data import synthetic
from torch_lifelong.data.split import split_rows

SMALL = "data=clustered data.n_tasks=16 data.n_rows=20 data.n_features=8"


def summary(folder):
    return json.loads(Path(folder, "summary.json").read_text())


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(path.stem for path in CONF.glob("curriculum/*.yaml")))
def test_every_curriculum_runs_to_its_budget(name, command):
    targets = "curriculum.targets=[3,4]" if "targeted" in name else ""
    command("train", SMALL, f"curriculum={name} budget.tasks=6 out=a", targets)
    assert pd.read_csv("a/tasks.csv", dtype=str).task.tolist() == load("a").learner.names
    assert summary("a")["n_tasks"] == 6


@pytest.mark.slow
def test_evaluation_tasks_are_never_learned_and_rows_are_budgeted(command):
    command("train", SMALL, "data.evaluation_fraction=0.25 out=a")
    assert len(load("a").learner.names) == pd.read_csv("a/curve.csv").tasks.max() == 12
    command("train", SMALL, "learner=pooled data.evaluation_fraction=0.25 budget.rows=70 out=b")
    assert pd.read_csv("b/curve.csv").rows.tolist() == [16, 32, 48, 64]
    with pytest.raises(SystemExit, match="more than the budget"):
        command("train", SMALL, "budget.rows=3 out=c")


@pytest.mark.slow
def test_going_on_leaves_out_known_rows_and_spends_the_budget_on_new_ones(command, capsys):
    command("train", SMALL, "curriculum=infomax budget.tasks=4 out=a")
    command("train", SMALL, "model=a curriculum=infomax budget.tasks=4 out=b")
    assert len(load("b").learner.names) == 8
    assert "came in an earlier table" in capsys.readouterr().err


@pytest.mark.slow
def test_a_target_may_be_an_evaluation_task(command):
    targets = ",".join(map(str, range(9)))
    command(
        "train",
        SMALL,
        f"curriculum=targeted_infomax curriculum.targets=[{targets}]",
        "data.evaluation_fraction=0.5 out=a",
    )
    # Only three of the nine targets are in the pool of eight tasks, and they are learned last.
    order = pd.read_csv("a/tasks.csv").task
    assert (order < 9).tolist() == [False] * 5 + [True] * 3


@pytest.mark.slow
def test_runs_that_learned_different_tasks_are_not_paired(command):
    command("train", "--multirun", SMALL, "curriculum=given,random budget.tasks=3 out=sweep")
    with pytest.raises(SystemExit, match="or tasks"):
        command("compare", "runs=sweep out=a")


def test_an_unsupported_pair_leaves_no_folder(command):
    with pytest.raises(SystemExit, match="Pooled does not"):
        command("train", SMALL, "learner=pooled curriculum=infomax out=a")
    assert not Path("a").exists()


@pytest.mark.slow
def test_suggest_ranks_the_stranger_first(command):
    command("train", "data=dictionary data.n_tasks=30 learner=ella out=a")
    table = synthetic.dictionary(n_tasks=30).table().query("task < 5").astype({"task": str})
    table.loc[table.task == "2", "x1"] *= -1  # These are not the rows that were learned.
    table.loc[table.task == "2", "y"] = 5 * table.x0 - 5 * table.x3
    table.to_csv("c.csv", index=False)
    command("suggest", "model=a data.path=c.csv out=s.csv curriculum=diversity")
    ranking = pd.read_csv("s.csv")
    assert (list(ranking), ranking.task[0]) == (["task", "score"], 2)
    assert ranking.score.isna().tolist() == [False, *[True] * 4]  # The others have been learned.
    command("suggest", "model=a data.path=c.csv out=s.csv curriculum.targets=[1]")
    assert sorted(pd.read_csv("s.csv").task) == [0, 2, 3, 4]


@pytest.mark.slow
def test_suggest_chooses_among_unlabelled_tasks_and_rows(command, shops):
    shops[:80].to_csv("t.csv", index=False)
    offer = shops[80:].drop(columns="sold").assign(fee=np.arange(40) % 3 + 1)
    offer.to_csv("c.csv", index=False)
    offer[offer.shop == "york"].to_csv("york.csv", index=False)
    command("train", "data.path=t.csv data.task=shop data.target=sold out=a")

    def suggested(options):
        command("suggest", "data.path=c.csv out=s.csv", options)
        return pd.read_csv("s.csv", dtype={"shop": str, "task": str}, keep_default_na=False)

    assert set(suggested("model=a").task) == set(shops.shop)
    rows = suggested("model=a level=rows cost=fee budget=9")
    assert list(rows) == [*offer, "score", "gain", "cost", "share"]
    assert rows.fee.sum() == rows.cost.sum() == 9
    for targets in ("[york]", "york.csv"):
        assert suggested(f"model=a level=rows n=1 targets={targets}").shop[0] == "york"
    assert len(suggested("data.task=shop data.target=sold data.kind=binary n=2")) == 2
    with pytest.raises(SystemExit, match="must name a new table"):
        command("suggest", "model=a data.path=c.csv targets=york.csv out=york.csv")
    with pytest.raises(SystemExit, match="n does not go with"):
        suggested("model=a n=2 curriculum=diversity")
    with pytest.raises(SystemExit, match="model is required"):
        suggested("n=2")


@pytest.mark.slow
def test_compare_gives_the_scores_of_single_runs_and_of_a_sweep(command):
    command("compare", SMALL, "learners=[isolated,ella] seeds=2 data.validate=true out=a")
    command(
        "train", "--multirun", SMALL, "learner=isolated,ella seed=0,1 data.validate=true out=sweep"
    )
    command("compare", "runs=sweep out=b")
    direct, swept = summary("a")["learners"], summary("b")["learners"]
    assert direct["ella"]["gain"] == pytest.approx(swept["ella"]["gain"])
    assert direct["ella"]["score"] == pytest.approx(
        (summary("sweep/2")["score"] + summary("sweep/3")["score"]) / 2
    )
    with pytest.raises(SystemExit, match="holds results"):
        command("compare", "runs=sweep out=b")
    command("train", SMALL, "out=sweep/other")
    with pytest.raises(SystemExit, match="not their held-out rows"):
        command("compare", "runs=sweep out=c")


@pytest.mark.slow
def test_validation_never_reads_the_test_rows(command, shops):
    table = "data.path=t.csv data.task=shop data.target=sold data.validate=true"
    shops.to_csv("t.csv", index=False)
    command("train", table, "out=a")
    shops.loc[split_rows(shops.shop, 0.2, 0).test, "sold"] = 1e6
    shops.to_csv("t.csv", index=False)
    command("train", table, "out=b")
    assert summary("a") == summary("b")


@pytest.mark.slow
@pytest.mark.draws
def test_compare_sets_curricula_beside_both_controls(command):
    command("compare", SMALL, "curricula=[infomax,targeted_infomax] n_targets=2 seeds=2 out=a")
    assert list(summary("a")["savings"]) == ["infomax", "largest first", "second random"]
    assert "targeted_infomax" in summary("a")["targeted_savings"]
    assert Path("a/report.html").read_text().count("<svg") == 4


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", sorted(path.stem for path in CONF.glob("experiment/selection*.yaml"))
)
def test_the_selection_experiments_run(name, command, request):
    if "synthetic" not in name:
        request.getfixturevalue("real_data")
    command("compare", f"experiment={name} seeds=1 curricula=[diversity] data.max_rows=12 out=a")
    assert list(summary("a")["savings"]) == ["diversity", "largest first", "second random"]
    n_tasks = {"selection_landmine": 15, "selection_schools": 70, "selection_synthetic": 30}[name]
    curves = pd.read_csv("a/scores.csv").groupby("entry")
    assert curves.tasks.last().tolist() == [n_tasks] * 4
    assert curves.rows.last().tolist() == [12 * n_tasks] * 4
    change = (curves.score.last() - curves.score.first()).mean()
    assert change > 0 if "landmine" in name else change < 0  # AUC rises, and RMSE falls.


@pytest.mark.parametrize(
    ("mistake", "named"),
    [
        ("learners=[ella,oracle]", "oracle"),
        ("learners=[]", "learners"),
        ("seeds=0", "seeds"),
        ("data.test_fraction=0", "held-out rows"),
        ("curricula=[targeted_infomax]", "n_targets"),
        ("curricula=[infomax] learner=pooled", "Pooled does not"),
        ("curricula=[infomax] learners=[pooled]", "no effect"),
        ("curricula=[infomax] n_targets=99", "n_targets"),
        ("curricula=[diversity] learner=ella learner.n_components=7", "pool needs"),
        ("seed=abc", "seed"),
        ("runs=nowhere", "nowhere"),
    ],
)
def test_a_mistake_in_a_comparison_is_named(mistake, named, command):
    with pytest.raises(SystemExit, match=named):
        command("compare", SMALL, mistake, "out=a")
    assert not Path("a").exists()
