PYTHON ?= python3
BIN := .venv/bin
CSRC := src/fusedet/csrc
TEST_SOURCES := tests/standin/*.[hc] tests/selftest/*.cpp
ARGS ?=
ARCHS ?= 90
# With an NVIDIA driver, pip also fetches the nvcc that fits torch.
EXTRAS := dev$(shell command -v nvidia-smi > /dev/null && echo ,cuda)

.PHONY: setup train test test-all test-lowest lint cxx-warnings cuda-check cuda-check-all gpu-report format

setup: .venv/installed

.venv/installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(None if (3, 11) <= sys.version_info < (3, 14) else "fusedet needs Python 3.11 to 3.13. Try: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --editable '.[$(EXTRAS)]'
	touch $@

train: setup
	$(BIN)/python train.py model=ssd_resnet $(ARGS)

# Small tensors gain more from two processes than from two threads.
test: setup
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal $(ARGS)

test-all: setup
	$(BIN)/pytest -m '' $(ARGS)

# Every dependency at its lower bound, in an environment of its own.
test-lowest: .venv-lowest/installed
	OMP_NUM_THREADS=1 .venv-lowest/bin/pytest --numprocesses 2 --dist worksteal $(ARGS)
	.venv-lowest/bin/python scripts/compile-cuda $(ARCHS)

.venv-lowest/installed: pyproject.toml
	$(PYTHON) -m venv --clear .venv-lowest
	$(PYTHON) scripts/lowest-versions > .venv-lowest/constraints.txt
	.venv-lowest/bin/pip install --constraint .venv-lowest/constraints.txt --editable '.[dev,cuda]'
	touch $@

lint: setup cxx-warnings
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(CSRC)/*/* $(TEST_SOURCES)

cxx-warnings:
	$(CXX) -std=c++20 -fsyntax-only -Wall -Wextra -Werror -I$(CSRC) $(CSRC)/cpu/*.cpp

# Compiles, links and loads the CUDA library for Hopper. It needs no GPU.
cuda-check: setup
	$(BIN)/pip show --quiet nvidia-nvvm || $(BIN)/pip install --quiet --editable '.[cuda]'
	$(BIN)/python scripts/compile-cuda $(ARCHS)

# Each generation from Turing to Blackwell.
cuda-check-all: ARCHS = 75 80 86 89 90 100 120
cuda-check-all: cuda-check

# Checks and times all of the CUDA code. Every step runs, even after one has failed.
gpu-report: setup
	PATH="$(CURDIR)/$(BIN):$$PATH" scripts/gpu-report

format: setup
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CSRC)/*/* $(TEST_SOURCES)
