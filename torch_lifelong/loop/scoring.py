"""The callback that scores held-out rows, for the learner and for baselines beside it."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from lightning.pytorch import Callback, Trainer
from torch import nn

from torch_lifelong.core.learner import Learner, Solution
from torch_lifelong.core.task import Task
from torch_lifelong.loop.module import LifelongModule, set_precision
from torch_lifelong.metrics.curve import defined_mean
from torch_lifelong.metrics.scoreboard import MAIN, Scoreboard
from torch_lifelong.metrics.scores import present_score, present_scores, score


class Scoring(Callback):
    """Scores each task on arrival and at the end.

    Args:
        tests: The held-out rows, under their tasks' names.
        baselines: Other learners by name, which get the same tasks in the same order.
        matrix: Also score all earlier tasks after each step, which costs ``T^2``.

    Attributes:
        board: The scores so far.
    """

    def __init__(
        self,
        tests: Iterable[Task],
        baselines: Mapping[str, Learner[Any]] | None = None,
        *,
        matrix: bool = False,
    ) -> None:
        self.tests = {test.name: test for test in tests}
        self.baselines = dict(baselines or {})
        self.matrix = matrix
        self.board = Scoreboard(held_out={name: len(test) for name, test in self.tests.items()})

    def on_fit_start(self, trainer: Trainer, module: LifelongModule) -> None:
        """Put the baselines where the learner is, and in its precision."""
        for baseline in self.baselines.values():
            set_precision(baseline.to(module.device), trainer.precision)

    def on_train_batch_end(self, trainer: Trainer, module: LifelongModule, *_: Any) -> None:
        """Score the task that has just arrived, and log that."""
        assert module.solution is not None
        task = module.solution.task  # of a bandit, only what was revealed
        plain = module.learner.schema.plain(task)
        learners = {MAIN: (module.learner, module.solution)}
        learners |= {name: (each, each.learn(plain)) for name, each in self.baselines.items()}
        arrived = task.name not in self.board.rows
        values = {name: self._on_arrival(*pair) for name, pair in learners.items() if arrived}
        self.board.rows[task.name] = self.board.rows.get(task.name, 0) + len(task)
        logged = {"rows": float(len(task))}
        for learner, value in values.items():
            if not math.isnan(value):
                self.board.arrival.setdefault(learner, {})[task.name] = value
                logged[f"arrival/{learner}"] = value
        if self.matrix:
            self.board.matrix.append(list(self._now(module.learner).values()))
        module.report(logged)

    def on_train_epoch_end(self, trainer: Trainer, module: LifelongModule) -> None:
        """Take the final scores, and log their means."""
        module.finish()
        self.finish(module.learner)
        module.report({f"final/{k}": defined_mean(v.values()) for k, v in self.board.final.items()})

    def on_fit_end(self, trainer: Trainer, module: LifelongModule) -> None:
        """Take them after a checkpoint of the last task too, when no epoch ends."""
        if not self.board.final:
            self.on_train_epoch_end(trainer, module)

    def finish(self, learner: Learner[Any]) -> None:
        """Score every task with what the learner and the baselines know now."""
        for baseline in self.baselines.values():
            baseline.consolidate()
        for name, each in {MAIN: learner, **self.baselines}.items():
            self.board.final[name] = self._now(each)

    def state_dict(self) -> dict[str, Any]:
        """Return the scores and the baselines, for a checkpoint."""
        return {"board": vars(self.board), "baselines": nn.ModuleDict(self.baselines).state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Undo ``state_dict``."""
        self.board = Scoreboard(**state_dict["board"])
        nn.ModuleDict(self.baselines).load_state_dict(state_dict["baselines"])

    def _on_arrival(self, learner: Learner[Any], solution: Solution[Any]) -> float:
        test = self.tests.get(solution.task.name)
        if test is None:
            return math.nan
        if not learner.needs_names:
            return present_score(learner, test)
        return score(solution.predict(test.x), solution.task.classes, test)

    def _now(self, learner: Learner[Any]) -> dict[str, float]:
        tests = [self.tests[name] for name in self.board.rows if name in self.tests]
        found = zip(tests, present_scores(learner, tests), strict=True)
        return dict.fromkeys(self.board.rows, math.nan) | {
            test.name: value for test, value in found
        }
