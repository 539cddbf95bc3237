"""Additions to mkdocs: the README as the first page, and docstrings made fit for Markdown."""

import re
from pathlib import Path
from typing import Any

import griffe
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

README = Path(__file__).parents[1] / "README.md"
DOCTEST = re.compile(r"^>>> .*(?:\n.+)*", re.MULTILINE)


def on_files(files: Files, config: MkDocsConfig) -> None:
    """Add the README, with its links as they are seen from ``docs``."""
    content = README.read_text().replace("](docs/", "](")
    files.append(File.generated(config, "index.md", content=content))


class Docstrings(griffe.Extension):
    """Fences doctests, which Markdown takes for quotations, and describes aliases."""

    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        """Mend one object's docstring."""
        if obj.docstring:
            obj.docstring.value = DOCTEST.sub(r"```pycon\n\g<0>\n```", obj.docstring.value)
        elif isinstance(obj, griffe.Attribute) and obj.labels != {"instance-attribute"}:
            original = obj.parent.members.get(str(obj.value))
            if original and not original.is_alias and not original.is_attribute:
                obj.docstring = griffe.Docstring(f"Another name for `{obj.value}`.", parent=obj)
