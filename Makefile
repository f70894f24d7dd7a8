PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test lint legacy

install: .venv/installed

.venv/installed: requirements.txt setup.cfg
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --requirement requirements.txt --editable .
	touch $@

demo: install
	$(BIN)/comp-keras demo

test: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# An older TensorFlow with its add-ons, for the tests in tests/serving. It needs Python 3.11 on x86.
legacy: .venv-legacy/installed

.venv-legacy/installed: tests/serving/requirements-legacy.txt
	$(PYTHON) -m venv .venv-legacy
	.venv-legacy/bin/pip install --quiet --requirement $<
	touch $@
