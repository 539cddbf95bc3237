"""Forecasts from rolling origins, beside those of simple baselines."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from torch_lifelong.data.table import Table
from torch_lifelong.errors import InputWarning
from torch_lifelong.model.monitoring import outcomes

if TYPE_CHECKING:
    from torch_lifelong.model.model import Model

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
    model: "Model",
    baselines: Mapping[str, Callable[[], "Model"]],
    rows: Table,
    labels: pd.Series,
    steps: np.ndarray,
    windows: list[tuple[int, int]],
    level: float,
) -> Backtest:
    """Teach a new model up to each origin in turn, and have it forecast.

    Args:
        model: Learns in place.
        baselines: Each is made afresh for every origin.
        rows: In order of time.
        labels: Each row's time, as it is written.
        steps: Its rank among the distinct times.
        windows: The step of each origin, and the last one to forecast from it.
        level: Of the intervals.
    """
    parts, losses, learned = [], [], -1
    for origin, end in windows:
        past, ahead = rows.without(steps > origin), (steps > origin) & (steps <= end)
        model.learn(rows.without((steps <= learned) | (steps > origin)), repeats=True)
        assert model.encoding is not None
        target, asked, learned = model.encoding.target, rows.without(~ahead), origin
        with warnings.catch_warnings(action="ignore", category=InputWarning):
            forecasts = {MODEL: model.predict(asked.to_frame(), level)}
            for name, make in baselines.items():
                forecasts[name] = make().learn(past, repeats=True).predict(asked.to_frame(), None)
        part = outcomes(target, asked, forecasts[MODEL])
        earlier = outcomes(target, past, pd.DataFrame())
        last = part["task"].map(earlier.groupby("task")["target"].last())
        forecasts[LAST] = pd.DataFrame({"prediction": last.fillna(earlier["target"].iloc[-1])})
        positive = target.classes[1] if target.kind == "binary" else None
        own = {
            k: _loss(part["target"], v, bool(target.likelihood.per_class), positive)
            for k, v in forecasts.items()
        }
        losses.append(pd.DataFrame(own, part.index))
        for name in list(forecasts)[1:]:
            part[f"{name}_prediction"] = forecasts[name]["prediction"].to_numpy()
        part.insert(0, "horizon", steps[ahead] - origin)
        part.insert(0, "origin", labels[steps == origin].iloc[0])
        parts.append(part)
    metric = "error rate" if target.likelihood.per_class else "RMSE"
    return Backtest(pd.concat(parts), pd.concat(losses), metric)


def _loss(truth: pd.Series, forecast: pd.DataFrame, is_label: bool, positive: Any) -> Any:
    y, predictions = truth.to_numpy(), forecast["prediction"].to_numpy()
    if is_label:
        return (predictions != y).astype(float)
    if positive is not None:
        y, predictions = y == positive, forecast.get("probability", predictions == positive)
    return (np.asarray(predictions, float) - y.astype(float)) ** 2
