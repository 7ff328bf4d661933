name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  checks:
    name: ${{ matrix.command }}
    runs-on: ubuntu-24.04
    strategy:
      fail-fast: false
      matrix:
        command: [bash .ci/run, make test-sanitizers, make test-baseline]
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # the tests read the released manual from the history
      - uses: actions/setup-python@v5
        with:
          python-version: |
            3.14
            3.15
      - if: matrix.command == 'make test-baseline'
        run: sudo apt-get update && sudo apt-get install -y qemu-user
      - run: ${{ matrix.command }}

  tests:
    name: tests on ${{ matrix.os }}
    runs-on: ${{ matrix.os }}
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04-arm, macos-15, windows-2025]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version-file: .python-version
      - if: runner.os == 'macOS'
        run: brew install libomp # for XGBoost and LightGBM
      - run: python -m pip install ".[root,dask,remote]" --group test
      - run: python -m pytest

  wheels:
    name: wheels on ${{ matrix.os }}
    runs-on: ${{ matrix.os }}
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-15, macos-15-intel, windows-2025]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version-file: .python-version
      - run: python -m pip install "cibuildwheel>=4.4,<5"
      - run: python -m cibuildwheel
      - uses: actions/upload-artifact@v4
        with:
          name: wheels-${{ matrix.os }}
          path: wheelhouse/*.whl
