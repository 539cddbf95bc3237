import numpy as np
import pandas as pd
import pytest
import torch

from torch_lifelong import Model
from torch_lifelong.data import synthetic
from torch_lifelong.errors import InputError, InputWarning
from torch_lifelong.learners import ELLA, Auto, Hierarchical, Pooled
from torch_lifelong.testing.fixtures import expect_same, saved

TABLE = synthetic.related(n_tasks=16, n_rows=20, n_features=4).table()
KNOWN, OFFER = pd.DataFrame(TABLE[:200]), pd.DataFrame(TABLE[200:]).drop(columns="y")
TARGETS = {
    "regression": KNOWN.y,
    "binary": KNOWN.y > 0,
    "multiclass": pd.qcut(KNOWN.y, 3, list("abc")),
    "count": np.exp(KNOWN.y).round(),
}
CASES = [(m, k) for m in (Auto, Hierarchical, ELLA) for k in TARGETS if k != "count" or m is Auto]


@pytest.fixture(scope="module")
def model():
    return Model(Hierarchical()).learn(KNOWN)


@pytest.mark.parametrize(("make", "kind"), CASES)
def test_of_two_identical_candidates_a_batch_takes_one(make, kind):
    model = Model(make(), kind=kind).learn(KNOWN.assign(y=TARGETS[kind]))
    before, best = saved(model.learner), model.suggest(OFFER, 1).task[0]
    twin = OFFER[OFFER.task == int(best)].assign(task="twin")
    found = model.suggest(pd.concat([OFFER, twin]), 5)
    assert found.task.isin([best, "twin"]).sum() == 1
    rows = model.suggest(pd.concat([OFFER, OFFER]), 40, level="rows")
    assert rows.index.is_unique
    assert (rows.gain > 0).all()
    assert 0 < rows.share.iloc[0] < rows.share.iloc[-1] < 1
    expect_same(saved(model.learner), before, "suggesting changed the model")


def test_the_promised_gain_is_about_what_the_labels_then_give():
    table = synthetic.related(n_tasks=150, n_rows=40, n_features=4, noise=0.5).table()
    turn = table.groupby("task").cumcount()
    known, pool = table[turn < 6], table[turn >= 6]
    model = Model(Hierarchical()).learn(known)
    found = model.suggest(pool.drop(columns="y"), 300, level="rows")
    rest = pool.drop(index=found.index)

    def error():
        return ((model.predict(rest).prediction - rest.y) ** 2).mean()

    before = error()
    model.learn(pool.loc[found.index])
    assert before - error() == pytest.approx(found.gain.sum(), rel=0.35)


def test_a_budget_is_spent_by_gain_per_cost(model):
    priced = OFFER.assign(price=np.where(OFFER.task % 2, 1.0, 50.0))
    found = model.suggest(priced, cost="price", budget=60)
    assert found.cost.tolist() == [1, 1, 1, 50]
    assert np.allclose(found.score, found.gain / found.cost)
    assert model.suggest(priced, level="rows", cost="price", budget=7).cost.tolist() == [1] * 7
    assert model.suggest(OFFER[5:], cost="rows", budget=19).task.tolist() == ["10"]


def test_a_cheap_candidate_does_not_crowd_out_one_that_is_worth_more(model):
    table = pd.concat([OFFER[:20].assign(price=1000), OFFER[20:21].assign(price=1)])
    assert model.suggest(table, cost="price", budget=1000).task.tolist() == ["10"]
    assert model.suggest(table, cost="price", budget=1001).cost.sum() == 1001


def test_first_labels_that_are_all_alike_are_no_sign_of_certainty():
    table = OFFER.assign(y=pd.Series("no", OFFER.index[:5]))
    with pytest.warns(InputWarning, match="all the same"):
        found = Model(kind="binary").suggest(table, 20, level="rows")
    assert found.task.nunique() == 6
    assert found.index.min() >= 205


def test_targets_draw_the_choice_to_what_they_need(model):
    offer = OFFER.assign(x0=(OFFER.task == 12) * OFFER.x0, x1=(OFFER.task == 14) * OFFER.x1)
    for column, task in (("x0", "12"), ("x1", "14")):
        aim = OFFER[:9].assign(task="new", x0=0.0, x1=0.0, x2=0.0, x3=0.0)
        aim[column] = np.linspace(-9, 9, 9)
        assert model.suggest(offer, 1, targets=aim).task[0] == task
    assert "11" not in model.suggest(OFFER, targets=["11", "3"]).task.tolist()
    assert set(model.suggest(OFFER, 3, level="rows", targets="11").task) == {"11"}


def test_a_probes_labels_are_learned_from(model):
    probed = OFFER.assign(y=TABLE.y.where(TABLE.index % 20 < 8).where(TABLE.task < 13))
    found = model.suggest(probed, 3)
    assert sorted(found.task) == ["13", "14", "15"]
    taught = Model(Hierarchical()).learn(KNOWN).learn(probed.dropna())
    pd.testing.assert_frame_equal(found, taught.suggest(probed[probed.y.isna()], 3))


def test_a_model_that_has_learned_nothing_can_choose_and_stays_new():
    model = Model()
    found = model.suggest(OFFER, 12, level="rows")
    assert found.task.nunique() > 4
    assert found.gain.iloc[0] > 5 * found.gain.iloc[-1] > 0
    assert model.encoding is None


def test_yes_or_no_is_asked_of_plainer_rows_than_numbers_are():
    def distance(kind):
        found = Model(kind=kind).suggest(OFFER, 20, level="rows")
        return OFFER.loc[found.index].filter(like="x").pow(2).sum(axis=1).mean()

    assert distance("binary") < 0.7 * distance("regression")


@pytest.mark.parametrize("make", [Auto, Hierarchical, ELLA])
def test_it_works_on_the_wide_features_of_an_extractor(make):
    torch.manual_seed(0)
    model = Model(make(), extractor=torch.nn.Linear(4, 300)).learn(KNOWN[:80])
    assert (model.suggest(OFFER, 5, level="rows").gain > 0).sum() == 5


@pytest.mark.parametrize("make", [Auto, Hierarchical, ELLA])
def test_a_gpu_makes_the_same_choices(make, gpu):
    expected = Model(make()).learn(KNOWN)
    with gpu:
        model = Model(make().to("cuda")).learn(KNOWN)
        found = [model.suggest(OFFER, 3, level=level) for level in ("tasks", "rows")]
    for each, level in zip(found, ("tasks", "rows"), strict=True):
        assert np.allclose(each.gain, expected.suggest(OFFER, 3, level=level).gain, rtol=0.02)


@pytest.mark.parametrize(
    ("table", "settings", "message"),
    [
        (TABLE, {}, "nothing is left to label"),
        (OFFER[:0], {}, "no candidates"),
        (OFFER, {"level": "row"}, "level"),
        (OFFER, {"n": 0}, "n must"),
        (OFFER, {"targets": "leeds"}, "no target task"),
        (OFFER, {"cost": OFFER.x0}, "a column's name"),
        (OFFER, {"cost": "price"}, "no column 'price'"),
        (OFFER, {"cost": "rows", "budget": 3}, "buys nothing"),
        (OFFER.assign(price=-1), {"cost": "price"}, "is not a valid cost"),
        (OFFER.assign(price=OFFER.index), {"cost": "price"}, "differs from its task"),
    ],
)
def test_bad_requests_are_named(model, table, settings, message):
    with pytest.raises(InputError, match=message):
        model.suggest(table, **settings)


def test_a_learner_without_beliefs_is_refused():
    with pytest.raises(InputError, match="Pooled has none"):
        Model(Pooled()).suggest(OFFER)


def small_tasks(n_tasks, n_rows):
    a = np.random.default_rng(0).normal(size=n_tasks * n_rows)
    return pd.DataFrame({"task": np.arange(n_tasks).repeat(n_rows), "a": a})


@pytest.mark.parametrize("n_labelled", [0, 40])
def test_rows_spread_over_no_more_tasks_than_random_ones_until_the_noise_shows(n_labelled):
    pool = small_tasks(100, 6)
    pool["y"] = (pool.a + np.sin(pool.index * 9.0))[: 6 * n_labelled : 6]
    tasks = Model().suggest(pool, 200, level="rows").task.astype(int)
    at_random = (100 - n_labelled) * (1 - 0.99**80)
    assert tasks[:80][lambda task: task >= n_labelled].nunique() == pytest.approx(at_random, abs=3)
    assert tasks[tasks >= n_labelled].nunique() == 100 - n_labelled


def test_a_repeat_is_not_bought_at_any_price():
    pool = small_tasks(100, 2).assign(price=[1, 30] * 100)
    assert Model().suggest(pool, level="rows", cost="price", budget=60).cost.tolist() == [1] * 60


@pytest.mark.parametrize("n_labelled", [0, 10])
def test_rows_cover_a_number_and_not_only_its_ends(n_labelled):
    pool = small_tasks(2, 300)
    pool["y"] = np.sin(2 * pool.a + pool.index)[:: 600 // n_labelled] if n_labelled else np.nan
    chosen = Model().suggest(pool, 40, level="rows").index
    assert np.histogram(pool.a.rank(pct=True)[chosen], 5, (0, 1))[0].min() >= 3
