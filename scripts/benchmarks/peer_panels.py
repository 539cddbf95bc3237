"""LightGBM, a mixed model and GPBoost, each fitted on all of a panel's training rows at once."""

from collections.abc import Callable

import gpboost
import lightgbm
import numpy as np
import pandas as pd

from scripts.benchmarks.panels import Panel

Predict = Callable[[pd.DataFrame], np.ndarray]
OBJECTIVES = {"regression": "regression", "binary": "binary", "count": "poisson"}
LIKELIHOODS = {"regression": "gaussian", "binary": "bernoulli_logit", "count": "poisson"}


def boosted_trees(panel: Panel) -> Predict:
    """Take the task as a category, and choose the leaves and the trees by 3-fold validation."""
    train = panel.part("train")
    x = panel.rows.drop(columns=["target", "split"])
    x = x.astype(dict.fromkeys(x.select_dtypes(exclude="number"), "category"))
    y, offset = train["target"], _offset(panel, train)
    start = np.log(y.sum() / np.exp(offset).sum()) if panel.exposure else 0
    data = lightgbm.Dataset(x.loc[train.index], y, free_raw_data=False)
    if panel.exposure:
        data.set_init_score(offset + start)
    tried = []
    for leaves in (6, 31):
        settings = {"objective": OBJECTIVES[panel.kind], "learning_rate": 0.06}
        settings |= {"num_leaves": leaves, "num_threads": 1, "verbose": -1}
        stop = [lightgbm.early_stopping(30, verbose=False)]
        losses = lightgbm.cv(settings, data, 1000, nfold=3, stratified=False, callbacks=stop)
        losses = next(iter(losses.values()))
        tried.append((losses[-1], len(losses), leaves, settings))
    _, n_trees, _, settings = min(tried)
    booster = lightgbm.train(settings, data, n_trees)
    return lambda rows: booster.predict(x.loc[rows.index]) * np.exp(_offset(panel, rows) + start)


def mixed_model(panel: Panel) -> Predict:
    """Fit a linear model with an intercept per task and parent, and a slope in time per task."""
    train, x = panel.part("train"), _numbers(panel).assign(one=1.0)
    model, (centre, scale) = _random_effects(panel, train), _units(panel)
    offset = {"offset": _offset(panel, train)} if panel.exposure else {}
    model.fit((train["target"] - centre) / scale, x.loc[train.index].to_numpy(), **offset)

    def predict(rows: pd.DataFrame) -> np.ndarray:
        groups, slopes = _groups(panel, rows)
        found = model.predict(
            X_pred=x.loc[rows.index].to_numpy(),
            group_data_pred=groups,
            group_rand_coef_data_pred=slopes,
            **offset | ({"offset_pred": _offset(panel, rows)} if offset else {}),
        )
        return centre + scale * found["mu"]

    return predict


def mixed_trees(panel: Panel) -> Predict:
    """Boost trees beside the same random effects, and stop early on a fifth of the rows."""
    train, x, (centre, scale) = panel.part("train"), _numbers(panel), _units(panel)
    settings = {"learning_rate": 0.05, "num_leaves": 10, "num_threads": 1, "verbose": -1}
    settings["min_data_in_leaf"] = 10

    def data(rows: pd.DataFrame) -> gpboost.Dataset:
        return gpboost.Dataset(x.loc[rows.index].to_numpy(), (rows["target"] - centre) / scale)

    held_out = train.sample(frac=0.2, random_state=0)
    rest = train.drop(held_out.index)
    model = _random_effects(panel, rest)
    groups, slopes = _groups(panel, held_out)
    model.set_prediction_data(group_data_pred=groups, group_rand_coef_data_pred=slopes)
    stopping = {"valid_sets": data(held_out), "early_stopping_rounds": 15, "verbose_eval": False}
    n_trees = gpboost.train(settings, data(rest), 400, gp_model=model, **stopping).best_iteration
    booster = gpboost.train(settings, data(train), n_trees, gp_model=_random_effects(panel, train))

    def predict(rows: pd.DataFrame) -> np.ndarray:
        groups, slopes = _groups(panel, rows)
        inputs = x.loc[rows.index].to_numpy()
        found = booster.predict(inputs, group_data_pred=groups, group_rand_coef_data_pred=slopes)
        return centre + scale * found["response_mean"]

    return predict


PEERS = {"LightGBM": boosted_trees, "mixed model": mixed_model, "GPBoost": mixed_trees}


def _offset(panel: Panel, rows: pd.DataFrame) -> np.ndarray:
    return np.log(rows[panel.exposure].to_numpy(float)) if panel.exposure else np.zeros(len(rows))


def _units(panel: Panel) -> tuple[float, float]:
    y = panel.part("train")["target"]
    return (y.mean(), y.std()) if panel.kind == "regression" else (0.0, 1.0)


def _numbers(panel: Panel) -> pd.DataFrame:
    """Standardise the features, without the columns that the training rows cannot tell apart."""
    x = panel.rows.drop(columns=["task", "target", "split", *filter(None, [panel.parent])])
    x = pd.get_dummies(x, drop_first=True).astype(float)
    x = ((x - x.mean()) / x.std()).fillna(x)
    seen = x[panel.rows["split"] == "train"]
    return x.loc[:, np.abs(np.linalg.qr(seen - seen.mean(), "r").diagonal()) > 1e-6]


def _groups(panel: Panel, rows: pd.DataFrame) -> tuple[np.ndarray, np.ndarray | None]:
    groups = rows[["task", *filter(None, [panel.parent])]].to_numpy(str)
    if not panel.time:
        return groups, None
    times = panel.part("train")[panel.time]
    return groups, ((rows[[panel.time]] - times.mean()) / times.std()).to_numpy()


def _random_effects(panel: Panel, rows: pd.DataFrame) -> gpboost.GPModel:
    groups, slopes = _groups(panel, rows)
    return gpboost.GPModel(
        likelihood=LIKELIHOODS[panel.kind],
        group_data=groups,
        group_rand_coef_data=slopes,
        ind_effect_group_rand_coef=None if slopes is None else [1],
        matrix_inversion_method="cholesky",
        num_parallel_threads=1,
    )
