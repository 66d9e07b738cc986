# Every target does its own set-up. Needs Python 3.10 or later and a C++20 compiler with OpenMP.
SHELL := bash
.SHELLFLAGS := -o pipefail -c
VENV ?= .venv
PYTHON ?= $(abspath $(VENV))/bin/python
export PATH := $(abspath $(VENV))/bin:$(PATH)
export PYTHONPATH := $(CURDIR)/python$(if $(PYTHONPATH),:$(PYTHONPATH))
# Or else every rank and subprocess of the tests would compile torch anew.
unexport PYTHONDONTWRITEBYTECODE

CXX_FILES = $(shell git ls-files '*.h' '*.cpp')

.PHONY: build build-tests demo bench test test-cpp test-portable test-python test-slow lint format clean

build: $(VENV)/.runtime extension

demo: build
	$(PYTHON) -m schuss demo

bench: build $(VENV)/.development
	$(PYTHON) -m schuss bench

# The tests' build ends in long steps on one core, so the extension is built on the cores that it leaves idle.
test: $(VENV)/.development
	nice -n 19 $(MAKE) --no-print-directory build & \
	  $(MAKE) --no-print-directory build-tests; status=$$?; wait $$! && exit $$status
	$(MAKE) --no-print-directory test-cpp test-python test-emulated

build-tests: $(VENV)/.development
	cmake -S . -B build/sanitize -G Ninja -DSCHUSS_TESTS=ON -DSCHUSS_CUDA_TESTS=ON -DSCHUSS_SANITIZE=ON \
	  -DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_FLAGS='-O1 -g1'
	cmake --build build/sanitize

test-cpp: build-tests
	ctest --test-dir build/sanitize --verbose --parallel $$(nproc)

# The C++ tests on this x86-64 machine, on an emulated one without AVX and on an emulated Arm: same bits on all.
# Left to itself, OpenBLAS would use SSE4 on the emulated x86-64, which lacks it.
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
	OPENBLAS_CORETYPE=Prescott qemu-x86_64 -cpu qemu64 build/x86/tests/cpp/schuss_tests
	qemu-aarch64 -L /usr/aarch64-linux-gnu build/arm/tests/cpp/schuss_tests

# Puts the sdist into dist, and a manylinux wheel that is built from it. The wheel uses torch's OpenMP runtime:
# a copy of its own would start a second pool of threads.
.PHONY: wheel test-wheel
wheel: | $(VENV)/bin/uv
	rm -rf build/wheel dist/schuss-*
	env -u PYTHONPATH uv build --quiet --python $(PYTHON) --out-dir build/wheel
	uv tool run --quiet --python $(PYTHON) --with patchelf --from 'auditwheel>=6.3' \
	  auditwheel repair --exclude libgomp.so.1 --wheel-dir dist build/wheel/*.whl
	mv build/wheel/*.tar.gz dist

# Installs that wheel into an empty virtualenv outside the checkout, and tests it with nothing else on the path.
test-wheel: wheel
	set -e; unset PYTHONPATH CC CXX; scratch=$$(mktemp -d); trap "$$(command -v rm) -rf $$scratch" EXIT; cd $$scratch; \
	  uv venv --quiet --python $(PYTHON) empty; export PATH=$$scratch/empty/bin; \
	  $(abspath $(VENV))/bin/uv pip install --quiet --python empty $(CURDIR)/dist/schuss-*.whl pytest; \
	  pytest -q --noconftest -p no:cacheprovider $(CURDIR)/tests/wheel/check_installed.py

test-python: build $(VENV)/.development
	$(PYTHON) -m pytest -n logical --maxprocesses 4 --dist worksteal

# The Python tests of the CUDA path, on an emulated GPU.
EMULATED_TESTS = PYTHON=$(PYTHON) tests/cuda/emulate $(PYTHON) -m pytest --cuda tests/gpu tests/step/test_offload.py \
  tests/distributed/test_offload_on_ranks.py tests/distributed/test_fsdp2_hooks.py tests/user_rules tests/test_docs.py
.PHONY: test-emulated
test-emulated: build $(VENV)/.development
	$(EMULATED_TESTS) -n logical --maxprocesses 4 --dist worksteal

test-slow: build $(VENV)/.development test-old-transformers test-hosts
	$(PYTHON) -m pytest -m slow
	$(EMULATED_TESTS) -m slow

# The Trainer's tests on the oldest transformers that works. The newer huggingface_hub's pytest plugin cannot load there.
.PHONY: test-old-transformers
test-old-transformers: build $(VENV)/.development
	uv pip install --quiet --python $(VENV) --target $(VENV)/old-transformers --group old-transformers
	PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 PYTHONPATH=$(abspath $(VENV))/old-transformers:$$PYTHONPATH \
	  $(PYTHON) -m pytest -m '' tests/hosts/test_trainer*.py -k 'not distilgpt2'

# Each of these hosts has a virtualenv of its own. The extension serves every torch, so they all share it.
HOSTS = olmo-core torchtitan litgpt axolotl
.PHONY: test-hosts $(HOSTS:%=test-%)
test-hosts: $(HOSTS:%=test-%)

$(HOSTS:%=test-%): test-%: build $(VENV)/hosts/%/.installed
	$(VENV)/hosts/$*/bin/python -m pytest tests/pretraining/test_$(subst -,_,$*)*.py

$(VENV)/hosts/%/.installed: $(VENV)/.runtime
	uv venv --quiet --allow-existing --python $(PYTHON) $(@D)
	uv pip install --quiet --python $(@D) --requirements pyproject.toml --group host-$*
	touch $@

# These use the torch that is installed already, and no network. The most valuable stage comes first.
GPU_PYTHON = $(shell command -v $(if $(filter file,$(origin PYTHON)),python3,$(PYTHON)))
GPU_PYTEST = $(GPU_PYTHON) -m pytest -q --cuda
GPU_WORKERS = $(shell $(GPU_PYTHON) -c 'import xdist' 2> /dev/null && echo -n logical --maxprocesses 12)
GPU_STAGES = gpu-build gpu-smoke gpu-bench gpu-tests gpu-sanitize
GPU_RESULTS ?= build/gpu-check
GPU_BENCH ?= --quick --row adamw --row clip --row bf16 --row split8 --row offload_fp32 --row offload_bf16
.PHONY: gpu-check gpu-tune $(GPU_STAGES)

gpu-check:
	@mkdir -p $(GPU_RESULTS); : > $(GPU_RESULTS)/summary.txt
	@for stage in $(GPU_STAGES); do SECONDS=0; \
	  PYTHONUNBUFFERED=1 $(MAKE) --no-print-directory $$([ $$stage = gpu-build ] || echo -o gpu-build) $$stage 2>&1 \
	    | tee $(GPU_RESULTS)/$$stage.log && verdict=passed || verdict=FAILED; \
	  echo "$$stage $$verdict in $$SECONDS s" | tee -a $(GPU_RESULTS)/summary.txt; done
	@echo; cat $(GPU_RESULTS)/summary.txt; ! grep -q FAILED $(GPU_RESULTS)/summary.txt

gpu-build:
	$(MAKE) --no-print-directory extension PYTHON=$(GPU_PYTHON)

# Without a GPU every test would be skipped, which is no pass.
.PHONY: gpu-ready
gpu-ready: gpu-build
	@mkdir -p $(GPU_RESULTS)
	@$(GPU_PYTHON) -c 'import sys, torch; torch.cuda.is_available() or sys.exit("This torch sees no GPU.")'

gpu-smoke: gpu-ready
	$(GPU_PYTEST) tests/gpu/test_cuda.py -k 'same_bits_as_the_cpu and adamw-'

gpu-bench: gpu-ready
	$(GPU_PYTHON) -m schuss bench --device cuda $(GPU_BENCH) --json $(GPU_RESULTS)/bench.json

# The tests about waiting get the GPU to themselves.
gpu-tests: gpu-ready
	status=0; $(GPU_PYTEST) $(GPU_TESTS) -k waits || status=1; \
	  $(GPU_PYTEST) $(GPU_TESTS) $(GPU_WORKERS) -k 'not waits' || status=1; exit $$status

gpu-sanitize: gpu-ready
	status=0; for tool in memcheck racecheck; do PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $$tool \
	  --kernel-name kns=schuss --error-exitcode 1 $(GPU_PYTEST) tests/gpu/test_cuda.py -k in_bounds || status=1; \
	  done; exit $$status

gpu-tune: gpu-ready
	$(GPU_PYTHON) -m schuss bench --device cuda --suite launch --json $(GPU_RESULTS)/launch.json

# clang-tidy takes one file at a time, which also shows that each compiles by itself.
lint: build-tests
	clang-format --dry-run -Werror $(CXX_FILES)
	cmake -S . -B build/lint -G Ninja -DSCHUSS_PYTHON=ON -DSCHUSS_TESTS=ON -DSCHUSS_CUDA_TESTS=ON \
	  -DCMAKE_BUILD_TYPE=None -DCMAKE_UNITY_BUILD=OFF -DPython_EXECUTABLE=$(PYTHON)
	git ls-files '*.cpp' | xargs -n 1 -P $$(nproc) clang-tidy --quiet -p build/lint \
	  --extra-arg=-I$(CURDIR)/include --extra-arg=-I$(CURDIR)/build/sanitize/tests/cuda
	ruff check .
	ruff format --check .
	mypy

.PHONY: lint-workflows
lint-workflows: build/actionlint/bin/actionlint
	$<

build/actionlint/bin/actionlint:
	micromamba create --quiet --yes --prefix $(abspath build/actionlint) --channel conda-forge actionlint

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

$(VENV)/bin/uv:
	test -x $(VENV)/bin/pip || python3 -m venv $(VENV)
	$(VENV)/bin/pip install --quiet uv

$(VENV)/.runtime: pyproject.toml | $(VENV)/bin/uv
	uv pip install --python $(VENV) --requirements pyproject.toml --group build
	touch $@

$(VENV)/.development: $(VENV)/.runtime
	uv pip install --python $(VENV) --requirements pyproject.toml --group test --group lint
	uv pip install --python $(VENV) --no-deps --group oracles
	uv pip install --python $(VENV) --target $(VENV)/old-nvrtc --group old-nvrtc
	touch $@
