"""A command's plain ``--help``. Hydra's own copies its whole store for each group that it lists."""

from pathlib import Path
from string import Template

from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf


def help_text(conf: Path, command: str) -> str:
    """Fill the help's template as Hydra would."""
    with initialize_config_dir(str(conf), version_base="1.3"):
        config = compose(command, return_hydra_config=True)
    groups = [
        f"{folder.name}: {', '.join(sorted(file.stem for file in folder.glob('*.yaml')))}\n"
        for folder in sorted(conf.iterdir())
        if any(folder.glob("*.yaml"))
    ]
    own = OmegaConf.masked_copy(config, [key for key in map(str, config) if key != "hydra"])
    return Template(config.hydra.help.template).substitute(
        APP_CONFIG_GROUPS="".join(groups), CONFIG=OmegaConf.to_yaml(own)
    )
