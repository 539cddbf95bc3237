"""Settings for the tests and the doctests."""

import pytest
import torch
from hypothesis import settings

# Tiny matrices gain nothing from threads, and the tests run in several processes.
torch.set_num_threads(1)
settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def feature_cache(tmp_path, monkeypatch):
    """Keep features out of the user's own cache."""
    monkeypatch.setenv("TORCH_LIFELONG_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def pytest_runtest_setup(item):
    """Skip the tests marked ``cuda`` where there is no GPU."""
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
