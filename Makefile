# Every target does its own set-up. Needs Python 3.10 or later and a C++20 compiler with OpenMP.
SHELL := bash
.SHELLFLAGS := -o pipefail -c
VENV ?= .venv
PYTHON ?= $(abspath $(VENV))/bin/python
export PATH := $(abspath $(VENV))/bin:$(PATH)
export PYTHONPATH := $(CURDIR)/python

CXX_FILES = $(shell git ls-files '*.h' '*.cpp')

.PHONY: build build-tests demo bench test test-cpp test-portable test-python test-slow lint format clean

build: $(VENV)/.runtime extension

demo: build
	$(PYTHON) -m schuss demo

bench: build $(VENV)/.development
	$(PYTHON) -m schuss bench

test: test-cpp test-python

build-tests: $(VENV)/.development
	cmake -S . -B build/sanitize -G Ninja -DSCHUSS_TESTS=ON -DSCHUSS_CUDA_TESTS=ON -DSCHUSS_SANITIZE=ON \
	  -DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_FLAGS='-O1 -g1'
	cmake --build build/sanitize

test-cpp: build-tests
	ctest --test-dir build/sanitize --verbose --parallel $$(nproc)

# The C++ tests on this x86-64 machine, on an emulated one without AVX and on an emulated Arm: same bits on all.
GTEST_SOURCE ?= /usr/src/googletest
test-portable: $(VENV)/.development
	@command -v qemu-x86_64 && command -v qemu-aarch64 && command -v aarch64-linux-gnu-g++ && ls -d $(GTEST_SOURCE) \
	  || { echo 'On Debian or Ubuntu: apt install qemu-user g++-aarch64-linux-gnu googletest'; exit 1; }
	cmake -S . -B build/x86 -G Ninja -DSCHUSS_TESTS=ON
	cmake -S . -B build/arm -G Ninja -DSCHUSS_TESTS=ON -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ \
	  -DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
	  -DFETCHCONTENT_SOURCE_DIR_GOOGLETEST=$(GTEST_SOURCE) -DBUILD_GMOCK=OFF
	cmake --build build/x86
	cmake --build build/arm
	ctest --test-dir build/x86 --output-on-failure -R symbols
	build/x86/tests/cpp/schuss_tests
	qemu-x86_64 -cpu qemu64 build/x86/tests/cpp/schuss_tests
	qemu-aarch64 -L /usr/aarch64-linux-gnu build/arm/tests/cpp/schuss_tests

# From the sdist to a wheel, and from that to a demo in an empty virtualenv outside the checkout.
.PHONY: test-wheel
test-wheel: $(VENV)/.runtime
	set -e; unset PYTHONPATH; scratch=$$(mktemp -d); trap 'rm -rf $$scratch' EXIT; \
	  uv build --quiet --python $(PYTHON) --out-dir $$scratch; cd $$scratch; uv venv --python $(PYTHON) empty; \
	  uv pip install --quiet --python empty/bin/python *.whl; empty/bin/schuss demo --steps 5; \
	  ls empty/lib/*/site-packages/schuss/{py.typed,_engine.pyi}

test-python: build $(VENV)/.development
	$(PYTHON) -m pytest -n logical --maxprocesses 4 --dist worksteal

test-slow: build $(VENV)/.development
	$(PYTHON) -m pytest -m slow

# Uses the torch that is installed already, and no network. The timing tests get the GPU to themselves.
GPU_PYTHON = $(shell command -v $(if $(filter file,$(origin PYTHON)),python3,$(PYTHON)))
.PHONY: gpu-check
gpu-check:
	$(GPU_PYTHON) -c 'import sys, torch; torch.cuda.is_available() or sys.exit("This torch sees no GPU.")'
	$(MAKE) extension PYTHON=$(GPU_PYTHON)
	$(GPU_PYTHON) -m pytest -q -n logical --maxprocesses 12 -k 'cuda and not waits'
	$(GPU_PYTHON) -m pytest -q -k 'cuda and waits'
	for tool in memcheck racecheck; do PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $$tool \
	  --kernel-name kns=schuss --error-exitcode 1 $(GPU_PYTHON) -m pytest -q tests/gpu/test_cuda.py -k in_bounds \
	  || exit 1; done
	$(GPU_PYTHON) -m schuss bench --device cuda --quick --json build/gpu-bench.json

lint: build build-tests
	clang-format --dry-run -Werror $(CXX_FILES)
	git ls-files 'bindings/*.cpp' | xargs -n 1 -P $$(nproc) clang-tidy --quiet -p build/release
	git ls-files '*.cpp' ':!bindings' | xargs -n 1 -P $$(nproc) clang-tidy --quiet -p build/sanitize \
	  --extra-arg=-I$(CURDIR)/include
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
	uv pip install --python $(VENV) --target $(VENV)/old-nvrtc --group old-nvrtc
	touch $@
