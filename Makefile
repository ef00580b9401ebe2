PYTHON ?= python3
VENV ?= .venv
# More requirements for pip, such as jax==0.11.2.
PINS ?=
RUN = $(VENV)/bin/python
PYTEST = $(RUN) -m pytest -n 2 --dist worksteal

.PHONY: demo test test-slow test-accelerator test-gpu-image test-install census lint manual benchmark benchmark-gpu

demo: $(VENV)/.has-examples
	$(RUN) examples/click_through.py $(ARGS)

test: $(VENV)/.has-test
	$(PYTEST) $(ARGS)

# A process for each setting of the compiler, whose tests then share their programs.
test-slow: $(VENV)/.has-test $(VENV)/.has-transformers
	$(PYTEST) -m "slow(optimised=False)"
	$(PYTEST) -m "slow and not slow(optimised=False) and not full_compiler and not census"
	$(PYTEST) -m "slow and full_compiler" --full-compiler

# An accelerator's programs on the CPU, wherever they differ.
test-accelerator: $(VENV)/.has-test
	$(PYTEST) --accelerator tests/test_contract.py -k "a_key_decides or lowers"
	$(PYTEST) --accelerator tests/random tests/decoding tests/robotics tests/mcmc/test_driver.py
	$(PYTEST) --accelerator -m slow tests/decoding/test_kept_sets.py -k "70001 or 5003-float32"

# A rehearsal of `benchmarks.gpu` as a GPU image runs it: from the checkout, on older versions.
# PYTHON must be 3.12.
test-gpu-image: override VENV := $(VENV)-gpu-image
test-gpu-image:
	$(PYTHON) -m venv $(VENV)
	$(RUN) -m pip install --quiet --no-compile --disable-pip-version-check jax==0.11.2 numpyro==0.21.0 \
		beartype blackjax chex jaxtyping psutil pytest pytest-xdist
	$(PYTEST) tests/test_contract.py -k "a_key_decides and (HMC or filter or decoding or integrate)"
	$(RUN) -m benchmarks.gpu --rehearse contract throughput posteriors --only normals eight

# In an environment of its own, as JAX complains of a CUDA plugin that has no device.
census: override VENV := $(VENV)-census
census:
	$(MAKE) VENV=$(VENV) $(VENV)/.has-census
	JAX_PLATFORMS=cpu $(RUN) -m pytest --full-compiler -m census tests/test_gpu_census.py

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
	$(RUN) -m benchmarks.gpu $(ARGS)

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv $(VENV)

# One stamp per extra in pyproject.toml.
$(VENV)/.has-%: pyproject.toml | $(VENV)/pyvenv.cfg
	$(RUN) -m pip install --quiet --no-compile --disable-pip-version-check --editable ".[$*]" $(PINS)
	touch $@
