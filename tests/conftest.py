import os
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hydra.core.global_hydra import GlobalHydra

from torch_lifelong.cli.main import launch


@pytest.fixture
def real_data():
    root = Path(os.environ.get("TORCH_LIFELONG_DATA", "absent"))
    if not (root / "school.mat").exists():
        pytest.skip("TORCH_LIFELONG_DATA does not hold the public data sets")
    return root


@pytest.fixture
def shops():
    """Six shops whose sales fall with the price and rise in the north."""
    random = np.random.default_rng(0)
    shop = random.permutation(np.arange(120) % 6)
    price, north = random.uniform(1, 9, 120).round(2), random.random(120) < 0.5
    return pd.DataFrame(
        {
            "shop": np.array(["007", "7", "NA", "leeds", "york", "Köln"])[shop],
            "price": price,
            "region": np.where(north, "north", "south"),
            "sold": (50 + 3 * shop - 4 * price + 6 * north + random.normal(size=120)).round(2),
        }
    )


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Run a command in this process, in a scratch folder."""
    monkeypatch.chdir(tmp_path)

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [f"lifelong-{name}", *" ".join(arguments).split()])
        GlobalHydra.instance().clear()
        launch(name)

    return run
