PYTHON ?= python3
VENV ?= .venv
RUN = $(VENV)/bin/python

.PHONY: demo test test-slow lint benchmark

demo: $(VENV)/.has-examples
	$(RUN) examples/click_through.py $(ARGS)

test: $(VENV)/.has-test
	$(RUN) -m pytest -n 2 --dist loadfile

test-slow: $(VENV)/.has-test $(VENV)/.has-transformers
	$(RUN) -m pytest -n 2 -m slow --ignore tests/test_contract.py
	$(RUN) -m pytest -n 2 -m slow tests/test_contract.py --full-compiler

lint: $(VENV)/.has-lint
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy
	$(VENV)/bin/lint-imports

benchmark: $(VENV)/.has-benchmarks
	$(RUN) -m benchmarks $(ARGS)

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv $(VENV)

# One stamp per extra in pyproject.toml.
$(VENV)/.has-%: pyproject.toml | $(VENV)/pyvenv.cfg
	$(RUN) -m pip install --quiet --no-compile --disable-pip-version-check --editable ".[$*]"
	touch $@
