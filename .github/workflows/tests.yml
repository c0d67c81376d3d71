name: tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

defaults:
  run:
    shell: bash

jobs:
  linux:
    name: ${{ matrix.target }}, ${{ matrix.os }}, Python ${{ matrix.python }}
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-24.04, python: "3.11", target: test }
          - { os: ubuntu-24.04, python: "3.11", target: test-oldest }
          - { os: ubuntu-24.04, python: "3.14", target: test-newest }
          - { os: ubuntu-24.04-arm, python: "3.11", target: test }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: make demo ${{ matrix.target }}

  # Many of the other tests read /proc or need Linux's calls. These are the files that devtools/foreign.py runs.
  desktop:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-15, windows-2025]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    steps:
      - run: git config --global core.autocrlf false
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: python -m pip install -e ".[test]"
      - run: python examples/demo.py
      - run: >
          python -m pytest -n auto tests/kernels tests/models/test_cases.py tests/systems/test_processor.py
          tests/api/test_concurrency.py tests/store/test_{cache,saved}.py

  lint:
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: sudo apt-get update && sudo apt-get install -y clang-format-19
      - run: make lint
