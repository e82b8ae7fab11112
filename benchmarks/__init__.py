"""Benchmarks of srmc. Run each from the repository root as `python -m benchmarks.NAME`; `--help` lists its options."""
