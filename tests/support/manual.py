"""The manual's pages, their code blocks, and ways to run them."""

import io
import re
import shlex
import sys
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

from hydra.core.global_hydra import GlobalHydra

from torch_lifelong.cli.main import launch

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
# A fenced block, and the block of text right after it, which shows its output.
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```\n(?:\n```text\n(.*?)^```\n)?", re.DOTALL | re.MULTILINE)


@dataclass(frozen=True)
class Block:
    language: str
    code: str
    output: str | None

    @property
    def commands(self) -> list[str]:
        """The lines that start one of the package's commands, without the prefix."""
        return re.findall(r"^lifelong-(.*)", self.code.replace("\\\n", ""), re.MULTILINE)


def page_name(page: Path) -> str:
    return page.relative_to(ROOT).with_suffix("").as_posix().removeprefix("docs/")


def blocks(page: Path) -> list[Block]:
    return [Block(*match.groups()) for match in BLOCK.finditer(page.read_text())]


def examples(page: Path) -> list[list[Block]]:
    """Group a page's Python, and the commands whose output it shows, into examples.

    Python that imports nothing continues the example before it, and so does a command that reads
    a file.
    """
    groups: list[list[Block]] = []
    for block in blocks(page):
        if block.language == "python":
            continues = "import " not in block.code
        elif block.commands and block.output is not None:
            continues = "data.path=" in block.code
        else:
            continue
        if continues and groups:
            groups[-1].append(block)
        else:
            groups.append([block])
    return groups


def run_command(line: str) -> None:
    """Run a command in this process. The line is what follows ``lifelong-``."""
    arguments = shlex.split(line, comments=True)
    GlobalHydra.instance().clear()
    with patch.object(sys, "argv", arguments):
        launch(line.split()[0])


def run_block(block: Block, namespace: dict[str, object]) -> str:
    """Run a block, and return what it printed."""
    with redirect_stdout(io.StringIO()) as printed:
        if block.language == "python":
            exec(block.code, namespace)
        else:
            for line in block.commands:
                run_command(line)
    return printed.getvalue()
