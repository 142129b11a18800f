# Each target does its own set-up, in a local virtual environment.
PYTHON ?= python3
VENV ?= .venv
HUB ?= .venv-hub
BUILD ?= build/make

export PATH := $(abspath $(VENV))/bin:$(PATH)
export PYTHONPATH := $(CURDIR)/python
# The tests start dozens of interpreters, and each would compile the same modules again.
unexport PYTHONDONTWRITEBYTECODE
# Most tests keep one core busy, and each process takes gigabytes.
PARALLEL ?= -n 2 --dist worksteal
BIN := $(VENV)/bin
OWN_GPUS := $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null \
              | sed -nE 's/^(7\.5|[89]\.[0-9]|1[0-9]\.[0-9])$$/sm_\1/p' | tr -d . | sort -u)
# Without a GPU, only the targets that the emulator runs are built. The others take minutes to
# compile, so they are left to `make test-cuda-targets`. No list means all targets.
EMULATED_ARCHS := sm_75,sm_80,sm_90,compute_80
ARCHS := $(or $(TF_BLOCKSPARSE_CUDA_ARCHS),$(if $(OWN_GPUS),,$(EMULATED_ARCHS)))
CUDA_ARCHS := $(if $(ARCHS),"-DTFBS_CUDA_ARCHS=$(ARCHS)",-UTFBS_CUDA_ARCHS)
CXX_SOURCES = $(shell find core cpu cuda tf_ops python/binding tests benchmarks examples \
                -name '*.c' -o -name '*.cc' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')

.PHONY: build check docs test test-emulator test-hub test-oldest-keras test-arm test-cuda-targets test-slow test-release fuzz races sanitize lint wheel quick demo pretrained serve bench bench-models FORCE
.NOTPARALLEL:

build: $(BUILD)/configured
	$(BIN)/cmake --build $(BUILD)

# The emulator's checks need one process, for their census of kernels, so they run beside the rest.
test: lint docs build $(HUB)/installed
	$(EMULATED) > build/emulator.log 2>&1 & \
	  $(STAND_IN) && $(BIN)/pytest $(PARALLEL) tests/kernels && $(HUB_TESTS) && \
	  $(BIN)/pytest $(PARALLEL) --ignore tests/kernels; rest=$$?; \
	  wait $$!; emulated=$$?; cat build/emulator.log; exit $$((rest | emulated))

# A telling part of the tests: a sample of the kernel checks, and each layer of the package once.
CHECKS := tests/layouts tests/masks tests/ops/test_errors.py tests/layers/test_dense.py \
  tests/graph/test_compiler.py tests/graph/test_targets.py tests/training/test_shrinking.py \
  tests/docs/test_reference.py tests/saved tests/package/test_imports.py
check: lint build
	$(BIN)/pytest -q $(PARALLEL) tests/kernels --one-in=10
	$(BIN)/pytest -q $(PARALLEL) $(CHECKS)

# Fails on a broken link, and on a docstring that does not fit its signature.
docs: $(VENV)/installed
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build

# The CUDA back end, on the stand-in driver. A process has one driver, so these two run apart.
# Their references are small, and a second BLAS thread would only spin.
EMULATED = OPENBLAS_NUM_THREADS=1 $(BIN)/pytest tests/kernels --backends emulator --every-kernel
STAND_IN = OPENBLAS_NUM_THREADS=1 LD_LIBRARY_PATH=$(CURDIR)/build/stand_in $(BIN)/pytest tests/gpu/stand_in
test-emulator: build
	$(EMULATED)
	$(STAND_IN)

# Tiny keras-hub models.
HUB_TESTS = $(HUB)/bin/pytest $(PARALLEL) tests/hub/test_*.py
test-hub: build $(HUB)/installed
	$(HUB_TESTS)

# The tests of `make test` that depend on Keras's version, again on the oldest.
test-oldest-keras: build $(HUB)/installed
	$(HUB)/bin/pytest $(PARALLEL) tests/layers tests/models tests/saved tests/training \
	  tests/package/test_internals.py

# The NEON kernels under emulation. Needs Debian's g++-aarch64-linux-gnu and qemu-user.
test-arm: $(VENV)/installed
	$(BIN)/cmake -S tests/arm -B build/arm -G Ninja
	$(BIN)/cmake --build build/arm
	$(BIN)/pytest tests/kernels --native-dir=tests/arm --backends=neon,neon_dot

# Compiles for every GPU that an installed package supports, and checks those images.
test-cuda-targets:
	$(MAKE) build ARCHS=
	$(BIN)/pytest tests/gpu/test_images.py tests/gpu/check_all_targets.py

test-slow: build
	$(BIN)/pytest -m slow tests/kernels
	$(BIN)/pytest -m slow --ignore tests/kernels

# Installs the last commit in each way and beside each TensorFlow, with three builds in all.
test-release: $(VENV)/installed
	$(BIN)/pytest --capture=no --verbose tests/package/check_installs.py $(ARGS)

SANITIZERS := -O1 -fsanitize=address,undefined -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS
FUZZ_SECONDS ?= 60
BACKENDS ?= cpu,emulator

# Needs Debian's clang and libclang-rt-dev, for libFuzzer.
fuzz:
	mkdir -p build/fuzz/corpus
	clang++ -std=c++17 -I. $(SANITIZERS) -fsanitize=fuzzer -o build/fuzz/decoders \
	  tests/fuzz/decoders.cc core/*plan.cc core/tensor.cc
	cd build/fuzz && ./decoders corpus -max_len=256 -max_total_time=$(FUZZ_SECONDS) -verbosity=0

# ThreadSanitizer on the thread team and the plan cache.
races:
	mkdir -p build
	clang++ -std=c++17 -I. -O1 -g -fsanitize=thread -o build/races tests/races/stress.cc \
	  cpu/team.cc core/*plan.cc core/tensor.cc
	TSAN_OPTIONS=halt_on_error=1 build/races

# ARGS goes to pytest. Python leaks by design, and ASan must find the C++ runtime at the start.
# The emulator checks its kernels' accesses itself, so the usual build of it serves.
sanitize: fuzz races build
	$(BIN)/cmake -S . -B build/sanitize -G Ninja -DTFBS_PLAIN_BUILDS=ON -DTFBS_TENSORFLOW=OFF \
	  -DCMAKE_BUILD_TYPE=None "-DCMAKE_CXX_FLAGS=$(SANITIZERS)" $(CUDA_ARCHS) \
	  -DTFBS_CUDA_IMAGES=$(abspath $(BUILD))/cuda -DPython_EXECUTABLE=$(abspath $(BIN))/python \
	  -DTFBS_OUTPUT_DIR=$(CURDIR)/build/sanitize
	$(BIN)/cmake --build build/sanitize
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	  ASAN_OPTIONS=detect_leaks=0 \
	  $(BIN)/pytest tests/kernels --capture=sys --native-dir=build/sanitize --backends=$(BACKENDS) $(ARGS)

lint: $(VENV)/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	@$(BIN)/clang-format --dry-run --Werror $(CXX_SOURCES)
	$(BIN)/mypy python/tf_blocksparse cmake setup.py $(wildcard examples benchmarks)

# TensorFlow's own libraries come with the TensorFlow that the wheel pins.
TENSORFLOW ?= 2.22
WHEEL := build/wheel-$(TENSORFLOW)
wheel:
	$(PYTHON) -m venv $(WHEEL)
	$(WHEEL)/bin/pip install --quiet 'pip>=25.1'
	$(WHEEL)/bin/pip install --quiet --group wheel 'tensorflow==$(TENSORFLOW).*'
	$(WHEEL)/bin/pip wheel --no-deps --no-build-isolation --wheel-dir $(WHEEL) .
	PATH="$(abspath $(WHEEL))/bin:$$PATH" auditwheel repair --exclude 'libtensorflow*' \
	  --wheel-dir dist/tensorflow-$(TENSORFLOW) $(WHEEL)/*.whl

# Only what this machine runs, in a package of its own so that it never stands in for a full build.
QUICK := $(CURDIR)/build/quick
quick: $(VENV)/installed
	$(BIN)/cmake -S . -B $(QUICK) -G Ninja -DTFBS_OUTPUT_DIR=$(QUICK)/tf_blocksparse \
	  "-DTFBS_CUDA_ARCHS=$(or $(TF_BLOCKSPARSE_CUDA_ARCHS),$(OWN_GPUS),none)" \
	  -DPython_EXECUTABLE=$(abspath $(BIN))/python
	$(BIN)/cmake --build $(QUICK)
	cd python && find tf_blocksparse -name '*.py' | xargs cp --parents --update -t $(QUICK)

LIBRARIES := $(if $(wildcard $(BUILD)/configured),build,quick)
ifeq ($(LIBRARIES),quick)
demo pretrained serve: export PYTHONPATH := $(QUICK)
endif

demo: $(LIBRARIES)
	$(BIN)/python examples/char_lm.py $(ARGS)

pretrained: $(LIBRARIES) $(HUB)/installed
	$(HUB)/bin/python examples/pretrained.py $(ARGS)

serve: $(LIBRARIES) $(HUB)/serve
	$(HUB)/bin/python examples/serve_ray.py $(ARGS)

bench: build $(HUB)/installed
	$(HUB)/bin/python -m benchmarks $(ARGS)

bench-models: build $(HUB)/peers
	$(HUB)/bin/python -m benchmarks.pretrained $(ARGS)

$(HUB)/peers $(HUB)/serve: $(HUB)/installed
	$(BIN)/python -m pip --python $(HUB)/bin/python install --group $(@F)
	touch $@

# keras-hub needs an older Keras, so it gets an environment of its own.
$(HUB)/installed: $(VENV)/installed
	test -x $(HUB)/bin/python || $(PYTHON) -m venv $(HUB)
	$(BIN)/python -m pip --python $(HUB)/bin/python install --no-compile --group hub \
	  $$($(BIN)/python -m pip freeze | grep '^tensorflow==')
	touch $@

# Few of the installed modules are ever imported, so pip need not compile them all.
$(VENV)/installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet 'pip>=25.1'
	$(BIN)/python -m pip install --no-compile --group build --group dev
	$(BIN)/python -m pip install --no-deps --group cuda-tools
	touch $@

# Changes only when the setting does, so that CMake runs again only then.
$(BUILD)/cuda_archs: FORCE
	@mkdir -p $(BUILD)
	@echo $(CUDA_ARCHS) | cmp -s - $@ || echo $(CUDA_ARCHS) > $@

$(BUILD)/configured: $(VENV)/installed $(BUILD)/cuda_archs cmake/cuda.cmake
	$(BIN)/cmake -S . -B $(BUILD) -G Ninja -DTFBS_TESTS=ON $(CUDA_ARCHS) \
	  -DPython_EXECUTABLE=$(abspath $(BIN))/python
	touch $@
