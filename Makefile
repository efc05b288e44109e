# Everything runs in a virtual environment of its own, made on first use.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

DEMO ?= build/demo
DEMO_SECONDS ?= 60
DEMO_LOG := benchmarks/workloads/bert-base-bf16.log
WORKLOAD ?= benchmarks/workloads/cpu-dense.txt

.PHONY: demo test lint bench dev clean

demo: $(VENV)/installed
	mkdir -p $(DEMO)
	$(BIN)/tilewright tune --db $(DEMO)/tuning.db --time $(DEMO_SECONDS) $(DEMO_LOG)
	$(BIN)/tilewright export --db $(DEMO)/tuning.db -o $(DEMO)/bundle $(DEMO_LOG)
	$(BIN)/tilewright query --db $(DEMO)/tuning.db $(DEMO_LOG)
	$(BIN)/python examples/bert.py $(DEMO)/bundle

test: dev
	$(BIN)/pytest -n auto --maxprocesses 8 --dist loadfile -m "not slow" $(ARGS)

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

bench: $(VENV)/installed
	PYTHON=$(BIN)/python benchmarks/run $(ARGS) $(WORKLOAD)

dev: $(VENV)/installed-dev

$(VENV)/installed: pyproject.toml setup.py | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/installed-dev: pyproject.toml setup.py | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@ $(VENV)/installed

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

clean:
	rm -rf .venv build dist *.egg-info
