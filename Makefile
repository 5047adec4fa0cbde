# Every target but gpu-check and gpu-tests sets up what it needs in $(VENV).
# See docs/contributing.md.
PYTHON ?= python3
VENV ?= .venv
BUILD ?= build/dev
JOBS ?= $(shell nproc)
ARGS ?=

# Everyday builds have one architecture: this machine's GPU, or else Hopper.
gpu_architecture = $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null \
                           | grep -m1 -E '^[0-9]+\.[0-9]$$')
TORCH_CUDA_ARCH_LIST ?= $(or $(gpu_architecture),9.0)

bin = $(abspath $(VENV))/bin
in_venv = PATH="$(bin):$$PATH"
configure = $(in_venv) TORCH_CUDA_ARCH_LIST="$(TORCH_CUDA_ARCH_LIST)" \
            cmake -S . -B $(BUILD) -G Ninja --log-level=WARNING -DPython_EXECUTABLE="$(bin)/python"
cpp_files = $(shell find csrc tests examples -name build -prune -o -type f \
                    \( -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh' \) -print)

.PHONY: demo test bench build build-tests lint tidy format test-cpp test-ptx test-python \
        test-axolotl test-newest gpu-check gpu-tests gpu-bundle clean
.NOTPARALLEL:

demo: build
	$(in_venv) python examples/train_lm.py $(ARGS)

test: lint test-cpp test-ptx test-python tidy

bench: $(VENV)/.dev build
	$(in_venv) python -m benchmarks $(ARGS)

# What the build and the demo need, at the versions that the tests use.
$(VENV)/.base: requirements-dev.txt
	test -x "$(bin)/python" || $(PYTHON) -m venv $(VENV)
	"$(bin)/python" -m pip install -q -c $< torch cmake ninja pybind11 numpy matplotlib tqdm transformers
	pwd > "$$("$(bin)/python" -c 'import site; print(site.getsitepackages()[0])')/torchfp8_checkout.pth"
	touch $@

$(VENV)/.dev: $(VENV)/.base
	"$(bin)/python" -m pip install -q -r requirements-dev.txt
	touch $@

build: $(VENV)/.base
	$(configure)
	$(in_venv) cmake --build $(BUILD) --parallel $(JOBS) --target torchfp8 _C
	$(in_venv) cmake --install $(BUILD) --prefix . > /dev/null

build-tests: $(VENV)/.base
	$(configure) -DTORCHFP8_BUILD_TESTS=ON -DTORCHFP8_CONDA_PREFIX="$(abspath $(VENV))/cpp"
	$(in_venv) cmake --build $(BUILD) --parallel $(JOBS)

lint: $(VENV)/.dev
	$(in_venv) ruff check
	$(in_venv) ruff format --check
	$(in_venv) mypy
	@$(in_venv) clang-format --dry-run --Werror $(cpp_files)

tidy: $(VENV)/.dev build-tests
	$(in_venv) python scripts/tidy.py $(BUILD) --jobs $(JOBS)

format: $(VENV)/.dev
	$(in_venv) ruff format
	@$(in_venv) clang-format -i $(cpp_files)

test-cpp: build-tests
	$(in_venv) ctest --test-dir $(BUILD) --parallel $(JOBS) --output-on-failure --no-tests=error

test-ptx: $(VENV)/.dev
	$(in_venv) python scripts/check_ptx.py --jobs $(JOBS)

test-python: $(VENV)/.dev build
	$(in_venv) OMP_NUM_THREADS=1 python -m pytest -q -n 2 --dist loadgroup $(ARGS)

# Apart from the other tests, since Axolotl has its own pins and patches transformers for good.
test-axolotl: $(VENV)/.dev build $(VENV)/axolotl/.installed
	$(in_venv) PYTHONPATH="$(abspath $(VENV))/axolotl" OMP_NUM_THREADS=1 \
	    python -m pytest -q tests/tools/test_axolotl.py

$(VENV)/axolotl/.installed: requirements-axolotl.txt $(VENV)/.base
	rm -rf $(@D)
	"$(bin)/python" -m pip install -q --no-deps --target $(@D) -r $<
	touch $@

# In a copy of the checkout, since the extension is built in place for one torch.
test-newest: test-axolotl
	mkdir -p build/newest
	find build/newest -mindepth 1 -maxdepth 1 ! -name .venv ! -name build -exec rm -r {} +
	git ls-files -z | xargs -0 cp --parents -t build/newest
	sed -i -E 's/^(torch|torchao|transformers|peft|trl|diffusers|lightning)==.*/\1/' \
	    build/newest/requirements-dev.txt
	PIP_UPGRADE=1 $(MAKE) -C build/newest .venv/.dev VENV=.venv
	build/newest/.venv/bin/python -m pip install -q --no-deps -r requirements-torchtitan.txt
	$(MAKE) -C build/newest test-python VENV=.venv BUILD=build/dev

# Offline, with the machine's own Python and torch.
gpu-check:
	$(PYTHON) scripts/gpu_check.py $(ARGS)

gpu-tests:
	$(PYTHON) scripts/gpu_tests.py $(ARGS)

gpu-bundle: $(VENV)/.base
	$(in_venv) JOBS=$(JOBS) scripts/gpu_bundle.sh

clean:
	rm -rf build torchfp8/*.so
