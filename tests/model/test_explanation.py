import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from torch_lifelong import Model
from torch_lifelong.errors import InputError
from torch_lifelong.learners import ELLA, Auto, Hierarchical, Portfolio
from torch_lifelong.model.analysis import paths
from torch_lifelong.model.predictions import means


def planted(n_tasks, n_rows, kind="regression", seed=0):
    random = np.random.default_rng(seed)
    task, n = np.arange(n_tasks).repeat(n_rows), n_tasks * n_rows
    effects = random.normal([0.002, -5, 0.8], [0.001, 4, 0.5], (n_tasks, 3))
    x = np.stack([random.normal(9000, 400, n), random.normal(0, 0.1, n), random.random(n) < 0.3], 1)
    scores = ((x - [9000, 0, 0]) * effects[task]).sum(1) + random.normal(0, 0.5, n_tasks)[task]
    y = {
        "regression": scores + random.normal(0, 1, n),
        "binary": scores + random.logistic(size=n) > 0,
        "count": random.poisson(np.exp(scores / 2 + 1)),
    }[kind]
    table = {
        "task": task,
        "Income": x[:, 0],
        "rate": x[:, 1],
        "Plan": np.where(x[:, 2], "Gold", "Basic"),
        "y": y,
    }
    return pd.DataFrame(table), effects / (2 if kind == "count" else 1)


@pytest.mark.parametrize(
    ("make", "kind"),
    [
        (Auto, "regression"),
        (Auto, "count"),
        (Auto, "binary"),
        (Hierarchical, "regression"),
        (Hierarchical, "binary"),
    ],
)
def test_planted_effects_are_covered_at_about_the_stated_level(make, kind):
    table, truth = planted(100, 50 if kind == "binary" else 20, kind)
    model = Model(make(), kind=kind).learn(table)
    for level in (0.5, 0.9):
        found = model.effects(level=level)
        covered = (found["lower"] <= truth) & (truth <= found["upper"])
        assert covered.mean(axis=None) == pytest.approx(level, abs=0.09)
    assert list(found["effect"]) == ["Income", "rate", "Plan: Gold against Basic"]
    pd.testing.assert_frame_equal(model.effects(["7", "3"]), found.loc[["7", "3"]], rtol=1e-4)


@pytest.mark.parametrize("make", [Hierarchical, ELLA, Portfolio])
def test_a_linear_contribution_is_the_effect_times_the_departure_from_the_mean(make):
    table = planted(8, 20)[0]
    model = Model(make()).learn(table)
    parts, effects = model.explain(table), model.effects()["effect"]
    expected = effects["Income"].to_numpy()[table.task] * (table.Income - table.Income.mean())
    assert np.allclose(parts["shared", "Income"] + parts["own", "Income"], expected)
    assert (parts["shared", "Income"] / (table.Income - table.Income.mean())).std() < 1e-9


@pytest.mark.parametrize(
    ("make", "kind"), [(Auto, "regression"), (Auto, "count"), (Hierarchical, "regression")]
)
def test_quantiles_have_their_shares_of_new_rows_below_them(make, kind):
    table, shares = planted(40, 100, kind)[0], [0.05, 0.3, 0.5, 0.8]
    train, test = table[table.index % 4 == 0], table[table.index % 4 > 0]
    model = Model(make(), kind=kind).learn(train)
    found = model.predict(test, [0.5, 0.9], quantiles=shares)
    for share in shares:
        assert (test.y < found[f"quantile_{share}"]).mean() < share + 0.04
        assert (test.y <= found[f"quantile_{share}"]).mean() > share - 0.04
    assert found["upper_0.5"].equals(model.predict(test, 0.5).upper)
    assert (found.filter(like="quantile").diff(axis=1).iloc[:, 1:] >= 0).all(axis=None)


@pytest.mark.draws
def test_a_threshold_moves_the_predicted_label_and_the_report_says_at_what_price(command):
    table = planted(10, 60, "binary")[0]
    model = Model(Hierarchical()).learn(table[::2])
    model.save("m")
    table[1::2].to_csv("t.csv", index=False)
    command("predict", "model=m data.path=t.csv out=p.csv threshold=0.2")
    found = pd.read_csv("p.csv")
    assert found.prediction.equals(found.probability >= 0.2)
    precision, recall = found.y[found.prediction].mean(), found.prediction[found.y].mean()
    cells = "</td><td>".join(
        ["0.2", str(found.prediction.sum()), f"{precision:.0%}", f"{recall:.0%}"]
    )
    assert cells in model.report(table[1::2]).html
    for settings, message in (({"quantiles": [0.5]}, "for numbers"), ({"threshold": 20}, "0 to 1")):
        with pytest.raises(InputError, match=message):
            model.predict(table, **settings)


def test_each_kind_of_table_gives_the_same_results_in_its_own_kind(shops):
    shops = shops.rename(columns={"price": "x"})
    expected = Model(Hierarchical(), "shop", "sold").learn(shops).predict(shops)
    polars = pl.from_pandas(shops)
    kinds = [(polars, pl.DataFrame), (polars.lazy(), pl.DataFrame), (pa.table(shops), pa.Table)]
    kinds += [(shops.to_dict(form), pd.DataFrame) for form in ("list", "records")]
    for table, kind in kinds:
        model = Model(Hierarchical(), "shop", "sold").learn(table)
        assert isinstance(found := model.predict(table), kind)
        assert isinstance(model.explain(table), kind)
        assert np.allclose(found["upper"], expected.upper)
    assert np.allclose(model.predict(shops.iloc[0].to_dict()), expected[:1])
    rows = model.suggest(polars.drop("sold"), 3, level="rows")["row"]
    assert list(rows) == list(model.suggest(shops.drop(columns="sold"), 3, level="rows").index)
    with pytest.raises(InputError, match="same length"):
        model.predict({"shop": ["a"], "x": [1, 2]})


@pytest.mark.draws
def test_the_score_and_the_report_are_of_tasks_whose_names_stay_text(shops, tmp_path):
    shops = shops.replace({"york": "<script>x"}).rename(columns={"price": "<b>$p$"})
    model, test = Model(task="shop", target="sold").learn(shops[:80]), shops[80:]
    errors = ((model.predict(test).prediction - test.sold) ** 2).groupby(test.shop).mean() ** 0.5
    report = model.report(test, tmp_path / "a.html")
    assert model.score(test) == report.score == pytest.approx(errors.mean())
    tasks = report.tasks.set_index("task")
    assert np.allclose(tasks.gain, 1 - errors[tasks.index] / tasks.as_new)
    for page in ((tmp_path / "a.html").read_text(), model._repr_html_()):
        assert "&lt;script&gt;x" in page
        assert "<script>x" not in page
        assert "<b>" not in page
    assert "6, by 'shop'" in repr(model)
    assert "none yet" in repr(Model())


def wide_table(width, n=120):
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.normal(size=(n, width))).add_prefix("x")
    y = table.x0 + np.sin(2 * table.x1) + 2 * (table.x30 > 0) + 0.2 * random.normal(size=n)
    table["x2"] = table.x2.mask(table.index % 7 == 0)
    colour = random.choice(["red", "green", "blue"], n)
    return table.assign(task=np.arange(n) % 4, colour=colour, y=y + (colour == "red"))


@pytest.mark.parametrize(
    ("make", "width", "n_classes", "tolerance"),
    [
        (Hierarchical, 40, 0, 1e-9),
        (Hierarchical, 40, 2, 0.05),
        (Hierarchical, 40, 3, 0.05),
        pytest.param(Auto, 40, 0, 0.05, marks=pytest.mark.slow),
        pytest.param(Auto, 250, 0, 0.05, marks=pytest.mark.slow),
    ],
)
def test_wide_rows_get_the_parts_of_a_cut_at_every_column(
    make, width, n_classes, tolerance, monkeypatch
):
    table = wide_table(width, 240)
    if n_classes:
        table["y"] = pd.qcut(table.y, n_classes, list("abc")[:n_classes]).astype(str)
    model, rows = Model(make()).learn(table), table[:8]
    parts = model.explain(rows)
    pd.testing.assert_frame_equal(model.explain(rows[5:6]), parts[5:6], atol=1e-6)
    monkeypatch.setattr(paths, "EXACT_COLUMNS", 1000)
    exact = model.explain(rows)

    np.testing.assert_allclose(parts.sum(axis=1), exact.sum(axis=1))
    assert ((parts - exact).abs().max(axis=1) < tolerance * np.linalg.norm(exact, axis=1)).all()


def test_the_predictions_to_explain_a_linear_model_do_not_grow_with_the_columns(monkeypatch):
    counts = []

    def counted(learner, groups, x):
        counts[-1] += len(x)
        return means(learner, groups, x)

    monkeypatch.setattr(paths, "means", counted)
    for width in (40, 160):
        counts.append(0)
        Model(Hierarchical()).learn(table := wide_table(width)).explain(table[:3])
    assert 0 < counts[0] == counts[1] < 4 * 3 * 40


def test_a_predictor_that_autograd_cannot_follow_is_still_explained():
    class Detached(Hierarchical):
        def batch_predictor(self, names):
            predict = super().batch_predictor(names)
            return lambda x, sizes: predict(x.detach(), sizes)

    table = wide_table(40)
    parts, expected = (Model(m()).learn(table).explain(table[:3]) for m in (Detached, Hierarchical))
    pd.testing.assert_frame_equal(parts, expected, atol=1e-9)
