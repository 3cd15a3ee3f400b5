PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lab lint docs bench install

demo: install
	$(BIN)/hoplens demo

# The tests on the broker mostly wait, so there are more processes than a small machine has cores.
# They start hoplens hundreds of times, so its bytecode is written first.
test: install
	$(BIN)/python -m compileall -q schemas collectors sql streams hoplens
	$(BIN)/pytest --numprocesses 3 --dist loadgroup

lab: install
	$(BIN)/hoplens lab up

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: install
	$(BIN)/python docs/generate.py
	$(BIN)/python -m deploy.grafana.generator

# Each page of the docs says what its own benchmark needs.
BENCHMARKS ?= accuracy packets live host sessions traces workloads kv_advice incidents

bench: install
	for name in $(BENCHMARKS); do $(BIN)/python -m benchmarks.$$name || exit; done

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
