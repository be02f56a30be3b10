# All targets but gpu-report make the virtual environment and install what they need.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint api-docs gpu-report

demo: $(VENV)/.project
	$(BIN)/python -m qcomm demo $(ARGS)

test: $(VENV)/.dev
	$(BIN)/python -m pytest -n 2 --dist loadfile --no-loadscope-reorder $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

api-docs: $(VENV)/.dev
	$(BIN)/python -m tests.api_reference

# This one uses the torch, Triton and pytest that the machine already has.
gpu-report:
	$(PYTHON) -m benchmarks.gpu_report $(ARGS)

$(VENV)/.project: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet torch==2.13.0 --editable .
	touch $@

# TorchRec asks for FBGEMM's GPU build, so it comes without its dependencies.
$(VENV)/.dev: $(VENV)/.project requirements-dev.txt
	$(BIN)/python -m pip install --quiet --no-warn-conflicts --requirement requirements-dev.txt
	$(BIN)/python -m pip install --quiet --no-deps torchrec==1.8.0
	touch $@
