# Every target but gpu-check and test-windows sets up all that it needs, in a virtual environment.
WINDOWS := $(filter Windows_NT,$(OS))
PYTHON ?= $(if $(WINDOWS),python,python3)
VENV ?= .venv
# What pip is asked for. The default is the newest torch that the tests have run on.
TORCH ?= -r requirements.txt
# More arguments for pytest, for the benchmarks or for gpu-check.
ARGS ?=

BIN := $(VENV)/$(if $(WINDOWS),Scripts,bin)
PYTEST := $(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal
NATIVE = $(shell find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cu')

.PHONY: demo test test-slow test-triton test-install test-models test-suites test-release test-cuda-offline test-windows gpu-check bench lint native
.PRECIOUS: $(VENV)/has-%

demo: $(VENV)/has-demo
	$(BIN)/python examples/demo.py

test: $(VENV)/has-test native
	$(PYTEST) -m 'not slow and not triton' $(ARGS)

test-slow: $(VENV)/has-test native
	$(PYTEST) -m 'slow and not triton' $(ARGS)

test-triton: $(VENV)/has-test native
	$(PYTEST) -m triton $(ARGS)

test-install: $(VENV)/has-test native
	$(PYTEST) tests/install $(ARGS)

test-models: $(VENV)/has-test $(VENV)/has-models native
	$(PYTEST) tests/models $(ARGS)

test-suites: $(VENV)/has-test $(VENV)/has-suites native
	$(PYTEST) tests/suites $(ARGS)

test-release: test-suites $(VENV)/has-models
	$(BIN)/python -m benchmarks.families

test-cuda-offline: $(VENV)/has-test $(VENV)/has-offline native
	$(PYTEST) tests/gpu/offline $(ARGS)

test-windows:
	tests/windows.sh -m pytest -q -n auto -m 'not slow and not triton' $(ARGS)

# This one needs no network: it uses whatever torch $(PYTHON) has.
gpu-check:
	$(PYTHON) -m tests.gpu.check $(ARGS)

bench: $(VENV)/has-bench native
	$(BIN)/python -m benchmarks --plots build/plots $(ARGS)

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

# Fails if the extension does not build, where first use would fall back. Windows has none.
native: $(VENV)/has-torch
	$(BIN)/python -m safe_ops $(if $(WINDOWS),,build)

$(VENV)/has-torch: pyproject.toml requirements.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet $(foreach spec,$(TORCH),'$(spec)') -e .
	touch $@

$(VENV)/has-%: $(VENV)/has-torch
	$(BIN)/python -m pip install --quiet $(foreach spec,$(TORCH),'$(spec)') -e '.[$*]'
	touch $@
