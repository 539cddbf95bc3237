"""The manual's links, and the scripts that write its benchmark tables."""

import re
import sys
from importlib import import_module
from pkgutil import resolve_name
from unittest.mock import MagicMock

import pytest

from scripts.benchmarks.__main__ import COMMAND, TABLE, benchmark_pages, with_tables
from tests.support.manual import PAGES, ROOT, page_name

SCRIPTS = {path.stem: path for path in ROOT.glob("scripts/benchmarks/[a-z]*.py")}
# The benchmarks compare against these libraries, which the tests do not install.
PEERS = (
    "river",
    "statsmodels.genmod.bayes_mixed_glm",
    "statsmodels.regression.mixed_linear_model",
)


@pytest.mark.parametrize("page", PAGES, ids=page_name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("name", benchmark_pages())
def test_a_benchmark_rewrites_only_its_own_tables(name):
    page = benchmark_pages()[name].read_text()
    start = page.index(COMMAND.format(name))
    section = page[start:].partition("\n## ")[0]
    old_tables = TABLE.findall(section)
    new_tables = [f"| new {number} |\n|---|\n" for number in range(len(old_tables))]
    expected = section
    for old, new in zip(old_tables, new_tables, strict=True):
        expected = expected.replace(old, new, 1)

    assert old_tables
    assert with_tables(page, name, new_tables) == page.replace(section, expected)


def test_every_benchmark_has_a_section_and_every_other_script_a_user():
    sources = "".join(path.read_text() for path in SCRIPTS.values())
    imported = set(re.findall(r"from scripts\.benchmarks(?:\.| import )(\w+)", sources))
    started = set(re.findall(r'with_name\("(\w+)\.py"\)', sources))
    assert set(benchmark_pages()) | imported | started == set(SCRIPTS)


@pytest.mark.slow
@pytest.mark.parametrize("name", benchmark_pages())
def test_a_benchmark_imports(name, monkeypatch):
    for peer in PEERS:
        monkeypatch.setitem(sys.modules, peer, MagicMock())
    assert callable(import_module(f"scripts.benchmarks.{name}").main)
    for path in re.findall(r'"(torch_lifelong\.[\w.]+)"', SCRIPTS[name].read_text()):
        assert resolve_name(path)  # these are patched, or imported by name
