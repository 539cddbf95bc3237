"""``lifelong-predict``: add predictions to a table."""

import warnings

import pandas as pd
from omegaconf import DictConfig

from torch_lifelong.cli.config import plain
from torch_lifelong.cli.data import output_table, saved_model
from torch_lifelong.errors import InputWarning
from torch_lifelong.tasks.files import read_table, write_table


def run(hydra_config: DictConfig) -> None:
    """Run the command."""
    config = plain(hydra_config)
    data, out = config["data"], output_table(config)
    model = saved_model(config)
    table = read_table(data["path"], model.input_columns(), data["encoding"])
    predictions = model.predict(table, config["level"])
    for name in predictions.columns.intersection(table.columns):
        kept = name
        while kept in table.columns:
            kept = f"input_{kept}"
        warnings.warn(
            f"The table's own {name!r} is written as {kept!r}.", InputWarning, stacklevel=1
        )
        table = table.rename(columns={name: kept})
    write_table(pd.concat([table, predictions], axis=1), out)
    print(f"Predicted {len(table):,} rows: {out}")
