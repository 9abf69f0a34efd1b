# Each target first installs what it needs into a venv here.
# To use another torch, name it: make demo TORCH=torch==2.14.1. One already in the venv is kept.
PYTHON ?= python3
VENV ?= .venv
TORCH ?=
SUITES ?= headline
BIN := $(VENV)/bin

HAS_TORCH = $(BIN)/python -c 'import importlib.metadata as m; m.version("torch")' 2>/dev/null
PIN = $(if $(TORCH),'$(TORCH)',$$($(HAS_TORCH) || echo -c constraints.txt))

.PHONY: demo test lint bench

demo: $(VENV)/installed
	$(BIN)/torchgrid train MiniGrid-DoorKey-8x8-v0

test: lint
	$(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal $(TESTS)

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/installed-dev .venv-peers/installed
	$(BIN)/python -m benchmarks $(SUITES) $(if $(WRITE),--write)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml $(if $(TORCH),FORCE) | $(BIN)/python
	$(BIN)/python -m pip install -q $(PIN) -e .
	touch $@

$(VENV)/installed-dev: pyproject.toml $(if $(TORCH),FORCE) | $(BIN)/python
	$(BIN)/python -m pip install -q $(PIN) -e '.[dev]'
	touch $@ $(VENV)/installed

.venv-peers/installed: benchmarks/peers.txt
	$(PYTHON) -m venv .venv-peers
	-.venv-peers/bin/python -m pip install -q -c constraints.txt -r $< && touch $@

FORCE:
