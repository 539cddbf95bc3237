"""From the ``engine`` config to a table that need not fit in memory."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from torch_lifelong.cli.rows import FILE_KEYS
from torch_lifelong.data.large import chunks
from torch_lifelong.errors import InputError, require_count
from torch_lifelong.model import Model
from torch_lifelong.model.large.engines import files_for
from torch_lifelong.utils.endings import is_parquet


@contextmanager
def large_table(
    model: Model, config: dict[str, Any], *, labelled: bool, obstacle: str | None = None
) -> Iterator[Any]:
    """Give ``Files`` or a Dask DataFrame, or ``None`` if the table is to be read whole.

    ``obstacle`` names any setting that needs the whole table.
    """
    data, name = config["data"], config["engine"]["name"]
    path = Path(str(data.get("path"))).expanduser()
    if "encoding" not in data or (path.is_dir() and not is_parquet(path)):
        obstacle = "This source"
    if obstacle and name not in ("auto", "memory"):
        raise InputError(f"{obstacle} needs the whole table, so it does not go with engine={name}.")
    if obstacle or name == "memory":
        yield None
        return
    options = {key: data[key] for key in FILE_KEYS}
    files = files_for(model.targets.first, path, labelled=labelled, **options)
    if name == "dask":
        with _cluster(config["engine"]):
            from torch_lifelong.data.large.dask import partitioned

            yield partitioned(files)
    else:
        yield files if name == "arrow" or files.n_bytes > chunks.LARGE else None


@contextmanager
def _cluster(engine: dict[str, Any]) -> Iterator[None]:
    if not (find_spec("dask") and find_spec("distributed")):
        raise InputError("engine=dask needs Dask: pip install 'torch-lifelong[dask]'.")
    from dask.distributed import Client

    require_count("engine.workers", engine["workers"], optional=True)
    local = {
        "n_workers": engine["workers"],
        "threads_per_worker": 1,
        "dashboard_address": None,
        "silence_logs": logging.ERROR,
    }
    if engine["address"] and engine["workers"]:
        raise InputError("engine.workers is for a local cluster, so leave it or the address out.")
    with Client(engine["address"]) if engine["address"] else Client(**local):
        yield
