"""Models saved by earlier versions. Never write these files again: add a migration to `load`."""

import shutil
from pathlib import Path

import pandas as pd
import pytest

from torch_lifelong import load
from torch_lifelong.cli.main import CONF
from torch_lifelong.learners import Auto

SAVED = Path(__file__).parent / "saved"


def test_every_learner_has_a_saved_model():
    saved = {file.stem for file in SAVED.glob("*/*.pt")}
    assert {file.stem for file in CONF.glob("learner/*.yaml")} <= saved


@pytest.mark.parametrize(
    "file", sorted(SAVED.glob("*/*.pt")), ids=lambda file: f"{file.parent.name}-{file.stem}"
)
def test_a_saved_model_predicts_as_it_did_and_goes_on(file, tmp_path):
    for part in file.parent.glob(f"{file.stem}[.-]*"):  # as SQLite puts its log beside a store
        shutil.copy(part, tmp_path)
    own_rows = file.with_suffix(".rows.csv")
    rows = pd.read_csv(own_rows if own_rows.exists() else file.parent / "rows.csv")
    model = load(tmp_path / file.name)
    expected = pd.read_csv(file.with_suffix(".csv"))
    # Auto solves its heads from their rows on demand, by an iteration that stops at a tolerance.
    tolerance = 2e-3 if isinstance(model.targets.first.learner, Auto) else 0
    pd.testing.assert_frame_equal(
        model.predict(rows)[expected.columns],
        expected,
        check_dtype=False,
        check_categorical=False,
        rtol=1e-5 + tolerance,
        atol=1e-8 + tolerance,
    )
    key = list(model.targets.first.columns.key)
    for pipeline in model.learn(rows.drop_duplicates(key or None).assign(shop="new")).targets:
        assert pipeline.learner.names == [*rows.shop.unique(), "new"]
