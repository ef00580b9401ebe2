"""jaxsample beside its peers. Run `python -m benchmarks [suite ...]` with nothing else running."""
