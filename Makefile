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

# Away from the checkout, installs a wheel of it with no extras, and then its last commit from a git URL.
# Each must compile with no other program on the PATH.
check-wheel:
	set -e; checkout=$$PWD; folder=$$(mktemp -d); trap 'rm -rf "$$folder"' EXIT; \
	$(PYTHON) -m venv "$$folder/env"; \
	cp examples/digits.onnx "$$folder"; \
	cd "$$folder"; \
	env/bin/pip wheel --quiet --no-deps "$$checkout"; \
	for source in tropc-*.whl "git+file://$$checkout"; do \
		env/bin/pip install --quiet "$$source"; \
		env PATH= env/bin/tropc compile digits.onnx --target arm; \
		env PATH= env/bin/tropc verify digits digits.onnx; \
		env/bin/pip uninstall --quiet --yes tropc; \
		rm -r digits; \
	done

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
