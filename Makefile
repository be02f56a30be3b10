# All targets but gpu-report make a virtual environment and install what they need.
PYTHON ?= python3
VENV ?= .venv
CUDA_VENV ?= .venv-cuda
BIN := $(VENV)/bin

# The tests start hundreds of processes. Without cached bytecode, each would compile the sources.
# They import a small part of what is installed, so pip compiles none of it.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-streams lint api-docs gpu-report

demo: $(VENV)/.project
	$(BIN)/python -m qcomm demo $(ARGS)

test: $(VENV)/.dev
	$(BIN)/python -m pytest -n 2 --dist loadfile --no-loadscope-reorder $(ARGS)

# The stream tests run a CUDA 13 build of torch over stubs, so they need a C compiler and no GPU.
test-streams: $(CUDA_VENV)/.streams
	$(CUDA_VENV)/bin/python -m pytest --fail-on-skip tests/streams $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

api-docs: $(VENV)/.dev
	$(BIN)/python -m tests.api_reference

# The report uses the torch, Triton and pytest that the machine already has.
gpu-report:
	$(PYTHON) -m benchmarks.gpu_report $(ARGS)

$(VENV)/.project: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --no-compile torch==2.13.0 --editable .
	touch $@

# TorchRec asks for FBGEMM's GPU build, so it comes without its dependencies. DeepSpeed is built
# from source: with the torch that is here, and none of its extensions.
$(VENV)/.dev: $(VENV)/.project requirements-dev.txt
	$(BIN)/python -m pip install --quiet --no-compile --no-warn-conflicts \
		--requirement requirements-dev.txt
	$(BIN)/python -m pip install --quiet --no-deps torchrec==1.8.0
	DS_ACCELERATOR=cpu DS_BUILD_OPS=0 $(BIN)/python -m pip install --quiet --no-build-isolation \
		deepspeed==0.20.4
	touch $@

# PyPI's torch is a CUDA 13 build, and needs its NVIDIA libraries to import: about 5 GB in all.
$(CUDA_VENV)/.streams:
	$(PYTHON) -m venv $(CUDA_VENV)
	$(CUDA_VENV)/bin/python -m pip install --quiet --no-compile --no-cache-dir \
		torch==2.14.1 numpy pytest pytest-timeout
	touch $@
