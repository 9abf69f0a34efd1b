name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
        python: ["3.11", "3.14"]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 120
    env:
      PYTHONUTF8: "1"
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - name: Install the tools of the window and compiler tests, and a torch without CUDA
        if: runner.os == 'Linux'
        run: |
          sudo apt-get update
          sudo apt-get install -y clang libomp-dev g++-aarch64-linux-gnu xvfb xdotool
          python -m pip install -c constraints.txt torch --index-url https://download.pytorch.org/whl/cpu
      - name: Run the README's test command
        run: python -m pip install -c constraints.txt -e ".[dev]" && python -m pytest -n auto
