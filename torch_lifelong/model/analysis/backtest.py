"""Forecasts from rolling origins, beside those of simple baselines."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from torch_lifelong.core.learner import Learner
from torch_lifelong.core.unlearned import unlearned
from torch_lifelong.data.dedup.seen import SeenRows
from torch_lifelong.data.encode.roles import Columns
from torch_lifelong.data.encode.target import Target
from torch_lifelong.data.split import Rule
from torch_lifelong.data.table import Table
from torch_lifelong.learners import Isolated, Pooled
from torch_lifelong.model.analysis.monitoring import outcomes
from torch_lifelong.model.checks import Spellings
from torch_lifelong.model.pipeline import Pipeline, ReadOptions
from torch_lifelong.model.tables import TableLike
from torch_lifelong.notices import collecting_notices

BASELINES: dict[str, Callable[[], Learner[Any]]] = {"isolated": Isolated, "pooled": Pooled}
MODEL, LAST = "model", "last_value"


@dataclass(frozen=True)
class Backtest:
    """What ``Model.backtest`` found.

    Its tables have the number of ``rows``, the error of the ``model`` and of each baseline, and
    the ``coverage`` of any intervals. The error is an RMSE, for a binary target that of the
    probability; for more classes it is the share that is wrong.

    Attributes:
        rows: Each forecast, with its ``origin``, its ``horizon`` in steps of the table's times,
            its ``task`` and its ``target``.
        losses: For the same rows, the squared error or the miss of each forecaster.
        metric: The name of the error.
    """

    rows: pd.DataFrame
    losses: pd.DataFrame
    metric: str

    @property
    def overall(self) -> pd.Series:
        """The errors over all forecasts."""
        return self._by(np.zeros(len(self.rows))).iloc[0].rename(self.metric)

    @property
    def by_horizon(self) -> pd.DataFrame:
        """The errors at each distance from the origin."""
        return self._by(self.rows["horizon"]).sort_index()

    @property
    def by_task(self) -> pd.DataFrame:
        """The errors of each task."""
        return self._by(self.rows["task"])

    @property
    def by_origin(self) -> pd.DataFrame:
        """The errors from each origin."""
        return self._by(self.rows["origin"])

    def _by(self, groups: Any) -> pd.DataFrame:
        groups = pd.Index(groups)
        losses = self.losses.groupby(groups, sort=False)
        table = losses.mean() ** (0.5 if self.metric == "RMSE" else 1)
        table.insert(0, "rows", losses.size())
        if "lower" in self.rows:
            covered = self.rows["target"].between(self.rows["lower"], self.rows["upper"])
            table["coverage"] = covered.groupby(groups).mean()
        return table


def backtest(
    original: Pipeline,
    table: TableLike | Table,
    origins: int | Sequence[Any],
    time: str | None,
    horizon: int | None,
    level: float,
    baselines: bool,
) -> Backtest:
    """Teach a new model up to each origin in turn, and forecast. See ``Model.backtest``."""
    columns, learner = original.columns, original.learner
    if original.scale and original.scale.labels:  # The table may hold them as plain text.
        columns = replace(columns, levels=original.scale.labels)
    pipeline = _unlearned(original, unlearned(learner), columns)
    rule = Rule(time or columns.time, origins=origins)
    rows = rule.in_order(pipeline.new_rows(table))
    steps, windows = rule.windows(rows, horizon)
    if not (columns.kind or columns.exposure):
        # Judge the kind by all rows, since the earliest might have only two values.
        kind = Target.fit(rows, columns.target, None, columns.positive).kind
        pipeline.configure(kind=None if kind == "binary" else kind)
    compared = baselines and learner.needs_names and not learner.takes_raw_inputs
    plain = pipeline.columns.without_roles()
    plain = replace(plain, parent=None, ignore=(*plain.ignore, *filter(None, [plain.parent])))
    times = rows.column(str(rule.time)).text.str.replace(r"(\.\d{4})\d+$", r"\1", regex=True)
    parts, losses, learned = [], [], -1
    for origin, end in windows:
        is_ahead = (steps > origin) & (steps <= end)
        past, ahead = rows.without(steps > origin), rows.without(~is_ahead)
        _learn(pipeline, rows.without((steps <= learned) | (steps > origin)))
        assert pipeline.encoding is not None
        target, learned = pipeline.encoding.target, origin
        with collecting_notices():
            forecasts = {MODEL: pipeline.predict_for_scoring(ahead, level=level)}
            for name, make in BASELINES.items() if compared else ():
                _learn(baseline := _unlearned(original, make(), plain), past)
                forecasts[name] = baseline.predict_for_scoring(ahead, level=None)
        part = outcomes(target, ahead, forecasts[MODEL])
        earlier = outcomes(target, past, pd.DataFrame())
        last = part["task"].map(earlier.groupby("task")["target"].last())
        forecasts[LAST] = pd.DataFrame({"prediction": last.fillna(earlier["target"].iloc[-1])})
        errors = {name: _loss(target, part["target"], values) for name, values in forecasts.items()}
        losses.append(pd.DataFrame(errors, part.index))
        for name in list(forecasts)[1:]:
            part[f"{name}_prediction"] = forecasts[name]["prediction"].to_numpy()
        part.insert(0, "horizon", steps[is_ahead] - origin)
        part.insert(0, "origin", times[steps == origin].iloc[0])
        parts.append(part)
    metric = "error rate" if target.likelihood.per_class else "RMSE"
    return Backtest(pd.concat(parts), pd.concat(losses), metric)


def _learn(pipeline: Pipeline, rows: Table) -> None:
    pipeline.learn(pipeline.prepare(rows, ReadOptions(repeats=True)))


def _unlearned(pipeline: Pipeline, learner: Learner[Any], columns: Columns) -> Pipeline:
    """Return a pipeline with the same settings, for a learner that has learned nothing."""
    blank: dict[str, Any] = {"seen": SeenRows(), "spellings": Spellings(), "statistics": {}}
    return replace(pipeline, learner=learner, columns=columns, encoding=None, **blank)


def _loss(target: Target, truth: pd.Series, forecast: pd.DataFrame) -> Any:
    y, predictions = truth.to_numpy(), forecast["prediction"].to_numpy()
    if target.likelihood.per_class:
        return (predictions != y).astype(float)
    if target.kind == "binary":
        positive = target.classes[1]
        y, predictions = y == positive, forecast.get("probability", predictions == positive)
    return (np.asarray(predictions, float) - y.astype(float)) ** 2
