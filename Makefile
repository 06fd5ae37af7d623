PYTHON ?= python3
VENV ?= .venv
# The release that the tests run on. `make TORCH=torch` takes the newest.
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin

.PHONY: install demo test lint

install: $(VENV)/installed

$(VENV)/installed: pyproject.toml $(wildcard csrc/*)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -c "import torch" 2>/dev/null || $(BIN)/pip install --quiet "$(TORCH)"
	$(BIN)/pip install --quiet --editable ".[test,triton]"
	touch $@

# On all GPUs, or on two CPU ranks.
demo: install
	OMP_NUM_THREADS=1 $(BIN)/torchrun --standalone \
		--nproc-per-node $$($(BIN)/python -c "import torch; print(torch.cuda.device_count() or 2)") \
		examples/train_lm.py --trace build/trace $(ARGS)
	$(BIN)/moe-comm report build/trace --html build/traffic.html

test: lint
	$(BIN)/pytest $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
