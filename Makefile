PYTHON ?= python3
BACKEND ?= jax
BIN := .venv/bin
# Two workers with one thread each waste less time than two that compete for both cores.
ONE_THREAD := OMP_NUM_THREADS=1 TF_NUM_INTRAOP_THREADS=1
WORKERS := --numprocesses 2 --dist loadfile --no-loadscope-reorder
# pip's `--no-compile` leaves it to Python to compile the few modules that are really imported.
# Python must be allowed to keep them, or every start takes twice as long.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test test-slow test-layers lint docs legacy oldest installs

install: .venv/installed

.venv/installed: requirements.txt setup.cfg
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --requirement requirements.txt --editable .
	$(BIN)/python -c "import comp_keras"
	touch $@

demo: install
	$(BIN)/comp-keras demo

# The fast tests. They need neither a second environment nor a compiler.
test: install
	$(ONE_THREAD) $(BIN)/pytest $(WORKERS) -m "not slow"

# All other tests, such as the notebooks, the manual's samples and training on several devices.
test-slow: install legacy
	$(ONE_THREAD) $(BIN)/pytest $(WORKERS) -m slow

# The layers' contract on another backend of Keras. `make test` runs it on TensorFlow.
test-layers: install
	KERAS_BACKEND=$(BACKEND) $(BIN)/pytest tests/test_layers.py

# Builds the manual into site/. A broken link is an error.
docs: install
	$(BIN)/mkdocs build

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The fast and the slow tests, on the oldest TensorFlow and Keras that setup.cfg accepts.
oldest: .venv-oldest/installed
	$(ONE_THREAD) .venv-oldest/bin/pytest $(WORKERS)

.venv-oldest/installed: requirements-oldest.txt setup.cfg
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/pip install --quiet --no-compile --requirement $< --editable '.[dev]'
	touch $@

# Runs the demo from a wheel and from the last commit, each in a new environment outside the checkout.
installs:
	set -e; away=$$(mktemp -d); trap 'rm -rf "$$away"' EXIT; \
	$(PYTHON) -m pip wheel --quiet --no-deps --wheel-dir "$$away" .; cd "$$away"; \
	for source in "$$away"/*.whl "git+file://$(CURDIR)"; do \
		$(PYTHON) -m venv --clear env; \
		env/bin/pip install --quiet --no-compile "$$source"; \
		env/bin/comp-keras demo; \
	done

# An older TensorFlow, for the slow tests in tests/serving. It needs Python 3.11 on x86.
legacy: .venv-legacy/installed

.venv-legacy/installed: tests/serving/requirements-legacy.txt
	$(PYTHON) -m venv .venv-legacy
	.venv-legacy/bin/pip install --quiet --no-compile --requirement $<
	touch $@
