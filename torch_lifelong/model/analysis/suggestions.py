"""Which of a table's tasks or rows to label next."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd
import torch

from torch_lifelong.core.likelihoods import Kind
from torch_lifelong.core.mixed_model import Candidates
from torch_lifelong.core.predictor import no_grad_or_autocast
from torch_lifelong.curricula.design import RowGains, TaskGains
from torch_lifelong.curricula.posterior import Posterior
from torch_lifelong.curricula.repeats import Repeats
from torch_lifelong.curricula.variance import WORK, greedy, posterior_of, require_posterior
from torch_lifelong.data.encode.target import has_value
from torch_lifelong.data.io.frames import to_pandas
from torch_lifelong.data.parse.cells import refuse
from torch_lifelong.data.table import Table, with_source
from torch_lifelong.errors import (
    InputError,
    listing,
    require,
    require_choice,
    require_count,
    require_positive,
    suggestion,
)
from torch_lifelong.model.pipeline import Pipeline, ReadOptions
from torch_lifelong.model.tables import TableLike, as_names
from torch_lifelong.notices import warn

LEVELS = ("tasks", "rows")
# The number of suggestions if neither a number nor a budget is given.
DEFAULT_COUNT = 100


def suggest(
    pipeline: Pipeline,
    candidates: TableLike,
    n: int | None,
    level: str,
    targets: Any,
    cost: str | None,
    budget: float | None,
) -> pd.DataFrame:
    """Choose tasks or rows greedily, by the variance that they remove. See ``Model.suggest``."""
    if isinstance(targets, list) and targets:
        targets = to_pandas(targets)  # Records become a table, and names stay a list.
    if not isinstance(targets, str | int | Sequence | np.ndarray | pd.Series | pd.Index | None):
        targets = pipeline.as_frame(targets)
    frame = pipeline.as_frame(candidates)
    require_posterior(pipeline.learner)
    require_choice("level", level, LEVELS)
    require_count("n", n, optional=True)
    require_positive("budget", budget, optional=True)
    require(isinstance(cost, str | int | None), "cost", type(cost), "a column's name, or 'rows'")
    if not len(frame):
        raise InputError("There are no candidates: the table has no rows.")
    is_binary = pipeline.columns.kind == "binary"
    pipeline, rows = _with_labels(pipeline, _named(pipeline, frame), cost)
    is_binary |= pipeline.encoding is not None and pipeline.encoding.target.kind == "binary"
    offered, groups = _candidates(pipeline, rows), rows.groups
    costs, names = _costs(rows, cost, level), groups.names
    wanted_rows: Candidates | None = None
    if isinstance(targets, pd.DataFrame):
        require(len(targets) > 0, "targets", targets.shape, "a table with rows")
        wanted_rows = _candidates(pipeline, _named(pipeline, targets))
        if new := [
            name for name in wanted_rows.names if name not in pipeline.learner and name not in names
        ]:
            warn(
                "unknown_targets",
                f"The targets {listing(new, 4)} are not learned or on offer, so they count as new.",
            )
    elif targets is not None:
        wanted = _target_names(pipeline, targets, names)
        wanted_rows = Candidates(wanted, offered.x[:0], [0] * len(wanted))
        costs[np.isin(names, wanted) if level == "tasks" else []] = math.inf
    if not np.isfinite(costs).any():
        raise InputError("Every task in the table is a target, so there is no candidate.")

    valued = TaskGains if level == "tasks" else partial(RowGains, robust=is_binary)
    with no_grad_or_autocast(offered.x.device):
        posterior = partial(
            posterior_of,
            pipeline.learner,
            offered,
            wanted_rows,
            WORK[level],
            curves=level == "rows",
        )
        chosen, error = _chosen(posterior, valued, costs, n, budget)
    if not chosen:
        raise InputError(
            f"The budget, {budget:g}, buys nothing: the least cost is {costs.min():g}."
        )
    places, gain = map(np.array, zip(*chosen, strict=True))
    scores = np.divide(gain, costs[places], np.full_like(gain, np.inf), where=costs[places] > 0)
    columns: dict[str, Any] = {"score": scores, "gain": gain}
    columns |= {"cost": costs[places], "share": gain.cumsum() / max(error, 1e-300)}
    if level == "tasks":
        return pd.DataFrame(
            {"task": [names[at] for at in places], **columns, "rows": groups.sizes[places]}
        )
    places = groups.order[places]
    return pd.DataFrame(
        {"task": rows.names.to_numpy(object)[places], **columns}, rows.rows.index[places]
    )


def _chosen(
    posterior: Callable[[], Posterior],
    valued: Callable[[Posterior], TaskGains | RowGains],
    costs: np.ndarray,
    n: int | None,
    budget: float | None,
) -> tuple[list[tuple[int, float]], float]:
    """Return the choices with their gains, and the error before any."""
    now = posterior()
    error, gains = float(now.error()), valued(now)
    is_by_task = isinstance(gains, TaskGains)
    prices = now.own.new_full((len(now.sizes) if is_by_task else len(costs),), math.inf)
    alone = gains.gains() if budget else torch.zeros_like(prices)
    prices[: len(costs)] = prices.new_tensor(costs)
    if is_by_task and len(now.offered[: len(costs)].unique(dim=0)) < len(costs):
        warn(
            "identical_candidates",
            "Some tasks offer the same inputs. All but one of those come last, whatever they gain.",
        )

    def choices(gains: TaskGains | RowGains, budget: float) -> Iterator[tuple[int, float]]:
        return greedy(gains, prices, budget, None if is_by_task else Repeats(gains.posterior))

    most = n or (None if budget else DEFAULT_COUNT)
    chosen = list(islice(choices(gains, budget or math.inf), most))
    best = int(alone.where(prices <= (budget or 0), 0).argmax())
    if budget and prices[best] <= budget and alone[best] > 1.001 * sum(g for _, g in chosen):
        # Cheap candidates have left no room for one that is worth more than all of them.
        left, prices[best] = budget - float(prices[best]), 0
        chosen = list(islice(choices(valued(posterior()), left), n))
    return chosen, error


def _named(pipeline: Pipeline, frame: pd.DataFrame) -> Table:
    table = pipeline.read_unlabelled(frame)
    for name in pipeline.columns.task_columns:
        column = table.column(name)
        refuse(column.cells, column.text == "", "is empty, but every row needs a task")
    return table


def labelled_rows(pipeline: Pipeline, table: Table) -> np.ndarray:
    """Mark the rows that have a target."""
    target = pipeline.columns.target
    return has_value(table.column(target)) if target in table else np.zeros(len(table), bool)


def _with_labels(pipeline: Pipeline, table: Table, cost: str | None) -> tuple[Pipeline, Table]:
    """Return a model that has learned the table's labelled rows, and the other rows."""
    target, labelled = pipeline.columns.target, labelled_rows(pipeline, table)
    if labelled.all():
        raise InputError(
            f"Every row has a value in {target!r}, so nothing is left to label. Empty that cell in "
            "the rows that are on offer, or leave the column out."
        )
    if pipeline.learner.names and not labelled.any():
        return pipeline, table
    pipeline, frame = pipeline.copied(), table.to_frame()
    features = pipeline.encoding.features if pipeline.encoding else ()
    used = (pipeline.columns.weight, pipeline.columns.exposure, *(each.name for each in features))
    if cost and cost in table and cost not in used:
        frame = frame.drop(columns=table.column(cost).cells.name)
    is_informative = labelled.any() and (
        pipeline.learner.names or table.column(target).text[labelled].nunique() > 1
    )
    if labelled.any() and not is_informative:
        warn(
            "constant_labels",
            "The labels so far are all the same, so the choice goes by the inputs alone.",
        )
    if is_informative:
        pipeline.learn(pipeline.prepare(frame[labelled]))
    else:  # There is nothing to learn, so only fit an encoding of the inputs.
        kind: Kind = "count" if pipeline.columns.exposure else "regression"
        pipeline.configure(kind=kind, positive=None)
        named = table.column(target).name if target in table else target
        blank = with_source(frame.assign(**{named: 0.0}), table.source, own_labels=False)
        pipeline.adopt(pipeline.prepare(blank, ReadOptions(repeats=True, add=None)))
    return pipeline, table.without(labelled)


def _candidates(pipeline: Pipeline, rows: Table) -> Candidates:
    groups, device = rows.groups, pipeline.learner.anchor.device
    x = torch.as_tensor(pipeline.features(rows)[groups.order], dtype=torch.float64, device=device)
    assert pipeline.encoding is not None
    schema = pipeline.schema(pipeline.encoding)
    return Candidates(groups.names, x, groups.sizes.tolist(), schema=schema)


def _target_names(
    pipeline: Pipeline, targets: str | Sequence[str], offered: list[str]
) -> list[str]:
    names = list(dict.fromkeys(as_names(targets)))
    require(bool(names), "targets", targets, "one or more task names")
    for name in names:
        if name not in pipeline.learner and name not in offered:
            hint = suggestion(name, [*offered, *pipeline.learner.names])
            raise InputError(f"There is no target task {name!r}. {hint}")
    return names


def _costs(rows: Table, cost: str | None, level: str) -> np.ndarray:
    """Return the price of each task, or of each row in the order of the tasks."""
    groups = rows.groups
    if cost is None or (cost == "rows" and cost not in rows):
        counts = groups.sizes if cost else np.ones_like(groups.sizes)
        return counts.astype(float) if level == "tasks" else np.ones(len(rows))
    column = rows.column(str(cost))
    prices = rows.locale.numbers(column, advice="")
    if level == "tasks":
        given = prices
        prices = pd.Series(given).groupby(groups.codes).transform("first").to_numpy()
        differs = "differs from its task's other rows. For level=tasks it is the whole task's cost"
        refuse(column.cells, (given != prices) & ~np.isnan(given), differs)
    refuse(column.cells, ~(prices >= 0), "is not a valid cost, which must be 0 or more")
    return prices[groups.order][groups.starts if level == "tasks" else slice(None)].copy()
