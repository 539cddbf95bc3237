"""The encoding plan, against the formula applied to one cell at a time."""

import math

import numpy as np
import pandas as pd
import pytest
import torch

from torch_lifelong.core.schema import MISSING
from torch_lifelong.data.dedup.keys import Key
from torch_lifelong.data.encode import plan
from torch_lifelong.data.encode.encoder import TableEncoder
from torch_lifelong.data.encode.features import Feature
from torch_lifelong.data.encode.levels import parent_code
from torch_lifelong.data.encode.target import Target
from torch_lifelong.data.table import Table

pytestmark = pytest.mark.filterwarnings("ignore::torch_lifelong.errors.InputWarning")
N_ROWS = 11


def random_column(name, kind, random):
    """Return a feature with random settings, and cells that have gaps and new levels."""
    words = ["", "ant", "bee", "cat"]
    is_late, marks_missing, is_constant = (random.random(3) < 0.4).tolist()
    if kind in ("category", "parent"):
        levels = sorted(random.choice(words, random.integers(1, 4), replace=False).tolist())
        feature = Feature(name, kind, marks_missing=marks_missing)
        if kind == "category":
            feature = Feature(name, kind, levels=tuple(levels), is_late=is_late)
        return feature, random.choice(words, N_ROWS)
    if kind in ("exposure", "weight"):
        return Feature(name, kind, marks_missing=marks_missing), random.uniform(1, 2, N_ROWS)
    fill, centre, scale = random.uniform(1, 5, 3).tolist()
    settings = {"is_late": is_late, "marks_missing": marks_missing, "tolerance": is_constant / 2}
    cells = np.where(random.random(N_ROWS) < 0.2, np.nan, random.normal(fill, 1, N_ROWS))
    return Feature(name, kind, fill, centre, scale, **settings), cells


def encode_cell(feature, cell, labelled):
    if feature.type == "category":
        return [float(cell == level) for level in feature.levels]
    if feature.type == "parent":
        return [parent_code(cell)]
    if feature.type == "weight" and not labelled:
        return [1.0]
    is_empty = math.isnan(cell)
    if is_empty or abs(cell - feature.fill) <= feature.tolerance:
        cell = feature.fill
    value = (cell - feature.centre) / feature.scale
    if is_empty and feature.marks_missing:
        value = MISSING
    return [value, float(is_empty)] if feature.is_late else [value]


@pytest.mark.parametrize("seed", range(40))
def test_tables_single_rows_and_tensors_are_all_encoded_by_the_formula(seed, monkeypatch):
    monkeypatch.setattr(plan, "BLOCK_ROWS", 4)
    random = np.random.default_rng(seed)
    kinds = random.choice(["number", "category"], seed % 5).tolist()
    kinds += [role for role in ("exposure", "parent", "weight") if random.random() < 0.3]
    columns = [random_column(f"c{place}", kind, random) for place, kind in enumerate(kinds)]
    has_key, labelled = (random.random(2) < 0.5).tolist()
    frame = pd.DataFrame({feature.name: cells for feature, cells in columns}, range(N_ROWS))
    table = Table.of(frame.assign(id=range(N_ROWS), y=1.5))
    key = Key.fit(table, ["id"])
    features, target = tuple(feature for feature, _ in columns), Target("y", "regression", (), True)
    encoder = TableEncoder(features, target, key=key, has_key_column=has_key)

    expected = [[] for _ in range(N_ROWS)]
    for index, row in enumerate(expected):
        for feature, cells in columns:
            row += encode_cell(feature, cells[index], labelled)
        if has_key:
            row.append(key.codes(table)[index] if labelled else 0.0)
    assert encoder.transform(table, labelled=labelled).x.tolist() == expected

    unread = np.full(N_ROWS, np.nan)
    parsed = [unread if f.type == "weight" and not labelled else f.parse(table) for f in features]
    if has_key:
        parsed.append(key.codes(table) if labelled else unread)
    parsed = np.array(parsed, float).reshape(-1, N_ROWS)
    assert encoder.plan.for_torch().encode(torch.tensor(parsed)).T.tolist() == expected
    assert [encoder.plan.encode(cells[:, None])[:, 0].tolist() for cells in parsed.T] == expected
