#!/usr/bin/env bash
# Run ruff, mypy and lint-imports, build the manual, and run the quick tests.
# Arguments go to pytest. `.ci/run` runs the slow tests as well.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
scripts/setup.sh

# Compile the package once, instead of in each process that a test starts.
.venv/bin/python -m compileall -q torch_lifelong
.venv/bin/ruff check .
.venv/bin/ruff format --check .

# mypy takes longest when its cache is empty, so it runs beside everything else.
mypy_log=$(mktemp)
.venv/bin/mypy > "$mypy_log" 2>&1 &
mypy_pid=$!
trap 'rm "$mypy_log"; jobs -pr | xargs -r kill' EXIT

status=0
.venv/bin/lint-imports
.venv/bin/mkdocs build --strict
.venv/bin/pytest --dist worksteal --numprocesses auto --maxprocesses 4 "$@" || status=$?
wait "$mypy_pid" || status=$?
sed 's/^/mypy: /' "$mypy_log"
exit "$status"
