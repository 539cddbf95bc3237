"""``scripts/constraints.txt`` against the dependencies that ``pyproject.toml`` declares."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

ROOT = Path(__file__).parents[1]
LINES = (ROOT / "scripts/constraints.txt").read_text().splitlines()
PINS = [Requirement(line) for line in LINES if line and not line.startswith("#")]


def test_each_package_has_one_exact_version_that_any_machine_can_install():
    assert len({canonicalize_name(pin.name) for pin in PINS}) == len(PINS)
    for pin in PINS:
        assert [specifier.operator for specifier in pin.specifier] == ["=="], pin
        assert Version(next(iter(pin.specifier)).version).local is None, pin


def test_every_direct_dependency_is_pinned_within_its_declared_range():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    versions = {canonicalize_name(pin.name): next(iter(pin.specifier)).version for pin in PINS}
    for declared in map(Requirement, project["dependencies"] + extras["dev"]):
        assert canonicalize_name(declared.name) in versions, f"{declared} is not pinned"

    # The other extras need no pins, but a pin must not make one of them impossible to install.
    for requirements in (project["dependencies"], *extras.values()):
        for declared in map(Requirement, requirements):
            if version := versions.get(canonicalize_name(declared.name)):
                assert declared.specifier.contains(version), f"{declared} excludes {version}"
