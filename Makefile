# `make demo` and `make test` need only Python, make and g++. docs/building.md lists the other targets and the variables.

PYTHON ?= python3
VENV ?= .venv
# The release for `make test-vllm`: oldest or newest.
VLLM ?= oldest
VLLM_VENV ?= build/vllm-$(VLLM)-venv
WERROR ?= OFF
# Where a machine with no GPU gets a torch without the CUDA libraries. Empty means PyPI's torch, which has them.
CPU_TORCH_INDEX ?= https://download.pytorch.org/whl/cpu
# The release for `make test-transformers`. Empty means the newest.
TRANSFORMERS ?=
# The card for `make test-ptx`, and the PTX that stands for its code.
CARD ?= a100
PTX_a100 := 80-virtual
PTX_rtx3090 := 80-virtual
PTX_l40s := 89-virtual

BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)
PIP := "$(BIN)/python" -m pip install --disable-pip-version-check
# A process for each core, up to eight. Each has two threads, which sleep while they wait, since they share the cores.
PYTEST := OMP_NUM_THREADS=2 OMP_WAIT_POLICY=PASSIVE "$(BIN)/python" -m pytest -n auto --maxprocesses 8 --dist worksteal
GOOGLETEST := $(CURDIR)/build/googletest
TRANSFORMERS_DIR := $(CURDIR)/build/transformers-$(or $(TRANSFORMERS),newest)
# The compute capabilities of this machine's GPUs from Ampere on, as in 89.
GPUS = $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | tr -d . | awk '$$1 + 0 >= 80' | sort -u)
CXX_FILES = $(shell find benchmarks bindings examples include src tests -regex '.*\.\(h\|cpp\|cuh\|cu\)')

# Builds in build/$(1), with NARROWS_CUDA defaulting to $(2) and the architectures to $(3), and installs the result as an
# editable package. Each target has its own folder, so going from one to the other recompiles nothing.
install = NARROWS_CUDA=$(or $(NARROWS_CUDA),$(2)) NARROWS_CUDA_ARCHITECTURES="$(or $(NARROWS_CUDA_ARCHITECTURES),$(3))" \
    $(PIP) --quiet --no-build-isolation --editable . -C build-dir=build/$(1)
install_for_this_machine = $(call install,$(1),$(if $(GPUS),AUTO,OFF),$(GPUS))
WITH_TESTS = -C cmake.define.NARROWS_TESTS=ON -C cmake.define.NARROWS_WERROR=$(WERROR) -C "cmake.define.GTest_ROOT=$(GOOGLETEST)"

.PHONY: demo test test-ptx test-transformers test-arm test-vllm vllm-tests build wheel lint format sanitize sanitize-cuda example googletest clean
# The targets share the virtual environment, and ninja uses every core by itself.
.NOTPARALLEL:

demo: $(VENV)/build.installed $(VENV)/cuda.installed
	@echo "Building narrows, which takes a few minutes the first time."
	$(call install_for_this_machine,demo)
	"$(BIN)/narrows" generate HuggingFaceTB/SmolLM2-135M-Instruct "Why is the sky blue?" \
	    --scheme w8a8_dynamic --max-new-tokens 128

test: build
	"$(BIN)/ctest" --test-dir build/test --output-on-failure --no-tests=error
	$(PYTEST) $(PYTEST_ARGS)

# The GPU tests with another card's code and plans. The driver compiles the PTX for the GPU that is there.
test-ptx: export NARROWS_GPU_PLANS := $(CARD)
test-ptx: $(VENV)/dev.installed $(VENV)/cuda.installed googletest
	$(call install,ptx-$(CARD),ON,$(or $(PTX_$(CARD)),90-virtual)) $(WITH_TESTS)
	"$(BIN)/narrows" selftest --device cuda
	build/ptx-$(CARD)/tests/native/narrows_tests --gtest_brief=1 --gtest_filter='*cuda'
	$(PYTEST) -k cuda $(PYTEST_ARGS)

# The environment has the oldest supported transformers. Another release and its own dependencies go in a folder that
# comes first on the path, so torch and the build are shared. The simulation tests the kernels, and is not run again.
test-transformers: build
	rm -rf "$(TRANSFORMERS_DIR)"
	$(PIP) --quiet --no-compile --no-warn-conflicts --target "$(TRANSFORMERS_DIR)" \
	    transformers$(if $(TRANSFORMERS),==$(TRANSFORMERS))
	PYTHONPATH="$(TRANSFORMERS_DIR)" "$(BIN)/python" -c "import transformers; print('transformers', transformers.__version__)"
	PYTHONPATH="$(TRANSFORMERS_DIR)" $(PYTEST) $(addprefix tests/python/,hf cli checkpoint) \
	    -k "not torch_simulation" $(PYTEST_ARGS)

# The C++ tests for AArch64, under QEMU. Needs Debian's g++-aarch64-linux-gnu and qemu-user.
test-arm: export CXX := aarch64-linux-gnu-g++
test-arm: $(VENV)/build.installed
	scripts/get_googletest.sh "$(GOOGLETEST)-arm"
	"$(BIN)/cmake" -S . -B build/arm -G Ninja -DNARROWS_CUDA=OFF -DNARROWS_TESTS=ON -DNARROWS_WERROR=$(WERROR) \
	    "-DGTest_ROOT=$(GOOGLETEST)-arm" -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
	    "-DCMAKE_CROSSCOMPILING_EMULATOR=qemu-aarch64;-cpu;max;-L;/usr/aarch64-linux-gnu"
	"$(BIN)/cmake" --build build/arm
	"$(BIN)/ctest" --test-dir build/arm --output-on-failure --no-tests=error

# vLLM needs another release of torch, so it gets an environment of its own.
test-vllm:
	$(MAKE) vllm-tests VENV=$(VLLM_VENV)

vllm-tests: $(VENV)/vllm-$(VLLM).installed $(VENV)/cuda.installed
	$(call install_for_this_machine,vllm-$(VLLM))
	"$(BIN)/python" -m pytest tests/vllm $(PYTEST_ARGS)

build: $(VENV)/dev.installed $(VENV)/cuda.installed googletest
	@echo "Building narrows and its tests, which takes a few minutes the first time."
	$(call install,test,AUTO) $(WITH_TESTS)

# auditwheel gives it the oldest manylinux tag that its symbols allow. libtvm_ffi comes with apache-tvm-ffi.
wheel: $(VENV)/wheel.installed $(VENV)/cuda.installed
	rm -rf build/wheel/untagged
	"$(BIN)/python" -m pip wheel --no-deps --no-build-isolation --wheel-dir build/wheel/untagged . -C build-dir=build/wheel
	"$(BIN)/auditwheel" repair --exclude libtvm_ffi.so --wheel-dir dist build/wheel/untagged/*.whl

lint: example
	"$(BIN)/ruff" format --check .
	"$(BIN)/ruff" check .
	"$(BIN)/python" -m mypy
	"$(BIN)/python" scripts/check_imports.py
	clang-format-14 --dry-run --Werror $(CXX_FILES)
	clang-tidy-14 --quiet -p build/example examples/*.cpp
	run-clang-tidy-14 -quiet -p build/test '\.cpp$$'

format: $(VENV)/dev.installed
	"$(BIN)/ruff" format .
	clang-format-14 -i $(CXX_FILES)

sanitize: $(VENV)/build.installed googletest
	"$(BIN)/cmake" -S . -B build/sanitize -G Ninja -DNARROWS_CUDA=OFF -DNARROWS_TESTS=ON -DNARROWS_SANITIZE=ON \
	    "-DGTest_ROOT=$(GOOGLETEST)" -DCMAKE_CXX_FLAGS_RELEASE=-O1
	"$(BIN)/cmake" --build build/sanitize
	"$(BIN)/ctest" --test-dir build/sanitize --output-on-failure --no-tests=error

# racecheck's findings are known by their source lines. initcheck's are known by their kernel, in whose place line
# information would name an inlined function.
sanitize-cuda: build
	"$(BIN)/python" scripts/sanitize_cuda.py build/test/tests/native/narrows_tests build/test/src/libnarrows.a \
	    --tools memcheck initcheck
	"$(BIN)/cmake" -S . -B build/lineinfo -G Ninja -DNARROWS_CUDA=ON -DNARROWS_TESTS=ON -DNARROWS_LINEINFO=ON \
	    "-DGTest_ROOT=$(GOOGLETEST)"
	"$(BIN)/cmake" --build build/lineinfo --target narrows_tests
	"$(BIN)/python" scripts/sanitize_cuda.py build/lineinfo/tests/native/narrows_tests build/lineinfo/src/libnarrows.a \
	    --tools racecheck

example: build
	rm -rf build/prefix
	"$(BIN)/cmake" --install build/test --component cpp --prefix build/prefix
	"$(BIN)/cmake" -S examples -B build/example -G Ninja "-DCMAKE_PREFIX_PATH=$(CURDIR)/build/prefix" \
	    -DCMAKE_EXPORT_COMPILE_COMMANDS=ON
	"$(BIN)/cmake" --build build/example
	build/example/linear
	build/example/decode

googletest: $(VENV)/build.installed
	scripts/get_googletest.sh "$(GOOGLETEST)"

clean:
	rm -rf build dist

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv --upgrade-deps $(VENV) || { rm -f $@; exit 1; }

# If that index is out of reach, torch comes from PyPI with the other packages.
$(VENV)/torch.installed: requirements/torch.txt | $(VENV)/pyvenv.cfg
	-$(if $(GPUS),,$(if $(CPU_TORCH_INDEX),$(PIP) --retries 0 --timeout 15 --no-deps --index-url $(CPU_TORCH_INDEX) -r $<))
	touch $@

$(VENV)/build.installed: $(VENV)/torch.installed requirements/tools.txt
$(VENV)/wheel.installed: requirements/tools.txt
$(VENV)/dev.installed: $(VENV)/build.installed
$(VENV)/cuda.installed: PIP += --no-deps
$(VENV)/%.installed: requirements/%.txt | $(VENV)/pyvenv.cfg
	$(PIP) --requirement $<
	touch $@
