"""``lifelong-compare``: learners or curricula over seeds, on the same splits."""

from pathlib import Path

from omegaconf import DictConfig

from torch_lifelong.cli.config import job_folder, plain, source_name
from torch_lifelong.cli.entries import compose_trials
from torch_lifelong.runs.comparison import carry_out, plan_curricula, plan_learners
from torch_lifelong.runs.sweeps import plan_sweep


def run(hydra_config: DictConfig) -> None:
    """Run the command."""
    config = plain(hydra_config)
    folder, source = job_folder(config["out"]), source_name(config["data"])
    if config["runs"] is not None:
        sweep = Path(str(config["runs"])).expanduser()
        plan, source = plan_sweep(sweep), sweep.name
    elif config["curricula"]:
        published = (config["published"], config["published_targeted"])
        trials = compose_trials(config)
        plan = plan_curricula(trials, config["jobs"], config["n_targets"], published)
    else:
        plan = plan_learners(compose_trials(config), config["jobs"])
    result = carry_out(plan, folder, source, config, config["overwrite"] is True)
    print(f"\n{result}\n\nreport.html: {folder}")
