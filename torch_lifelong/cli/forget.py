"""``lifelong-forget``: a model without some of its tasks."""

from omegaconf import DictConfig

from torch_lifelong.cli.config import plain, task_names
from torch_lifelong.errors import InputError, listing
from torch_lifelong.model import load
from torch_lifelong.model.serialization import model_file


def run(hydra_config: DictConfig) -> None:
    """Run the command."""
    config = plain(hydra_config)
    names, out = task_names("tasks", config["tasks"]), model_file(str(config["out"]))
    if out.exists():
        raise InputError(f"There is already a model at {str(out)!r}. Choose another out=.")
    model = load(str(config["model"]), trust=config["trust"] is True)
    model.forget(*names).save(out)
    print(f"Forgot {listing(names)}, and refitted on {len(model.learner.names):,} tasks: {out}")
    print(f"The files in {config['model']} still hold what was forgotten.")
