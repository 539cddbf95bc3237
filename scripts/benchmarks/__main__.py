"""Run benchmarks on one thread: ``python -m scripts.benchmarks [--write] [name ...]``."""

import argparse
import os
import re
from importlib import import_module
from pathlib import Path

FOLDER = Path(__file__).parents[2] / "docs" / "benchmarks"
COMMAND = "\n`python -m scripts.benchmarks {}`\n"
# A section's tables, or the line that stands for one until it is measured.
TABLE = re.compile(r"(?:^\|.*\n)+|^Not measured.*\n", re.MULTILINE)


def benchmark_pages() -> dict[str, Path]:
    """Return each benchmark's name, and the page that has a section for it."""
    return {
        name: page
        for page in sorted(FOLDER.glob("*.md"))
        for name in re.findall(COMMAND.format("([a-z]+)"), page.read_text())
    }


def with_tables(page: str, name: str, tables: list[str]) -> str:
    """Put tables in place of those in the section that opens with a benchmark's command."""
    before, command, rest = page.partition(COMMAND.format(name))
    section, mark, after = rest.partition("\n## ")
    if len(TABLE.findall(section)) != len(tables):
        raise ValueError(f"The section {name!r} does not have {len(tables)} tables.")
    fresh = iter(tables)
    return before + command + TABLE.sub(lambda _: next(fresh), section) + mark + after


def main() -> None:
    """Run the benchmarks that the manual has a section for."""
    pages = benchmark_pages()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"by default all of: {', '.join(pages)}")
    parser.add_argument("--write", action="store_true", help="put the tables in docs/benchmarks/")
    options = parser.parse_args()
    if unknown := set(options.names) - set(pages):
        parser.error(f"there is no benchmark {min(unknown)!r}")
    # These are read when the libraries load.
    for library in ("OMP", "MKL", "OPENBLAS", "NUMBA"):
        os.environ[f"{library}_NUM_THREADS"] = "1"
    os.environ["TQDM_DISABLE"] = "1"
    printed = import_module("scripts.benchmarks.protocol").PRINTED
    for name in options.names or pages:
        benchmark = import_module(f"scripts.benchmarks.{name}")
        print(f"{benchmark.__doc__}\n")
        printed.clear()
        benchmark.main()
        if options.write and printed:
            pages[name].write_text(with_tables(pages[name].read_text(), name, printed))


if __name__ == "__main__":
    main()
