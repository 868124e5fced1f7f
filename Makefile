# Each target sets up what it needs in $(VENV). jaxroot needs Python 3.11 or newer.
PYTHON ?= python3
VENV ?= .venv
# Versions to hold fixed, such as PINS=jax==0.7.2
PINS ?=
RUN = $(VENV)/bin/python

.PHONY: demo test lint notebooks benchmarks accelerator
.PRECIOUS: $(VENV)/.with-%

demo: $(VENV)/.with-demo
	$(RUN) examples/demo.py

test: $(VENV)/.with-test
	$(RUN) -m pytest -n auto --maxprocesses 8 --dist loadfile $(ARGS)

lint: $(VENV)/.with-lint
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy
	$(VENV)/bin/lint-imports --no-cache

notebooks: $(VENV)/.with-notebooks
	$(RUN) notebooks/execute.py

benchmarks: $(VENV)/.with-bench
	$(RUN) -m benchmarks $(ARGS)

# For a machine whose own Python already has JAX for its GPU or TPU, and pytest: installs nothing.
accelerator: export XLA_PYTHON_CLIENT_PREALLOCATE = false
accelerator:
	$(PYTHON) -m pytest tests/test_accelerator.py
	$(PYTHON) -m benchmarks accelerator crossover

$(RUN):
	$(PYTHON) -m venv $(VENV)

$(VENV)/.with-%: pyproject.toml | $(RUN)
	$(RUN) -m pip install --quiet --editable ".[$*]" $(PINS)
	touch $@
