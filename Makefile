PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: run test test-install lint bench gpu-check

run: $(READY)
	$(BIN)/deepspeed recipes/faaf.py --ds zero3.json

test: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

test-install: $(READY)
	$(BIN)/pytest -m install

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY)
	$(BIN)/python bench/micro.py

# The kernel, tree and training tests run on the GPU when there is one.
gpu-check: $(READY)
	$(BIN)/python -c 'import torch; assert torch.cuda.is_available(), "no CUDA device"'
	$(BIN)/pytest tests/kernels tests/tree tests/training/test_loop.py
	$(BIN)/python bench/micro.py

$(READY): pyproject.toml setup.py constraints.txt $(wildcard csrc/*)
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@
