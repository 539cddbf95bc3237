"""From a table to training, held-out and evaluation tasks."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from hashlib import sha256
from itertools import count
from typing import Any, Literal, NamedTuple

import pandas as pd

from torch_lifelong.core.task import Task
from torch_lifelong.data.arrivals import Arrival, arrivals
from torch_lifelong.data.episodes import class_splits
from torch_lifelong.data.episodes import episodes as draw_episodes
from torch_lifelong.data.split import Rule, Split, evaluation_names, split_rows
from torch_lifelong.data.table import Table
from torch_lifelong.errors import InputError, require
from torch_lifelong.model import Model
from torch_lifelong.model.analysis.monitoring import Check
from torch_lifelong.model.large import engines
from torch_lifelong.model.pipeline import Pipeline
from torch_lifelong.model.tables import TableLike
from torch_lifelong.notices import collecting_notices

DEFAULT_TEST_FRACTION = 0.2


class NothingNewError(InputError):
    """Every row of a table has been learned already, except perhaps the ``rest`` of a large one."""

    rest: "Rest | None" = None


class Rest(NamedTuple):
    """The rows of a large table that are learned first, in pieces, and are not scored."""

    learn: Callable[[], None]
    identity: str  # This changes if the table does.


class Splits(NamedTuple):
    """A table, split and encoded.

    Attributes:
        train: The tasks to learn. If rows are replayed, these are the pieces of the ``arrivals``.
        test: The held-out rows of each task.
        evaluation: The training rows of tasks that are scored, but never learned.
        rows: The rows that the tasks came from, unless they were drawn as episodes.
        arrivals: The rows that arrive together, if rows are replayed.
        validation: Whether ``test`` was cut from the training rows.
        positions: Where the training and the held-out rows are among ``rows``.
        check: What a model that had learned earlier tables found unusual in the rows.
        backtest: The rule of the back-test that the run is to make, if any.
        rest: The part of a large table that is learned without being scored.
        inputs: A hash of any frozen extractor, and of the rows that it was given.
        table: The same rows as ``rows``, with their columns already parsed.
    """

    train: list[Task]
    test: list[Task]
    evaluation: list[Task]
    rows: pd.DataFrame | None = None
    arrivals: Sequence[Arrival] = ()
    validation: bool = False
    positions: Split | None = None
    check: Check | None = None
    backtest: Rule | None = None
    rest: Rest | None = None
    inputs: str = ""
    table: Table | None = None


def split(
    model: Model,
    table: TableLike,
    *,
    test_fraction: float | None = None,
    rule: Rule | None = None,
    validate: bool = False,
    max_rows: int | None = None,
    shuffle: bool = False,
    evaluation_fraction: float = 0,
    order: Literal["tasks", "rows"] = "tasks",
    batch: int = 1,
    repeats: bool = False,
    add: Sequence[str] | None = None,
    ways: int | None = None,
    first_ways: int | None = None,
    class_order: str | Sequence[Any] | None = None,
    episodes: int | None = None,
    shots: int = 1,
    queries: int = 5,
    seed: int = 0,
    origin: int | None = None,
    grow: bool = True,
) -> Splits:
    """Split a table, and encode all parts by its training rows.

    Args:
        model: The training rows set its encoding, or add to it.
        table: As for ``Model.learn``.
        test_fraction: The share of each task's rows to hold out. By default it is a fifth; but
            none for a back-test, or for a model that goes on with no other split asked for.
        rule: Holds out rows by a column, and not at random.
        validate: Set the test rows aside, and score on part of the training rows.
        max_rows: The most training rows to keep of a task.
        shuffle: Visit the tasks in random order.
        evaluation_fraction: The share of the tasks that are solved and scored, but never learned.
        order: ``"rows"`` predicts each row before it is learned, with the tasks mixed.
        batch: The rows that then arrive together.
        repeats: Keep rows that the model has been given before.
        add: As for ``Model.learn``.
        ways: Cut tasks of this many classes from a labelled set.
        first_ways: The classes of the first of them.
        class_order: ``"sorted"``, or all the labels in order; by default, a random one.
        episodes: Draw this many such tasks.
        shots: The training rows of each class in an episode.
        queries: Its held-out rows.
        seed: Fixes every draw.
        origin: Hold out what follows this one of the rule's origins, counted from 0.
        grow: False for rows that will not be learned, and so must not change the encoding.
    """
    require(order in ("tasks", "rows"), "data.order", order, "tasks or rows")
    if order == "rows" and (shuffle or evaluation_fraction or episodes):
        key = "shuffle" if shuffle else "episodes" if episodes else "evaluation_fraction"
        raise InputError(f"data.{key} needs whole tasks, so it does not go with data.order=rows.")
    add = (add or ()) if grow else None
    rule, is_continued = rule or Rule(), bool(model.learner.names)
    if rule.origins is not None:
        if is_continued:
            raise InputError("A back-test starts afresh, so it does not go with a saved model.")
        rule = replace(rule, time=rule.time or model.columns.time)
    if test_fraction is None:
        is_plain = not (rule.time or rule.unlearned or validate or evaluation_fraction) and grow
        learns_all = rule.origins is not None or (is_continued and is_plain)
        test_fraction = 0 if learns_all else DEFAULT_TEST_FRACTION
    if model.encoding is None:
        model.pipeline.configure(ignore=(*model.columns.ignore, *rule.unlearned))
    table = model.as_frame(table)
    cut: dict[str, Any] = {"task": model.columns.task, "target": model.columns.target, "seed": seed}
    if ways is not None and len(model.columns.task_columns) > 1:
        raise InputError("data.ways cuts its own tasks, so data.task cannot be several columns.")
    if episodes is not None:
        if ways is None:
            raise InputError("data.episodes needs data.ways, the number of classes in each.")
        drawn = draw_episodes(table, episodes, ways, shots, queries, is_learned=grow, **cut)
        kept = model.prepare(drawn.shots, repeats=True)
        queries_read = model.pipeline.read(drawn.queries) if queries else Table.of(drawn.queries)
        return _encoded(model, kept, queries_read, kept.names, evaluation_fraction, seed, add)
    if ways is not None:
        is_shared = model.learner.scenario == "domain"
        table = class_splits(
            table, ways, first=first_ways, order=class_order, shared_labels=is_shared, **cut
        )
        table = _renumbered(model, table)
    elif first_ways or class_order:
        raise InputError("data.first_ways and data.class_order need data.ways.")
    rows = model.prepare(table, repeats=repeats, add=add or ())
    if not len(rows):
        raise NothingNewError(
            "The model has learned all these rows before. data.repeats=true learns them again."
        )
    rows, ahead = rule.in_order(rows), None
    if rule.origins is not None:
        steps, windows = rule.windows(rows)
        if origin is not None:
            require(origin < len(windows), "origins", rule.origins, "distinct times of the table")
            start, end = windows[origin]
            rows, ahead = rows.without(steps > end), steps[steps <= end] > start

    def divide(part: Table, rule: Rule, held_out: Any = None, **settings: Any) -> Split:
        held_out = rule.held_out(part, test_fraction, seed) if held_out is None else held_out
        return split_rows(part.names, test_fraction, seed, held_out=held_out, **settings)

    train, test = divide(rows, rule, ahead, max_rows=max_rows, shuffle=shuffle)
    check = model.check(rows) if is_continued and grow else None
    if validate:
        inner = divide(rows.take(train), replace(rule, after=None, column=None))
        train, test = train[inner.train], train[inner.test]
    kept = rows.take(train)
    names = rows.names if ways is None else kept.names
    data = _encoded(model, kept, rows.take(test), names, evaluation_fraction, seed, add)
    data = data._replace(
        rows=rows.to_frame(),
        table=rows,
        validation=validate,
        positions=Split(train, test),
        check=check,
        backtest=rule if rule.origins is not None and origin is None else None,
    )
    if order == "tasks":
        return data
    positions = {name: train[task_rows] for name, task_rows in kept.groups.rows().items()}
    stream = arrivals(data.train, positions, batch)
    pieces = [task for arrival in stream for task in arrival.tasks]
    return data._replace(train=pieces, arrivals=stream)


def split_large(
    model: Model, table: Any, *, batch_tasks: int | None = None, **settings: Any
) -> Splits:
    """Split some tasks of ``Files`` or a Dask DataFrame, and leave all the others as the rest."""
    pipeline = model.pipeline
    source = engines.open_source(pipeline, table)
    options = source.set_encoding(pipeline, settings["repeats"], settings["add"] or ())
    scored = source.holdout(pipeline)
    rest = None
    if len(scored) < source.n_rows:
        sample = pd.util.hash_pandas_object(source.sample.astype(str), index=False).sum()
        rest = Rest(
            partial(source.learn, pipeline, options, batch_tasks), f"{source.n_rows} {sample}"
        )
    scored = pipeline.read(scored, options).to_frame()  # The frame keeps the sample's notation.
    try:
        return split(model, scored, **settings)._replace(rest=rest)
    except NothingNewError as error:
        error.rest = rest
        raise


def _renumbered(model: Model, table: pd.DataFrame) -> pd.DataFrame:
    """Number tasks that were cut from new classes on from the model's last such task."""
    (task,), learner = model.columns.task_columns, model.learner
    first = Table.of(table[table[task] == "split 1"]).column(model.columns.target).text
    if "split 1" not in learner or set(first) <= set(map(str, learner.classes("split 1"))):
        return table
    n_known = next(n for n in count() if f"split {n + 1}" not in learner)
    numbers = table[task].str.removeprefix("split ").astype(int) + n_known
    return table.assign(**{task: "split " + numbers.astype(str)})


def _encoded(
    model: Model, train: Table, test: Table, names: pd.Series, fraction: float, seed: int, add: Any
) -> Splits:
    """Encode the parts, and draw evaluation tasks from ``names``."""
    tasks = {task.name: task for task in model.tasks(train, add=add)}
    aside = evaluation_names(names[names.isin(tasks)], fraction, seed)
    if aside and not len(test):
        raise InputError("Evaluation tasks need held-out rows: raise data.test_fraction.")
    if known := [name for name in aside if name in model.learner]:
        raise InputError(
            f"Task {known[0]!r} was drawn for evaluation, but the model has learned it."
        )
    evaluation = [tasks.pop(name) for name in aside]
    held_out = model.tasks(test) if len(test) else []
    inputs = _extraction_hash(model.pipeline, [train, test])
    return Splits(list(tasks.values()), held_out, evaluation, inputs=inputs)


def _extraction_hash(pipeline: Pipeline, tables: Sequence[Table]) -> str:
    """Hash any frozen extractor, its precision, and the rows that it was given."""
    if not (pipeline.frozen and pipeline.encoding):
        return ""
    digest = sha256(repr((pipeline.frozen.identities(), pipeline.extraction.precision)).encode())
    with collecting_notices():  # Encoding the rows gave these notices.
        for rows in filter(len, tables):
            for values in pipeline.encoding.values(rows):
                digest.update(pd.util.hash_array(values).tobytes())
    return digest.hexdigest()
