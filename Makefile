# `make help` lists the targets. Everything is installed under .venv and built under build/.
TESTS ?=
BENCH ?=
VENV ?= .venv
BUILD_DIRECTORY ?= build/release

# The path of python$(1), or nothing. In the checkout, pyenv's shims run only the version in .python-version, and fail if
# that is not installed. So the lookup runs in /, and then again with the version selected.
PRINT_PATH := -c 'import sys; print(sys.executable)' 2> /dev/null
find-python = $(shell cd / && { python$(1) $(PRINT_PATH) || PYENV_VERSION=$(1) python$(1) $(PRINT_PATH); })
PYTHON ?= $(or $(call find-python,$(shell cat .python-version)),$(call find-python,3),python3)
LATEST_PYTHON ?= $(or $(call find-python,3.15),python3.15)
OLD_PYTHON ?= $(or $(call find-python,3.10),python3.10)

BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)

# Directories are listed too, so that deleting a file counts as a change.
SOURCES := CMakeLists.txt $(shell find cpp python -name __pycache__ -prune -o -print)
CPP := $(shell find cpp -name '*.[ch]pp')
TEST_DEPENDENCIES := $(VENV)/has-extras $(VENV)/has-test
PIP_INSTALL := $(BIN)/python -m pip install --quiet
INSTALL := $(PIP_INSTALL) --no-build-isolation --no-deps
# One thread per worker: OpenMP programs that share cores slow each other down badly.
PYTEST := env OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -q -n auto

.PHONY: demo install test lint format bench wheel test-latest test-runtimes test-correctionlib test-sanitizers test-baseline test-aarch64 clean help

demo: install ## run `steelyard demo`
	$(BIN)/steelyard demo

install: $(VENV)/installed ## build, and install into .venv

test: install $(TEST_DEPENDENCIES) ## run the tests; TESTS="..." goes to pytest
	$(PYTEST) $(TESTS)

lint: install $(TEST_DEPENDENCIES) $(VENV)/has-lint ## check style, types, stubs, import layers and instruction-set isolation
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/stubtest --mypy-config-file pyproject.toml steelyard._core
	$(BIN)/clang-format --dry-run --Werror $(CPP)
	$(BIN)/lint-imports
	bash tools/check-symbols.sh $(BUILD_DIRECTORY)

format: $(VENV)/has-lint ## format Python and C++
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(CPP)

bench: install $(VENV)/has-extras $(VENV)/has-bench ## benchmark against the peers and update docs/benchmarks.md; BENCH="--help" lists options
	$(BIN)/python -m bench $(BENCH)

wheel: $(VENV)/has-wheel ## build sdist and wheel; run the demo from clean installs of the wheel and of the last commit
	bash tools/check-wheel.sh

test-latest: ## run the tests on Python 3.15, in build/latest
	$(MAKE) test PYTHON="$(LATEST_PYTHON)" VENV=build/latest/venv BUILD_DIRECTORY=build/latest/cmake

# onnxruntime 1.14 has no wheel for a Python after 3.10. That Python only runs the exported files.
test-runtimes: install $(TEST_DEPENDENCIES) ## run the exports in the oldest onnxruntime (needs OLD_PYTHON)
	$(OLD_PYTHON) -m venv build/runtimes
	build/runtimes/bin/python -m pip install --quiet onnxruntime==1.14.0 "numpy<2"
	OLD_RUNTIMES_PYTHON="$(CURDIR)/build/runtimes/bin/python" $(PYTEST) tests/model/export -k oldest

# These are the versions that CMSSW ships. The schema of 2.2 needs pydantic 1, which that release does not declare.
CORRECTIONLIB_VERSIONS ?= 2.2.2 2.6.4 2.7.0
CORRECTIONLIB_PYTHONS := $(CORRECTIONLIB_VERSIONS:%=$(CURDIR)/build/correctionlib/%/bin/python)
test-correctionlib: install $(TEST_DEPENDENCIES) ## run the exports in correctionlib 2.2.2, 2.6.4 and 2.7.0 (needs OLD_PYTHON)
	set -e; for version in $(CORRECTIONLIB_VERSIONS); do \
		case $$version in 2.2.*) pydantic_limit=2;; *) pydantic_limit=3;; esac; \
		$(OLD_PYTHON) -m venv build/correctionlib/$$version; \
		build/correctionlib/$$version/bin/python -m pip install --quiet correctionlib==$$version "numpy<2" "pydantic<$$pydantic_limit"; \
	done
	CORRECTIONLIB_PYTHONS="$(CORRECTIONLIB_PYTHONS)" $(PYTEST) tests/model/export/test_correctionlib_readers.py

# Python is not built with the sanitizers, so their run-time is preloaded, and its own leaks are not reported.
test-sanitizers: install $(TEST_DEPENDENCIES) ## run the tests under AddressSanitizer and UBSan (Linux, GCC)
	$(INSTALL) --upgrade --target build/sanitizers/site -Cbuild-dir=build/sanitizers/cmake \
		-Ccmake.build-type=Debug -Ccmake.define.STEELYARD_SANITIZE=ON -Cinstall.strip=false .
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0 UBSAN_OPTIONS=print_stacktrace=1 PYTHONPATH="$(CURDIR)/build/sanitizers/site" \
		$(PYTEST) --capture=sys $(TESTS)

test-baseline: install $(TEST_DEPENDENCIES) ## run the kernel tests on an emulated x86-64 without AVX (needs qemu-user)
	bash tools/emulate.sh baseline $(TESTS)

test-aarch64: $(VENV)/has-build ## cross-compile, and run the kernel tests on emulated Arm (micromamba, qemu-user, cross g++)
	bash tools/emulate.sh aarch64 $(TESTS)

clean: ## delete .venv and everything built
	rm -rf $(VENV) build dist wheelhouse

help:
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / { printf "%-18s %s\n", $$1, $$2 }' Makefile

$(VENV)/pyvenv.cfg: .python-version
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 14) and "steelyard needs Python 3.14 or later: set PYTHON")'
	$(PYTHON) -m venv --clear $(VENV)
	$(PIP_INSTALL) "pip>=26.2"

# has-GROUP: a dependency group of pyproject.toml is installed.
$(VENV)/has-%: pyproject.toml $(VENV)/pyvenv.cfg
	$(PIP_INSTALL) --group $*
	touch $@

$(VENV)/has-dependencies: $(VENV)/has-build
	$(PIP_INSTALL) --only-deps .
	touch $@

$(VENV)/has-extras: $(VENV)/has-dependencies
	$(PIP_INSTALL) --only-deps ".[root,dask,remote]"
	touch $@

$(VENV)/installed: $(VENV)/has-dependencies $(SOURCES)
	@echo "Compiling steelyard. The first time takes a minute or two."
	$(INSTALL) -Cbuild-dir=$(BUILD_DIRECTORY) .
	touch $@

# Two pips must not write to one environment at once. The compiler still uses every core.
.NOTPARALLEL:
