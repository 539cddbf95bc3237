name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.12", "3.13"]
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false

      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
          cache: pip
          cache-dependency-path: |
            pyproject.toml
            scripts/constraints.txt

      # PyPI's build brings several gigabytes of CUDA libraries. scripts/setup.sh keeps this build,
      # and installs its dependencies from PyPI.
      - name: Install the CPU build of torch
        run: |
          python -m venv .venv
          .venv/bin/python -m pip install --no-deps --constraint scripts/constraints.txt \
            --index-url https://download.pytorch.org/whl/cpu torch

      - name: Run the checks and both tiers of tests
        run: .ci/run
