"""``lifelong-forget``: a model without some of its tasks or rows."""

from omegaconf import DictConfig

from torch_lifelong.cli.config import plain, task_names
from torch_lifelong.cli.data import saved_model
from torch_lifelong.cli.rows import read_rows
from torch_lifelong.errors import InputError, listing
from torch_lifelong.model.persist.storage import model_file


def run(hydra_config: DictConfig) -> None:
    """Run the command."""
    config = plain(hydra_config)
    data, out = config["data"], model_file(str(config["out"]))
    if (config["tasks"] is None) == (data["path"] is None):
        raise InputError("Name either tasks, as in tasks=[a,b], or a table of rows in data.path.")
    if out.exists():
        raise InputError(f"There is already a model at {str(out)!r}. Choose another out=.")
    model = saved_model(config)
    if data["path"] is None:
        what = listing(names := task_names("tasks", config["tasks"]))
        model.forget(*names)
    else:
        rows = read_rows(model, data, labelled=True, by_key=True)
        what = "1 row" if len(rows) == 1 else f"{len(rows):,} rows"
        model.unlearn(rows)
    model.save(out)
    print(f"Forgot {what}, and refitted on {model.targets.n_tasks:,} tasks: {out}")
    print(f"The files in {config['model']} still hold what was forgotten.")
