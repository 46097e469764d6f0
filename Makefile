PYTHON ?= python3
DEMO := --model examples/pasted.Modelfile --prompt "Explain the following code:" \
	--prompt-file examples/snippet.txt --answer-tokens 24
ARGS ?=
THIRD ?= commit
BIN := .venv/bin
INSTALL ?= $(BIN)/pip install --disable-pip-version-check --quiet

.PHONY: run test test-all test-fast test-real test-windows lint gpu-check

run: .venv/installed
	$(if $(ARGS),,@echo "The demo starts from slow settings that people commonly paste: see examples/pasted.Modelfile.")
	$(BIN)/tune $(or $(ARGS),$(DEMO))

test: .venv/installed-dev
	$(BIN)/pytest -m 'not quiet' -n 3 $(THIRD:%=--third %)
	$(BIN)/pytest -m quiet $(THIRD:%=--third %)

test-all: THIRD =
test-all: test

test-fast: .venv/installed-dev
	$(BIN)/pytest -m 'not (quiet or real or external or slow or rotated)' -n 3

test-real: .venv/installed-dev
	$(BIN)/pytest -m real

test-windows: .venv/installed-dev
	$(BIN)/python -m tests.wine $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

gpu-check: .venv/installed
	$(BIN)/python -m benchmarks.gpu.check $(ARGS)

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable '.[demo]'
	touch $@

.venv/installed-dev: .venv/installed
	$(INSTALL) --editable '.[dev]'
	touch $@
