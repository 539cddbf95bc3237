import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import torch_lifelong
from torch_lifelong import Model, learners, metrics

SLOW_MODULES = {
    *("dask", "lightgbm", "lightning", "matplotlib", "numba", "pooch", "sklearn", "sympy"),
    *("torch._dynamo", "torchmetrics", "transformers", "PIL.PdfImagePlugin"),
    *(f"scipy.{name}" for name in ("linalg", "optimize", "sparse", "spatial", "special", "stats")),
    *(f"torch_lifelong.{name}" for name in ("curricula", "learners.continual", "loop", "report")),
}
SCRIPT = """
import sys
from torch_lifelong.cli.main import predict

predict()
print(*sys.modules)
"""


@pytest.mark.slow
def test_predicting_with_the_default_learner_loads_no_slow_module(tmp_path):
    random = np.random.default_rng(0)
    table = pd.DataFrame({"task": np.arange(300) % 5, "a": random.normal(size=300)})
    table["y"] = (table["a"] > 0) + table["task"] + 0.1 * random.normal(size=300)
    Model().learn(table).save(tmp_path / "model.pt")
    table.drop(columns="y").to_csv(tmp_path / "rows.csv", index=False)
    files = {"model": "model.pt", "data.path": "rows.csv", "out": "predicted.csv"}
    line = [sys.executable, "-c", SCRIPT, *(f"{k}='{tmp_path / v}'" for k, v in files.items())]
    loaded = set(subprocess.run(line, capture_output=True, text=True, check=True).stdout.split())

    assert pd.read_csv(tmp_path / "predicted.csv")["upper"].count() == 300
    assert "torch_lifelong.learners.auto" in loaded
    assert loaded & SLOW_MODULES == set()


@pytest.mark.parametrize("package", [torch_lifelong, learners, metrics])
def test_a_package_lists_and_gives_the_names_that_it_imports_on_first_use(package):
    assert set(package.__all__) <= set(dir(package))
    for name in package.__all__:
        assert getattr(package, name).__name__.endswith(name)
    assert not hasattr(package, "Nothing")
