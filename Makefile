# Every target does its own set-up. Needs Python 3.10 or later and a C++20 compiler with OpenMP.
VENV ?= .venv
PYTHON ?= $(abspath $(VENV))/bin/python
export PATH := $(abspath $(VENV))/bin:$(PATH)
export PYTHONPATH := $(CURDIR)/python

CXX_FILES = $(shell git ls-files '*.h' '*.cpp')

.PHONY: build demo bench test test-cpp test-python lint format clean

build: $(VENV)/.runtime extension

demo: build
	$(PYTHON) -m schuss demo

bench: build $(VENV)/.development
	$(PYTHON) -m schuss bench

test: test-cpp test-python

test-cpp: $(VENV)/.development
	cmake -S . -B build/sanitize -G Ninja -DSCHUSS_TESTS=ON -DSCHUSS_SANITIZE=ON \
	  -DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_FLAGS='-O1 -g1'
	cmake --build build/sanitize
	ctest --test-dir build/sanitize --verbose

test-python: build $(VENV)/.development
	$(PYTHON) -m pytest

# Uses the torch that is installed already, and no network. The timing tests get the GPU to themselves.
GPU_PYTHON = $(shell command -v $(if $(filter file,$(origin PYTHON)),python3,$(PYTHON)))
.PHONY: gpu-check
gpu-check:
	$(GPU_PYTHON) -c 'import sys, torch; torch.cuda.is_available() or sys.exit("This torch sees no GPU.")'
	$(MAKE) extension PYTHON=$(GPU_PYTHON)
	$(GPU_PYTHON) -m pytest -q -n logical --maxprocesses 12 -k 'cuda and not waits'
	$(GPU_PYTHON) -m pytest -q -k 'cuda and waits'
	for tool in memcheck racecheck; do PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $$tool \
	  --kernel-name kns=schuss --error-exitcode 1 $(GPU_PYTHON) -m pytest -q tests/test_cuda.py -k in_bounds \
	  || exit 1; done
	$(GPU_PYTHON) -m schuss bench --device cuda --quick --json build/gpu-bench.json

lint: build $(VENV)/.development
	clang-format --dry-run -Werror $(CXX_FILES)
	run-clang-tidy -quiet -p build/release '^$(CURDIR)/(src|bindings|tests|examples)/'
	ruff check .
	ruff format --check .
	mypy

format:
	clang-format -i $(CXX_FILES)
	ruff check --fix-only --quiet .
	ruff format .

clean:
	rm -rf build python/schuss/*.so

# Builds the extension into python/schuss with whatever $(PYTHON) has installed.
.PHONY: extension
extension: $(if $(filter file,$(origin PYTHON)),$(VENV)/.runtime)
	cmake -S . -B build/release -G Ninja -DSCHUSS_PYTHON=ON -DPython_EXECUTABLE=$(PYTHON)
	cmake --build build/release --target _engine

$(VENV)/.runtime: pyproject.toml
	test -x $(VENV)/bin/uv || (python3 -m venv $(VENV) && $(VENV)/bin/pip install --quiet uv)
	uv pip install --python $(VENV) --requirements pyproject.toml --group build
	touch $@

$(VENV)/.development: $(VENV)/.runtime
	uv pip install --python $(VENV) --requirements pyproject.toml --group test --group lint
	uv pip install --python $(VENV) --no-deps --group oracles
	touch $@
