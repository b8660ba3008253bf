PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# pytest's workers take every core, so NumPy's own threads would only get in their way.
PYTEST := OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 8

# Where `make conformance` runs ONNX's node cases: cpu, reference or lowered.
BACKEND ?= cpu

# What `make bench` measures: suites or models, by default everything. The models take 3.5 GB.
BENCH ?=
MODELS ?= build/models

.PHONY: demo test conformance lint docs bench

demo: $(VENV)/.product
	$(BIN)/tensorkiln demo

test: $(VENV)/.tools
	$(PYTEST)

conformance: $(VENV)/.tools
	$(PYTEST) tests/conformance --every 1 --backend $(BACKEND)

lint: $(VENV)/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.product
	$(BIN)/python scripts/operator_table.py

bench: $(VENV)/.bench
	$(BIN)/python benchmarks/models.py $(MODELS)
	$(BIN)/python benchmarks/compare.py $(MODELS) $(BENCH) --chart build/speed.svg

$(VENV)/.product: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.tools: $(VENV)/.product
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

$(VENV)/.bench: $(VENV)/.product
	$(BIN)/pip install --quiet --requirement benchmarks/requirements.txt
	mkdir -p build
	touch $@
