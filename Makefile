PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint check-wheel benchmark gpu-check-build

demo: $(VENV)/installed-demo
	$(BIN)/python examples/digits.py

# Each core has a worker, so numerical libraries' threads would only spin against each other.
test: $(VENV)/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 8

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Installs a wheel with no extras, away from the checkout, and compiles with no other program on the PATH.
check-wheel:
	set -e; folder=$$(mktemp -d); trap 'rm -rf "$$folder"' EXIT; \
	$(PYTHON) -m venv "$$folder/env"; \
	"$$folder/env/bin/pip" install --quiet .; \
	cp examples/digits.onnx "$$folder"; \
	cd "$$folder"; \
	env PATH= env/bin/tropc compile digits.onnx --target arm; \
	env PATH= env/bin/tropc verify digits digits.onnx

benchmark: $(VENV)/installed-peers
	$(BIN)/python -m tools.benchmark

# Then, on a machine with a GPU: python -m tools.gpu_check.run build/gpu-check
gpu-check-build: $(VENV)/installed-dev
	$(BIN)/python -m tools.gpu_check.build build/gpu-check

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed-%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install --constraint constraints.txt --editable '.[$*]'
	touch $@
