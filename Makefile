PYTHON ?= python3
VENV ?= .venv
# More requirements for pip, such as jax==0.11.0.
PINS ?=
RUN = $(VENV)/bin/python
PYTEST = $(RUN) -m pytest -n 2 --dist worksteal

.PHONY: demo test test-slow test-install lint manual benchmark benchmark-gpu

demo: $(VENV)/.has-examples
	$(RUN) examples/click_through.py $(ARGS)

test: $(VENV)/.has-test
	$(PYTEST) $(ARGS)

# A process for each setting of the compiler, whose tests then share their programs.
test-slow: $(VENV)/.has-test $(VENV)/.has-transformers
	$(PYTEST) -m "slow(optimised=False)"
	$(PYTEST) -m "slow and not slow(optimised=False) and not full_compiler"
	$(PYTEST) -m "slow and full_compiler" --full-compiler

test-install:
	PYTHON=$(PYTHON) tests/install.sh

lint: $(VENV)/.has-lint
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy
	$(VENV)/bin/lint-imports

manual: $(VENV)/.has-docs
	$(RUN) -m mkdocs build --strict --site-dir build/manual

benchmark: $(VENV)/.has-benchmarks
	$(RUN) -m benchmarks $(ARGS)

benchmark-gpu: $(VENV)/.has-gpu-benchmarks
	$(RUN) -m benchmarks --gpu $(ARGS)

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv $(VENV)

# One stamp per extra in pyproject.toml.
$(VENV)/.has-%: pyproject.toml | $(VENV)/pyvenv.cfg
	$(RUN) -m pip install --quiet --no-compile --disable-pip-version-check --editable ".[$*]" $(PINS)
	touch $@
