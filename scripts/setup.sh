#!/usr/bin/env bash
# Install the project into .venv, unless that is up to date. PYTHON picks the interpreter.
# With the argument "run", the tools and the optional libraries are left out.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

version=$(cat pyproject.toml scripts/constraints.txt | cksum)
[[ "${1:-}" == run ]] && project=. || project='.[dev]'
installed=$(cat .venv/installed 2>/dev/null || true)
if [[ "$installed" != "$version $project"* ]]; then
  echo "Installing into .venv; this takes a few minutes the first time." >&2
  [[ -x .venv/bin/pip ]] || "${PYTHON:-python3}" -m venv .venv
  .venv/bin/python -m pip install --quiet --no-compile --constraint scripts/constraints.txt --editable "$project"
  # On all cores, where pip uses one. Some packages hold files for other versions of Python.
  .venv/bin/python -m compileall -qq -j 0 .venv/lib torch_lifelong || true
  echo "$version $project" > .venv/installed
fi
