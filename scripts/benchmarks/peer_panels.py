"""The peers on grouped tables, each fitted on all of a panel's training rows at once."""

import io
import shutil
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import lightgbm
import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.impute import MissingIndicator, SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, SplineTransformer

from scripts.benchmarks.panels import Panel

Predict = Callable[[pd.DataFrame], np.ndarray]
CPU_SECONDS = 60  # A peer's time limit for a table, to fit and to predict.
MGCV_TASKS = 320  # mgcv has a dense column for each task, so it is not run on more.
OBJECTIVES = {"count": "poisson"}  # LightGBM names the other kinds as we do.
LOSSES = {"regression": "RMSE", "binary": "Logloss", "count": "Poisson", "multiclass": "MultiClass"}
FAMILIES = {"regression": "gaussian()", "binary": "binomial()", "count": "nb()"}
LIKELIHOODS = {"regression": "gaussian", "binary": "bernoulli_logit", "count": "poisson"}


def boosted_trees(panel: Panel) -> Predict:
    """Take the task as a category, and choose the leaves and the trees by 3-fold validation."""
    train = panel.part("train")
    x = panel.rows.drop(columns=["target", "split"])
    x = x.astype(dict.fromkeys(x.select_dtypes(exclude="number"), "category"))
    y, offset = panel.target("train"), _offset(panel, train)
    start = np.log(y.sum() / np.exp(offset).sum()) if panel.exposure else 0
    data = lightgbm.Dataset(x.loc[train.index], y, free_raw_data=False)
    if panel.exposure:
        data.set_init_score(offset + start)
    tried = []
    for leaves in (6, 31):
        settings = {"objective": OBJECTIVES.get(panel.kind, panel.kind), "learning_rate": 0.06}
        if panel.kind == "multiclass":
            settings["num_class"] = len(panel.classes)
        settings |= {"num_leaves": leaves, "num_threads": 1, "verbose": -1}
        stop = [lightgbm.early_stopping(30, verbose=False)]
        losses = lightgbm.cv(settings, data, 1000, nfold=3, stratified=False, callbacks=stop)
        losses = next(iter(losses.values()))
        tried.append((losses[-1], len(losses), leaves, settings))
    _, n_trees, _, settings = min(tried)
    booster = lightgbm.train(settings, data, n_trees)
    return lambda rows: (
        (booster.predict(x.loc[rows.index]).T * np.exp(_offset(panel, rows) + start)).T
    )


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
    import gpboost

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
    deadline, losses = time.process_time() + CPU_SECONDS / 3, []

    def stop_in_time(state: Any) -> None:
        """Keep the best trees so far, while there is still time to fit them to all rows."""
        losses.append(state.evaluation_result_list[0][2])
        if time.process_time() > deadline:
            raise gpboost.callback.EarlyStopException(np.argmin(losses), [])

    stopping["callbacks"] = [stop_in_time]
    n_trees = gpboost.train(settings, data(rest), 400, gp_model=model, **stopping).best_iteration
    booster = gpboost.train(settings, data(train), n_trees, gp_model=_random_effects(panel, train))

    def predict(rows: pd.DataFrame) -> np.ndarray:
        groups, slopes = _groups(panel, rows)
        inputs = x.loc[rows.index].to_numpy()
        found = booster.predict(inputs, group_data_pred=groups, group_rand_coef_data_pred=slopes)
        return centre + scale * found["response_mean"]

    return predict


def ordered_trees(panel: Panel) -> Predict:
    """Fit CatBoost with the task as a category, and stop early on a fifth of the rows."""
    import catboost

    train, x = panel.part("train"), panel.rows.drop(columns=["target", "split"])
    texts = list(x.select_dtypes(exclude="number"))
    x, y = x.fillna(dict.fromkeys(texts, "")), pd.Series(panel.target("train"), train.index)
    start = np.log(y.sum() / np.exp(_offset(panel, train)).sum()) if panel.kind == "count" else 0

    def data(rows: pd.DataFrame) -> catboost.Pool:
        baseline = _offset(panel, rows) + start if panel.kind == "count" else None
        return catboost.Pool(x.loc[rows.index], y[rows.index], texts, baseline=baseline)

    settings = {"loss_function": LOSSES[panel.kind], "learning_rate": 0.06, "thread_count": 1}
    settings |= {"verbose": False, "allow_writing_files": False}
    held_out = train.sample(frac=0.2, random_state=0)
    trial = catboost.CatBoost(settings | {"iterations": 1000, "early_stopping_rounds": 30})
    trial.fit(data(train.drop(held_out.index)), eval_set=data(held_out))
    model = catboost.CatBoost(settings | {"iterations": trial.tree_count_}).fit(data(train))

    def predict(rows: pd.DataFrame) -> np.ndarray:
        if panel.kind in ("binary", "multiclass"):
            probabilities = model.predict(x.loc[rows.index], "Probability", thread_count=1)
            return probabilities[:, 1] if panel.kind == "binary" else probabilities
        scores = model.predict(x.loc[rows.index], "RawFormulaVal", thread_count=1)
        return np.exp(scores + _offset(panel, rows) + start) if panel.kind == "count" else scores

    return predict


def additive_model(panel: Panel) -> Predict | None:
    """Fit R's ``bam``, with a smooth in each number and random effects of tasks and categories."""
    if not shutil.which("Rscript") or _run_r("library(mgcv)").returncode:
        raise ModuleNotFoundError(name="mgcv")
    is_train = panel.rows["split"] == "train"
    if panel.rows["task"][is_train].nunique() > MGCV_TASKS:
        return None
    x = panel.rows.drop(columns=["target", "split", *filter(None, [panel.exposure])])
    table = pd.DataFrame({"y": panel.rows["target"], "train": is_train.astype(int)})
    table["shift"], terms = _offset(panel, panel.rows), ["offset(shift)"]
    for index, (column, values) in enumerate(x.items()):
        name, seen = f"x{index}", values[is_train]
        if seen.nunique() < 2:
            continue
        if values.dtype.kind in "biuf":
            table[name] = ((values - seen.mean()) / seen.std()).fillna(0)
            terms.append(
                f"s({name}, k={min(seen.nunique() - 1, 10)})" if seen.nunique() > 4 else name
            )
        else:
            table[name] = "c" + values.fillna("")
            terms.append(f"s({name}, bs='re')")
        if column == panel.time:
            terms.append(f"s(x{x.columns.get_loc('task')}, {name}, bs='re')")
    with TemporaryDirectory() as folder:
        table.to_csv(path := Path(folder) / "rows.csv", index=False)
        # A level that the fit has not seen gets no effect.
        run = _run_r(f"""library(mgcv); rows <- read.csv('{path}', stringsAsFactors=TRUE)
            fit <- bam(y ~ {" + ".join(terms)}, {FAMILIES[panel.kind]},
                       rows[rows$train == 1, ], discrete=TRUE)
            cat(predict(fit, rows, type='response', discrete=FALSE), sep='\\n')""")
    if run.returncode:
        raise RuntimeError(run.stderr.strip() or "R was stopped.")
    means = pd.Series(np.loadtxt(io.StringIO(run.stdout)), panel.rows.index)
    return lambda rows: means[rows.index].to_numpy()


def indicators(panel: Panel) -> Predict:
    """Fit a penalised linear model to splines and indicators, tuned by 3-fold validation."""
    x = panel.rows.drop(columns=["target", "split"])
    numbers, texts = list(x.select_dtypes("number")), list(x.select_dtypes(exclude="number"))
    x, train = x.fillna(dict.fromkeys(texts, "")), panel.part("train").index
    design = make_column_transformer(
        (make_pipeline(SimpleImputer(), SplineTransformer()), numbers),
        (MissingIndicator(features="all"), numbers),
        (OneHotEncoder(handle_unknown="ignore"), texts),
    ).fit(x.loc[train])
    penalties, folds = np.logspace(-1, 3, 9), KFold(3, shuffle=True, random_state=0)
    model, grid, scoring = Ridge(), {"alpha": penalties}, "neg_mean_squared_error"
    if is_classes := panel.kind == "multiclass":
        model, grid, scoring = (
            LogisticRegression(max_iter=300),
            {"C": 1 / penalties},
            "neg_log_loss",
        )
    search = GridSearchCV(model, grid, scoring=scoring, cv=folds)
    search.fit(design.transform(x.loc[train]), panel.target("train"))
    predict = search.predict_proba if is_classes else search.predict
    return lambda rows: predict(design.transform(x.loc[rows.index]))


# The peers beside LightGBM. A peer returns None for a table that it is not run on.
Peers = dict[str, Callable[[Panel], Predict | None]]
PEERS: Peers = {
    "mixed_model": mixed_model,
    "gpboost": mixed_trees,
    "catboost": ordered_trees,
    "mgcv": additive_model,
}
HARD_PEERS: Peers = {"catboost": ordered_trees, "indicators": indicators}


def _run_r(script: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(["Rscript", "-"], input=script, capture_output=True, text=True)


def _offset(panel: Panel, rows: pd.DataFrame) -> np.ndarray:
    return np.log(rows[panel.exposure].to_numpy(float)) if panel.exposure else np.zeros(len(rows))


def _units(panel: Panel) -> tuple[float, float]:
    y = panel.part("train")["target"]
    return (y.mean(), y.std()) if panel.kind == "regression" else (0.0, 1.0)


def _numbers(panel: Panel) -> pd.DataFrame:
    """Standardise the features, without the columns that the training rows cannot tell apart."""
    x = panel.rows.drop(columns=["task", "target", "split", *filter(None, [panel.parent])])
    x = pd.get_dummies(x, drop_first=True).astype(float)
    x = ((x - x.mean()) / x.std()).fillna(0)
    seen = x[panel.rows["split"] == "train"]
    return x.loc[:, np.abs(np.linalg.qr(seen - seen.mean(), "r").diagonal()) > 1e-6]


def _groups(panel: Panel, rows: pd.DataFrame) -> tuple[np.ndarray, np.ndarray | None]:
    groups = rows[["task", *filter(None, [panel.parent])]].to_numpy(str)
    if not panel.time:
        return groups, None
    times = panel.part("train")[panel.time]
    return groups, ((rows[[panel.time]] - times.mean()) / times.std()).to_numpy()


def _random_effects(panel: Panel, rows: pd.DataFrame) -> Any:
    import gpboost

    groups, slopes = _groups(panel, rows)
    return gpboost.GPModel(
        likelihood=LIKELIHOODS[panel.kind],
        group_data=groups,
        group_rand_coef_data=slopes,
        ind_effect_group_rand_coef=None if slopes is None else [1],
        matrix_inversion_method="cholesky",
        num_parallel_threads=1,
    )
