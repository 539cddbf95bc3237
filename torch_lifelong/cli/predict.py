"""``lifelong-predict``: add predictions to a table."""

import pandas as pd
from omegaconf import DictConfig

from torch_lifelong.cli.config import plain
from torch_lifelong.cli.data import output_table, saved_model
from torch_lifelong.cli.stream import read_rows
from torch_lifelong.data.table import source_of
from torch_lifelong.data.write import write_table
from torch_lifelong.errors import warn


def run(hydra_config: DictConfig) -> None:
    """Run the command."""
    config = plain(hydra_config)
    data, out = config["data"], output_table(config)
    model = saved_model(config)
    if model.learner.takes_raw_inputs:
        model.learner.to(model.extraction.device)
    table = read_rows(model, data, labelled=False)
    predictions = model.predict(table, config["level"])
    if (raw := source_of(table).input) and not isinstance(table[raw].iloc[0], str):
        table = table.drop(columns=raw)  # arrays, which a cell cannot hold
    for name in predictions.columns.intersection(table.columns):
        kept = name
        while kept in table.columns:
            kept = f"input_{kept}"
        warn(f"The table's own {name!r} is written as {kept!r}.")
        table = table.rename(columns={name: kept})
    write_table(pd.concat([table, predictions], axis=1), out)
    print(f"Predicted {len(table):,} rows: {out}")
