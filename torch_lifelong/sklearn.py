"""Estimators for scikit-learn, whose ``X`` has a column that names each row's task."""

from collections.abc import Sequence
from copy import deepcopy
from inspect import signature
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.sparse import issparse
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import (
    check_array,
    check_consistent_length,
    check_is_fitted,
    column_or_1d,
    validate_data,
)

from torch_lifelong.core.learner import Learner
from torch_lifelong.core.likelihoods import Kind
from torch_lifelong.data.io.frames import to_pandas
from torch_lifelong.errors import InputError, require
from torch_lifelong.learners import Auto
from torch_lifelong.model import Model
from torch_lifelong.model.predictions import means

__all__ = ["LifelongClassifier", "LifelongRegressor"]

TASK, TARGET, WEIGHT = "(task)", "(target)", "(weight)"  # The columns that are added to X.
MAX_MEAN_REPEATS = 10  # Integer weights are applied by repeating rows, up to this mean weight.
Column = str | int


class _Lifelong(BaseEstimator):  # type: ignore[misc]
    """The base of both estimators. It turns ``X``, ``y`` and weights into a ``Model``'s table."""

    def __init__(
        self,
        task: Column | Sequence[Column] | None = None,
        *,
        learner: Learner[Any] | None = None,
        time: Column | None = None,
        parent: Column | None = None,
        categorical: Sequence[Column] = (),
    ) -> None:
        self.task, self.learner = task, learner
        self.time, self.parent, self.categorical = time, parent, categorical

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def set_params(self, **params: Any) -> Self:
        """Set parameters, including the learner's, as in ``learner__n_components``."""
        nested = [key for key in params if key.startswith("learner__")]
        changes = {key.removeprefix("learner__"): params.pop(key) for key in nested}
        super().set_params(**params)
        if changes:
            learner = self.learner or Auto()
            arguments = {key: getattr(learner, key) for key in signature(type(learner)).parameters}
            self.learner = type(learner)(**arguments | changes)
        return self

    def _table(self, x: Any, *, reset: bool = False) -> pd.DataFrame:
        if not reset:
            check_is_fitted(self)
        if issparse(x) or not isinstance(frame := to_pandas(x), pd.DataFrame):
            has_groups = self.task is not None or self.parent is not None
            has_text = has_groups or _as_list(self.categorical)
            settings = {"dtype": None if has_text else "numeric", "ensure_all_finite": False}
            frame = pd.DataFrame(check_array(x, estimator=self, **settings)).infer_objects()
        validate_data(self, frame, reset=reset, skip_check_array=True)
        names = getattr(self, "feature_names_in_", [f"x{j}" for j in range(frame.shape[1])])
        frame = frame.set_axis(list(names), axis=1).reset_index(drop=True)
        return frame.assign(**{TASK: "all"}) if self.task is None else frame

    def _learn(self, x: Any, y: Any, weights: Any, kind: Kind, **roles: Any) -> Self:
        is_first = not self.__sklearn_is_fitted__()
        table = self._table(x, reset=is_first)
        check_consistent_length(table, y)
        weights = np.ones(len(y)) if weights is None else _checked_weights(weights, len(y))
        is_repeats = (weights % 1 == 0).all() and weights.mean() <= MAX_MEAN_REPEATS
        if is_first:
            learner = Auto() if self.learner is None else deepcopy(self.learner)
            require(isinstance(learner, Learner), "learner", learner, "a Learner, as in ELLA()")
            is_weighted = learner.takes_roles and kind != "multiclass" and not is_repeats
            tasks = _as_list(self.task) or [TASK]
            roles |= {"time": self.time, "parent": self.parent}
            roles = {key: _name(table, value) for key, value in roles.items() if value is not None}
            model = Model(
                learner,
                [_name(table, column) for column in tasks],
                TARGET,
                kind=kind,
                weight=WEIGHT if is_weighted else None,
                categorical=[_name(table, column) for column in _as_list(self.categorical)],
                **roles,
            )
        else:
            model = self.model_
        table[TARGET] = y
        if model.columns.weight:
            table[WEIGHT] = weights
        else:
            # Fractional or large weights are applied by systematic resampling of the rows.
            drawn = np.diff(np.floor(weights.cumsum() / weights.mean() + 0.5), prepend=0)
            counts = weights if is_repeats else drawn
            table = table.loc[table.index.repeat(counts.astype(int))]
            # Sort by hash, so that a weight of 2 gives the same model as a repeated row.
            hashes = pd.util.hash_pandas_object(table, index=False)
            table = table.iloc[hashes.argsort(kind="stable")]
        self.model_: Model = model.learn(table, repeats=True)
        return self


class LifelongRegressor(RegressorMixin, _Lifelong):  # type: ignore[misc]
    """Predicts a number for each row, from what its task and all others have shown.

    Columns are given by name, or by position. ``X`` may hold categories, dates and empty cells.

    Args:
        task: The column that names each row's task, or several. With none, there is one task.
        learner: The learner, which is copied before it learns. The default is ``Auto``.
        time: The column of each row's date or time.
        parent: The column of the group that each task belongs to.
        categorical: Columns of numbers that are to be read as categories.
        kind: ``"regression"`` or ``"count"``.
        exposure: The column that a count is proportional to. It makes the target a count.

    Attributes:
        model_ (Model): The fitted model, which can explain, export and save what it has learned.
    """

    def __init__(
        self,
        task: Column | Sequence[Column] | None = None,
        *,
        learner: Learner[Any] | None = None,
        time: Column | None = None,
        parent: Column | None = None,
        categorical: Sequence[Column] = (),
        kind: Kind = "regression",
        exposure: Column | None = None,
    ) -> None:
        super().__init__(task, learner=learner, time=time, parent=parent, categorical=categorical)
        self.kind, self.exposure = kind, exposure

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Discard anything learned earlier, and learn these rows."""
        self.__dict__.pop("model_", None)
        return self.partial_fit(X, y, sample_weight)

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Learn more rows, of new tasks or of known ones."""
        require(self.kind in ("regression", "count"), "kind", self.kind, "'regression' or 'count'")
        kind = self.kind if self.exposure is None else "count"
        return self._learn(X, _targets(y, np.float64), sample_weight, kind, exposure=self.exposure)

    def predict(self, X: Any) -> np.ndarray:
        """Return the predicted means ``(n,)``."""
        table = self._table(X)
        return self.model_.predict(table, None)["prediction"].to_numpy(copy=True)


class LifelongClassifier(ClassifierMixin, _Lifelong):  # type: ignore[misc]
    """Predicts a class for each row. Its arguments are the first five of ``LifelongRegressor``.

    Attributes:
        classes_ (ndarray): The labels, in the order of ``predict_proba``.
        model_ (Model): The fitted model, whose labels are the positions in ``classes_``.
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Discard anything learned earlier, and learn these rows."""
        self.__dict__.pop("model_", None)
        return self.partial_fit(X, y, sample_weight=sample_weight)

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Learn more rows. The first call needs ``classes`` if its ``y`` lacks some."""
        check_classification_targets(y := _targets(y, None))
        if not self.__sklearn_is_fitted__():
            self.classes_ = np.unique(y if classes is None else classes)
            if len(self.classes_) < 2:
                raise InputError(
                    "y has only one class. To start with such rows, pass classes to partial_fit."
                )
        codes = pd.Index(self.classes_).get_indexer(y)
        if (codes < 0).any():
            raise InputError(f"The label {y[codes.argmin()]} is not in the first call's classes.")
        if len(self.classes_) == 2:
            return self._learn(X, codes, sample_weight, "binary")
        declared = pd.Categorical.from_codes(codes, list(map(str, range(len(self.classes_)))))
        return self._learn(X, declared, sample_weight, "multiclass")

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the probabilities ``(n, classes)``, in the order of ``classes_``."""
        table, pipeline = self._table(X), self.model_.pipeline
        values = means(pipeline.learner, *pipeline.inputs(pipeline.read_unlabelled(table)))
        if not self.model_.learner.likelihood.per_class:
            return np.hstack([1 - values, values])
        probabilities = np.zeros((len(table), len(self.classes_)))
        probabilities[:, np.array(self.model_.learner.classes(None), int)] = values
        return probabilities

    def predict(self, X: Any) -> np.ndarray:
        """Return the likeliest labels."""
        best = self.predict_proba(X).argmax(1)
        return self.classes_[best]


def _as_list(columns: Column | Sequence[Column] | None) -> list[Column]:
    return [] if columns is None else np.atleast_1d(np.array(columns, object)).tolist()


def _name(table: pd.DataFrame, column: Column) -> str:
    if isinstance(column, str):
        return column
    width = table.shape[1]
    require(-width <= column < width, "A position", column, "that of a column of X")
    return table.columns[column]


def _targets(y: Any, dtype: Any) -> np.ndarray:
    if y is None:
        raise InputError("This estimator requires y to be passed, but the target y is None.")
    return column_or_1d(check_array(y, ensure_2d=False, dtype=dtype, input_name="y"), warn=True)


def _checked_weights(weights: Any, n_rows: int) -> np.ndarray:
    weights = check_array(
        weights,
        ensure_2d=False,
        dtype=np.float64,
        ensure_non_negative=True,
        input_name="sample_weight",
    )
    require(weights.shape == (n_rows,), "sample_weight", weights.shape, f"of shape ({n_rows},)")
    if not weights.any():
        raise InputError("Every sample weight is zero, so there is nothing to learn.")
    return weights
