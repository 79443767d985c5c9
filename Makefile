PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup demo test lint parity

setup: .venv/ready

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q -e ".[test,lint]"
	touch $@

demo: setup
	$(BIN)/rlhfjax demo

test: setup
	$(BIN)/pytest -q -n 2 --dist loadfile

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# An environment of its own, so that `make test` shows that nothing else needs torch.
.venv-parity/ready: pyproject.toml
	$(PYTHON) -m venv .venv-parity
	.venv-parity/bin/python -m pip install -q -e ".[parity]"
	touch $@

parity: .venv-parity/ready
	.venv-parity/bin/pytest -q tests/parity
