"""What earlier releases offered. Never edit an `interface.json`: keep the old spelling working."""

import inspect
import json
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name

import pytest
from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf

from torch_lifelong.cli.main import CONF

RELEASES = [json.loads(f.read_text()) for f in Path(__file__).parent.glob("saved/*/interface.json")]
PLAIN = (type(None), bool, int, float, str, tuple)


def pinned(part):
    return [pair for release in RELEASES for pair in release[part].items()]


def parameters(function):
    """Spell each as `name`, `name=default` or `name=?`, with `*` before the keyword-only ones."""
    found = []
    for name, each in inspect.signature(function).parameters.items():
        if each.kind is each.KEYWORD_ONLY and "*" not in found:
            found.append("*")
        if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD) and name != "self":
            default = f"={each.default!r}" if isinstance(each.default, PLAIN) else "=?"
            found.append(name + default * (each.default is not each.empty))
    return found


def breaks(old, new):
    """Return the parameters for which a call that suited `old` fails or differs under `new`."""

    def positional(spelled):
        names = [each.partition("=")[0] for each in spelled]
        return names[: names.index("*")] if "*" in names else names

    before, now = ({each.partition("=")[0]: each for each in one} for one in (old, new))
    moved = [name for i, name in enumerate(positional(old)) if positional(new)[i : i + 1] != [name]]
    lost = [name for name in before if name not in now and name != "*"]
    changed = [name for name, each in before.items() if "=" in each and now.get(name) != each]
    needed = [name for name, each in now.items() if name not in (*before, "*") and "=" not in each]
    return moved + lost + changed + needed


def keys(command_line):
    command, *overrides = command_line.split()
    with initialize_config_dir(str(CONF), version_base="1.3"):
        config = OmegaConf.to_container(compose(command, overrides))

    def flat(node, prefix):
        for key, value in node.items():
            yield prefix + key
            if isinstance(value, dict):
                yield from flat(value, f"{prefix}{key}.")

    return set(flat(config, ""))


def test_every_module_path_imports_and_has_its_public_names():
    for module, names in pinned("modules"):
        assert [name for name in names if not hasattr(import_module(module), name)] == [], module


def test_every_call_still_binds():
    found = {name: breaks(old, parameters(resolve_name(name))) for name, old in pinned("calls")}
    assert {name: broken for name, broken in found.items() if broken} == {}


@pytest.mark.parametrize(("command_line", "expected"), pinned("keys"), ids=lambda v: str(v)[:40])
def test_every_config_key_stays(command_line, expected):
    assert set(expected) - keys(command_line) == set()


@pytest.mark.parametrize(
    ("new", "broken"),
    [
        (["a", "b=1", "c=2", "*", "k=0", "more=1"], False),
        (["a=0", "b=1", "k=0"], False),
        (["b=1", "a", "*", "k=0"], True),
        (["a", "b=2", "*", "k=0"], True),
        (["a", "*", "b=1", "k=0"], True),
        (["a", "b=1"], True),
        (["a", "b=1", "*", "k=0", "more"], True),
    ],
)
def test_a_break_is_noticed(new, broken):
    assert bool(breaks(["a", "b=1", "*", "k=0"], new)) == broken
