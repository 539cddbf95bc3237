"""``lifelong-export``: one task's predictor, as a file that needs only torch."""

from pathlib import Path

from omegaconf import DictConfig

from torch_lifelong.cli.config import plain, task_names
from torch_lifelong.errors import listing, require
from torch_lifelong.model import load


def run(hydra_config: DictConfig) -> None:
    """Run the command."""
    config = plain(hydra_config)
    out, task = Path(str(config["out"])), config["task"]
    require(out.suffix == ".pt2", "out", str(out), "a file that ends in .pt2")
    if task is not None:
        (task,) = task_names("task", [task])
    found = load(str(config["model"]), trust=config["trust"] is True).export(task, out)
    print(f"Exported {'what all tasks share' if task is None else repr(task)}: {out}")
    for each in found["inputs"]:
        shape = ", ".join("any" if size is None else str(size) for size in each["shape"])
        print(f"Takes {each['dtype']} of shape ({shape}).")
    for key in ("columns", "classes"):
        if found[key]:
            print(f"{key.capitalize()}: {listing(found[key], 30)}.")
