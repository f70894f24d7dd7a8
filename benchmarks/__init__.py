"""The benchmark, `python -m benchmarks`, and the papers' experiments in `papers/`."""
