PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
VLLM_READY := .venv-vllm/.ready

.PHONY: run test test-slow test-cuda test-docs test-families test-install test-vllm lint bench gpu-check

run: $(READY)
	$(BIN)/deepspeed recipes/faaf.py --ds zero3.json

test: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

test-slow: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/pytest -m slow --numprocesses 2

# On the simulated GPU, or on the real one if there is one.
test-cuda: $(READY)
	OMP_NUM_THREADS=1 PYTHONPATH=tests $(BIN)/python -m simulated_gpu $(BIN)/pytest --numprocesses 2 --dist loadfile @tests/cuda/paths.txt

test-docs: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/pytest -m docs --numprocesses 2

test-families: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/pytest -m families --numprocesses 2

test-install: $(READY)
	$(BIN)/pytest -m install

# vLLM needs other versions of some libraries, so it has an environment of its own.
# That is installed without bytecode, and the first process to import a module must keep it for the others.
test-vllm: $(VLLM_READY)
	PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 .venv-vllm/bin/pytest -m vllm tests/real_vllm

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY)
	$(BIN)/python bench/micro.py

# Offline, so it uses .venv if that is ready and else $(PYTHON), which must have the dependencies.
# The choice is made when the target runs, because an earlier target of the same command may have built .venv.
gpu-check: CHECKER = $(shell test -f $(READY) && echo $(BIN)/python || echo $(PYTHON))
gpu-check:
	$(CHECKER) -c 'import frictive.tree._native' || $(CHECKER) -m pip install --no-index --no-deps --no-build-isolation -e .
	$(CHECKER) bench/gpu_check.py

$(READY): pyproject.toml setup.py constraints.txt $(wildcard csrc/*)
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@

$(VLLM_READY): pyproject.toml setup.py constraints.txt tests/real_vllm/install.sh $(wildcard csrc/*)
	test -d .venv-vllm || $(PYTHON) -m venv .venv-vllm
	tests/real_vllm/install.sh .venv-vllm
	touch $@
