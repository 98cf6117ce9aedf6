"""Timings and accuracy runs. Each module is a command: `python -m benchmarks.NAME`, from the repository's root."""
