PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lab lint docs bench install test-versions test-lowest

demo: install
	$(BIN)/hoplens demo

# The tests on the broker mostly wait, so there are more processes than a small machine has cores.
# They start hoplens hundreds of times, so its bytecode is written first.
test: install
	$(BIN)/python -m compileall -q schemas collectors sql streams hoplens
	$(BIN)/pytest --numprocesses 3 --dist loadgroup

# The tests again in three environments: the lowest versions that pyproject.toml allows, Python 3.12 and 3.13.
# TESTS=--collect-only checks no more than that each resolves and imports.
TESTS ?= --numprocesses 3 --dist loadgroup
test-versions: test-lowest test-python3.12 test-python3.13

define test_in
	$(2) -m venv .venv/$(1)
	.venv/$(1)/bin/python -m pip install --quiet --constraint $(3) --editable '.[dev]'
	.venv/$(1)/bin/pytest $(TESTS)
endef

test-lowest:
	mkdir -p .venv
	sed -nE 's/^    "([A-Za-z0-9._-]+)(\[.*\])?>=([^,"]+).*/\1==\3/p' pyproject.toml >.venv/lowest.txt
	$(call test_in,lowest,$(PYTHON),.venv/lowest.txt)

test-python%:
	$(call test_in,python$*,python$*,constraints.txt)

lab: install
	$(BIN)/hoplens lab up

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: install
	$(BIN)/python docs/generate.py
	$(BIN)/python -m deploy.grafana.generator

# They need root and what .ci/run installs. SIZING holds figures from `packets` and `queries`: put in your own.
BENCHMARKS ?= accuracy pairing queue_time capacity traces workloads kv_advice incidents packets capture \
	overhead host live sessions queries analyze telemetry report
SIZING ?= --packet-ns 398 --request-bytes 214
COSTS := benchmarks/scratch/costs.json

bench: install
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev,bench]'
	for name in $(BENCHMARKS); do $(BIN)/python -m benchmarks.$$name || exit; done
	$(BIN)/python -m benchmarks.detection faults healthy
	mkdir -p $(dir $(COSTS))
	$(BIN)/python -m benchmarks.worker --save $(COSTS)
	$(BIN)/python -m benchmarks.sizing $(COSTS) $(SIZING)
	$(BIN)/python -m benchmarks.soak --minutes 10
	$(BIN)/python -m benchmarks.fuzz_packets --minutes 10
	$(BIN)/python -m benchmarks.fuzz --minutes 10

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
