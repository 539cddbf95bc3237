from hydra import compose, initialize_config_dir

from torch_lifelong.cli.config import plain
from torch_lifelong.cli.main import CONF


def choices(group):
    return [f"{group}={path.stem}" for path in sorted(CONF.glob(f"{group}/*.yaml"))]


def configured(overrides):
    with initialize_config_dir(str(CONF), version_base="1.3"):
        return plain(compose("train", overrides.split()))
