PYTHON ?= python3
VENV ?= .venv
# The release that the tests run on, with its Triton.
TORCH ?= torch==2.13.0
TRITON ?= triton==3.7.1
BIN := $(VENV)/bin
NEWEST_VENV ?= .venv-newest
BUILD_INPUTS := pyproject.toml $(wildcard csrc/*)

.PHONY: install demo quick test thorough newest lint format docs sanitize gpu

install: $(VENV)/installed

$(VENV)/torch:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -c "import torch" 2>/dev/null || $(BIN)/pip install --quiet "$(TORCH)"
	touch $@

$(VENV)/installed: $(VENV)/torch $(BUILD_INPUTS)
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/tools: $(VENV)/torch $(BUILD_INPUTS)
	$(BIN)/python -c "import triton" 2>/dev/null || $(BIN)/pip install --quiet "$(TRITON); sys_platform == 'linux'"
	$(BIN)/pip install --quiet --editable ".[test]"
	touch $@ $(VENV)/installed

# On all GPUs, or on two CPU ranks.
demo: install
	OMP_NUM_THREADS=1 $(BIN)/torchrun --standalone \
		--nproc-per-node $$($(BIN)/python -c "import torch; print(torch.cuda.device_count() or 2)") \
		examples/train_lm.py --trace build/trace $(ARGS)
	$(BIN)/moe-comm report build/trace --html build/traffic.html

# Installs nothing. It takes .venv if that is set up, and otherwise a Python that has torch.
gpu:
	$(if $(wildcard $(VENV)/installed),$(BIN)/python,$(PYTHON)) benchmarks/gpu.py $(ARGS)

quick: lint
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m "not slow" $(ARGS)

test: lint
	$(BIN)/pytest --numprocesses 2 --dist worksteal $(ARGS)

thorough:
	THOROUGH=1 $(MAKE) test

# Upgrades its own environment at each run. torchtitan comes without its dependencies, whose pins would hold others back.
newest:
	$(PYTHON) -m venv $(NEWEST_VENV)
	$(NEWEST_VENV)/bin/pip install --quiet --upgrade --upgrade-strategy eager --editable ".[test,triton]" grain
	$(NEWEST_VENV)/bin/pip install --quiet --upgrade --no-deps torchtitan spmd_types torch_remat torch_checkpointing attn-gym
	$(NEWEST_VENV)/bin/python -c "import moe_comm._native, peft, trl, pytorch_lightning, s3fs, moe_comm.integrations.torchtitan"
	PATH="$(abspath $(NEWEST_VENV))/bin:$$PATH" pytest --numprocesses 2 --dist worksteal $(ARGS)

lint: $(VENV)/tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror csrc/*.h csrc/*.cpp
	$(BIN)/mypy

format: $(VENV)/tools
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	$(BIN)/clang-format -i csrc/*.h csrc/*.cpp

docs: $(VENV)/tools
	$(BIN)/python docs/generate_api.py

# Builds a second copy of the package, whose kernels the tests then import in place of the installed ones.
# With inlining, the instrumented GEMMs would take many minutes to compile.
sanitize: $(VENV)/tools
	$(BIN)/pip install --quiet --no-deps --upgrade --target build/sanitized . \
		--config-settings cmake.define.CMAKE_CXX_FLAGS="-fsanitize=address,undefined -fno-sanitize-recover=all -fno-inline"
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0 $(BIN)/python tests/sanitized.py build/sanitized
