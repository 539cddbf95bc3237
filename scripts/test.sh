#!/usr/bin/env bash
# Run ruff, mypy and import-linter, build the manual, and run the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
scripts/setup.sh
.venv/bin/ruff check .
.venv/bin/ruff format --check .
.venv/bin/mypy
.venv/bin/lint-imports
.venv/bin/mkdocs build --strict
.venv/bin/pytest --numprocesses auto --maxprocesses 4 "$@"
