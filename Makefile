PYTHON ?= python3
BIN := .venv/bin

.PHONY: lab demo test lint bench install

demo: install
	$(BIN)/hoplens demo

test: install
	$(BIN)/pytest

lab: install
	$(BIN)/hoplens lab up

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: install
	$(BIN)/python -m benchmarks.packets

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
