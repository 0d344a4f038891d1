PYTHON ?= python3
BIN := .venv/bin
VENV_INSTALL ?= $(BIN)/python -m pip install -q

.PHONY: train test test-integration test-exhaustive lint bench

# The sample needs no accelerator, and requirements.txt has no plugin for one.
train: .venv/requirements.installed
	$(if $(ARGS),,JAX_PLATFORMS=cpu) $(BIN)/python train.py $(ARGS)

test test-integration test-exhaustive: export JAX_COMPILATION_CACHE_DIR := $(CURDIR)/.pytest_cache/compiled

test: .venv/requirements-dev.installed
	$(BIN)/python -m pytest -q -n 2 --dist loadfile $(ARGS)

# Needs the Hugging Face Hub, and Chromium and llama-server on PATH.
test-integration: .venv/requirements-peers.installed
	$(BIN)/python -m pytest -q -n 2 --dist loadfile -m "integration and not exhaustive" $(ARGS)

# Some of these need the Hub and llama-server too.
test-exhaustive: .venv/requirements-peers.installed
	$(BIN)/python -m pytest -q -n 2 --dist loadfile -m exhaustive -o faulthandler_timeout=3600 $(ARGS)

lint: .venv/requirements-dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=src $(BIN)/lint-imports

bench: .venv/requirements-peers.installed
	PYTHONPATH=src $(BIN)/python -m benchmarks $(ARGS)

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 14) and "Reloom needs Python 3.11 to 3.13: try make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/%.installed: %.txt requirements.txt | $(BIN)/python
	$(VENV_INSTALL) -r $<
	touch $@
