PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: run test test-install lint

run: $(READY)
	$(BIN)/deepspeed recipes/faaf.py --ds zero3.json

test: $(READY)
	$(BIN)/pytest

test-install: $(READY)
	$(BIN)/pytest -m install

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(READY): pyproject.toml setup.py constraints.txt $(wildcard csrc/*)
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@
