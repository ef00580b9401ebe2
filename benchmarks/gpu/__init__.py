"""The contract tests and the benchmarks on one GPU: `python -m benchmarks.gpu`."""
