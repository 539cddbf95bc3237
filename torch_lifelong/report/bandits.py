"""The regret of a stream's bandit tasks."""

import numpy as np
import pandas as pd
from matplotlib.ticker import MaxNLocator

from torch_lifelong.report import plots
from torch_lifelong.report.sections import Section
from torch_lifelong.report.text import number

PLAYERS = {"regret": "with the learned prior", "afresh_regret": "started afresh"}


def bandit_section(bandits: pd.DataFrame) -> Section:
    """Show the regret per round over all bandits, and over the last quarter of them."""
    parts = {"all": bandits, "last_quarter": bandits[len(bandits) * 3 // 4 :]}
    players = [key for key in PLAYERS if key in bandits]
    figures = {
        name: {key: float(part[key].sum() / part["rounds"].sum()) for key in players}
        for name, part in parts.items()
    }
    with plots.drawing() as axes:
        for key in players:
            totals = np.concatenate([[0], bandits[key].cumsum()])
            axes.plot(np.arange(len(totals)), totals, label=PLAYERS[key])
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        drawing = plots.svg(axes, xlabel="bandit tasks played", ylabel="summed regret")
    line = (
        f"Tasks played as bandits: {len(bandits):,}, with {bandits['rounds'].sum():,} rounds. "
        "Regret is the reward of a round's best action less that of the one taken."
    )
    table = [[PLAYERS[key], *(number(each[key]) for each in figures.values())] for key in players]
    header = ["regret per round", "all", "last quarter"]
    return Section("bandits", "Bandits", figures, [line], [header, *table], [drawing])
