"""Additions to mkdocs: the pages at the top of the repository, and docstrings fit for Markdown."""

import re
from pathlib import Path
from typing import Any

import griffe
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]
# The files at the top of the repository, and their names in the manual.
TOP_PAGES = {
    "README.md": "index.md",
    "CHANGELOG.md": "changelog.md",
    "CONTRIBUTING.md": "contributing.md",
}
DOCTEST = re.compile(r"^>>> .*(?:\n.+)*", re.MULTILINE)


def on_files(files: Files, config: MkDocsConfig) -> None:
    """Add the pages at the top of the repository."""
    for source, name in TOP_PAGES.items():
        content = (ROOT / source).read_text().replace("](docs/", "](")
        files.append(File.generated(config, name, content=content))


def on_page_markdown(markdown: str, **_: Any) -> str:
    """Point links to those files at their pages in the manual."""
    for source, name in TOP_PAGES.items():
        markdown = markdown.replace(f"](../{source}", f"]({name}")
        markdown = markdown.replace(f"]({source}", f"]({name}")
    return markdown


class Docstrings(griffe.Extension):
    """Fences doctests, which Markdown takes for quotations."""

    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        """Mend one object's docstring."""
        if obj.docstring:
            obj.docstring.value = DOCTEST.sub(r"```pycon\n\g<0>\n```", obj.docstring.value)
