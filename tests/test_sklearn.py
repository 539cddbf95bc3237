import numpy as np
import pytest
from sklearn.compose import make_column_transformer
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from torch_lifelong import Model
from torch_lifelong.learners import Hierarchical, Pooled
from torch_lifelong.sklearn import LifelongClassifier, LifelongRegressor


@pytest.mark.slow
@parametrize_with_checks([LifelongRegressor(), LifelongClassifier()])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.slow
def test_it_predicts_as_a_model_does_also_when_fitted_in_parts(shops):
    x, y = shops.drop(columns="sold"), shops.sold
    expected = Model(task="shop", target="sold").learn(shops).predict(shops).prediction
    assert np.allclose(LifelongRegressor("shop").fit(x, y).predict(x), expected, atol=0.2)
    parts = LifelongRegressor(0).partial_fit(x[:60].to_numpy(), y[:60])
    parts.partial_fit(x[60:].to_numpy(), y[60:])
    assert np.allclose(parts.predict(x.to_numpy()), expected, atol=0.2)


@pytest.mark.slow
def test_a_search_over_a_pipeline_finds_that_tasks_differ(shops):
    scaler = make_column_transformer(
        (StandardScaler(), ["price"]), remainder="passthrough", verbose_feature_names_out=False
    )
    pipeline = make_pipeline(scaler.set_output(transform="pandas"), LifelongRegressor("shop"))
    search = GridSearchCV(
        pipeline, {"lifelongregressor__learner": [Pooled(), Hierarchical()]}, cv=3
    )
    search.fit(x := shops.drop(columns="sold"), shops.sold)
    assert search.best_index_ == 1
    classifier = LifelongClassifier("shop", learner=Hierarchical())
    assert cross_val_score(classifier, x, shops.sold > 40, cv=3, scoring="roc_auc").min() > 0.95


@pytest.mark.parametrize("learner", [None, Hierarchical()])
def test_rows_count_as_their_weights_say(learner, shops):
    x, is_off = shops.drop(columns="sold"), shops.index % 2 == 0
    estimator = LifelongRegressor("shop", learner=learner)
    estimator.fit(x, shops.sold + 3 * is_off, np.where(is_off, 0.01, 1.5))
    assert (estimator.predict(x) - shops.sold).mean() == pytest.approx(0, abs=0.5)


def test_one_light_row_does_not_make_the_others_count_more(shops):
    x, weights = shops.drop(columns="sold"), np.r_[0.1, np.ones(119)]
    estimator = LifelongRegressor("shop", learner=Hierarchical()).set_params(learner__refresh=4)
    assert estimator.fit(x, shops.sold, weights).model_.pipeline.statistics["price"][0] == 120
    assert estimator.model_.learner.refresh == 4


def test_classes_that_come_later_have_their_columns(shops):
    x, y = (
        shops.drop(columns="sold"),
        np.array(["low", "mid", "high"])[np.digitize(shops.sold, [35, 48])],
    )
    classifier, first = LifelongClassifier("shop"), y != "high"
    classifier.partial_fit(x[first], y[first], classes=["low", "mid", "high"])
    assert classifier.predict_proba(x)[:, 0].max() < 0.2
    assert classifier.partial_fit(x[~first], y[~first]).score(x, y) > 0.8
    with pytest.raises(ValueError, match="other is not in"):
        classifier.partial_fit(x[:1], ["other"])
