PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# pytest's workers take every core, so NumPy's own threads would only get in their way.
PYTEST := OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 8

# Where `make conformance` runs ONNX's node cases: cpu, reference, lowered, opencl or cuda.
BACKEND ?= cpu

# What `make bench` measures: suites or models, by default everything. The models take 3.5 GB.
BENCH ?=
MODELS ?= build/models

# The GGUF files that `make bench-language` measures, such as 135M-q4_0 or 8B-q4_0.
LANGUAGE_MODELS ?=

# The cases that `make bench-operators` measures, as patterns such as MaxPool. By default all.
OPERATORS ?=

# The cases that `make clients` runs, by default all. The packages get an environment of their own.
CLIENTS ?=
CLIENTS_VENV := build/clients/.venv

LANGUAGE_VENV := build/language/.venv

# The device that `make gpu` tests and times.
GPU ?= cuda

# The commits whose kernels `make same-kernels` compares. Without NEW, that is the working tree.
BASE ?= HEAD
NEW ?=

.PHONY: demo demo-language test conformance lint same-kernels docs clients gpu
.PHONY: bench bench-models bench-language bench-operators bench-functions bench-store bench-sparse
.PHONY: bench-scaling

demo: $(VENV)/.product
	$(BIN)/tensorkiln demo

# In an environment of its own, which has the versions that users get: the tools hold some back.
demo-language: $(LANGUAGE_VENV)/.llm
	$(LANGUAGE_VENV)/bin/tensorkiln generate HuggingFaceTB/SmolLM2-135M-Instruct \
		"What is the capital of France?" | grep Paris

test: $(VENV)/.tools
	$(PYTEST)

conformance: $(VENV)/.tools
	$(PYTEST) tests/conformance --every 1 --backend $(BACKEND)

lint: $(VENV)/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python scripts/import_cycles.py

same-kernels: $(VENV)/.tools
	$(BIN)/python scripts/same_kernels.py $(BASE) $(NEW) --models $(wildcard $(MODELS)/*.onnx)

docs: $(VENV)/.product
	$(BIN)/python scripts/operator_table.py

clients: $(CLIENTS_VENV)/.clients
	$(CLIENTS_VENV)/bin/python clients/compare.py build/clients $(CLIENTS)

bench: bench-models $(if $(BENCH),,bench-language)

bench-models: $(VENV)/.bench
	$(BIN)/python benchmarks/models.py $(MODELS)
	$(BIN)/python benchmarks/compare.py $(MODELS) $(BENCH) --chart build/speed.svg

bench-language: $(VENV)/.bench
	$(BIN)/python benchmarks/language.py $(MODELS)/gguf $(LANGUAGE_MODELS)

bench-operators: $(VENV)/.bench
	$(BIN)/python benchmarks/operators.py $(OPERATORS)

bench-scaling: $(VENV)/.bench
	$(BIN)/python benchmarks/models.py $(MODELS) $(or $(BENCH),main)
	$(BIN)/python benchmarks/scaling.py $(MODELS) $(BENCH) --threads 16 64

bench-functions: $(VENV)/.bench
	$(BIN)/python benchmarks/functions.py

bench-store: $(VENV)/.bench
	$(BIN)/python benchmarks/models.py $(MODELS) main
	$(BIN)/python benchmarks/store.py $(MODELS)

bench-sparse: $(VENV)/.bench
	$(BIN)/python benchmarks/sparse.py build/tensors

gpu: $(VENV)/.tools
	$(BIN)/pip install --quiet --editable '.[$(firstword $(subst :, ,$(GPU)))]' torch
	$(PYTEST) tests/gpu tests/tensor --gpu $(GPU) --every 1
	$(BIN)/python benchmarks/gpu.py $(GPU)

# pip compiles no bytecode for an editable package, nor does Python under PYTHONDONTWRITEBYTECODE.
$(VENV)/.product: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable .
	$(BIN)/python -m compileall -q src
	touch $@

$(VENV)/.tools: $(VENV)/.product
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

$(VENV)/.bench: $(VENV)/.product
	$(BIN)/pip install --quiet --editable '.[llm]' --requirement benchmarks/requirements.txt
	mkdir -p build
	touch $@

$(LANGUAGE_VENV)/.llm: pyproject.toml
	$(PYTHON) -m venv $(LANGUAGE_VENV)
	$(LANGUAGE_VENV)/bin/pip install --quiet --editable '.[llm]'
	touch $@

$(CLIENTS_VENV)/.clients: pyproject.toml clients/requirements.txt
	$(PYTHON) -m venv $(CLIENTS_VENV)
	$(CLIENTS_VENV)/bin/pip install --quiet --editable . --requirement clients/requirements.txt
	touch $@
