# Each target sets up what it needs in $(VENV). jaxroot needs Python 3.11 or newer.
PYTHON ?= python3
VENV ?= .venv
# Versions to hold fixed, such as PINS=jax==0.7.2
PINS ?=
RUN = $(VENV)/bin/python
# pip leaves bytecode to the first import. If that could not keep it, each process would be slow.
unexport PYTHONDONTWRITEBYTECODE
PYTEST = $(RUN) -m pytest -n auto --maxprocesses 8 --dist loadfile

.PHONY: demo test test-long lint docs notebooks store-notebooks benchmarks accelerator setup
.PRECIOUS: $(VENV)/.with-%

demo: $(VENV)/.with-demo
	$(RUN) examples/demo.py

test: $(VENV)/.with-test
	$(PYTEST) -m "not long" $(ARGS)

test-long: $(VENV)/.with-test
	$(PYTEST) -m long $(ARGS)

lint: $(VENV)/.with-lint
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy
	$(VENV)/bin/lint-imports --no-cache

docs: $(VENV)/.with-docs
	$(RUN) -m mkdocs build

notebooks: $(VENV)/.with-notebooks
	$(RUN) notebooks/build.py --check

store-notebooks: $(VENV)/.with-notebooks
	$(RUN) notebooks/build.py $(ARGS)

benchmarks: $(VENV)/.with-bench
	$(RUN) -m benchmarks $(ARGS)

# For a machine whose own Python already has JAX for its GPU or TPU: installs nothing.
accelerator:
	$(PYTHON) -m benchmarks --markdown accelerator $(ARGS)

# One install that serves every target, which is quicker than one for each.
setup: $(VENV)/.with-dev
	touch $(addprefix $(VENV)/.with-,demo test lint docs notebooks bench)

$(RUN):
	$(PYTHON) -m venv $(VENV)

$(VENV)/.with-%: pyproject.toml | $(RUN)
	$(RUN) -m pip install --quiet --no-compile --editable ".[$*]" $(PINS)
	touch $@
