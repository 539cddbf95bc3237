"""The callback that keeps the regret of bandit tasks."""

from typing import Any, cast

from lightning.pytorch import Callback, Trainer

from torch_lifelong.core.capabilities import PlaysBandits
from torch_lifelong.loop.module import LifelongModule


class BanditRegret(Callback):
    """Notes each bandit's summed regret.

    Args:
        afresh: Also play each with a learner that knows no other task.

    Attributes:
        rows: For each bandit, its ``task``, its ``rounds``, and those regrets.
    """

    def __init__(self, afresh: bool = True) -> None:
        self.afresh = afresh
        self.rows: list[dict[str, Any]] = []

    def on_train_batch_end(self, trainer: Trainer, module: LifelongModule, *_: Any) -> None:
        """Note the task that has just been played, if it was a bandit."""
        if module.regrets is None:
            return
        bandit = module.tasks[module.order[-1]]
        regrets = {"regret": float(module.regrets.sum())}
        if self.afresh:
            fresh = cast(PlaysBandits, module.learner).afresh()
            regrets["afresh_regret"] = float(fresh.play(bandit, module.seed)[1].sum())
        self.rows.append({"task": bandit.name, "rounds": len(bandit), **regrets})
        module.report(regrets)

    def state_dict(self) -> dict[str, Any]:
        """Return the rows, for a checkpoint."""
        return {"rows": self.rows}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Undo ``state_dict``."""
        self.rows = list(state_dict["rows"])
