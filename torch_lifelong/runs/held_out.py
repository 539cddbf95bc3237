"""A run's one prediction of its held-out rows, for the scores, ``held_out.csv`` and the report."""

import pandas as pd

from torch_lifelong.model.analysis import evaluation
from torch_lifelong.model.pipeline import Pipeline
from torch_lifelong.notices import collecting_notices
from torch_lifelong.runs.data import Splits


class HeldOut:
    """The held-out rows of a run, and their latest predictions.

    Attributes:
        rows: In the order of the table. There are none if the tasks were not cut from one.
    """

    def __init__(self, pipeline: Pipeline, data: Splits) -> None:
        self.pipeline = pipeline
        self.rows = data.held_out
        self._predicted: pd.DataFrame | None = None

    def scores(self) -> dict[str, float]:
        """Predict the rows with what the learner knows now, and return each task's score."""
        assert self.rows is not None
        self._predicted = None
        groups, likelihood = self.rows.groups, self.pipeline.learner.likelihood
        scores = evaluation.scores(likelihood, self.predicted(), groups)
        return dict(zip(groups.names, scores.tolist(), strict=True))

    def predicted(self) -> pd.DataFrame:
        """Return the predictions that were last scored, or make them."""
        assert self.rows is not None
        if self._predicted is None:
            with collecting_notices():  # Encoding the rows gave these notices.
                self._predicted = evaluation.predicted_rows(self.pipeline, self.rows)
        return self._predicted
