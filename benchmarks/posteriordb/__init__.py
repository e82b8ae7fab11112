"""srmc and its peers on the Stan programs of posteriordb. Run it as `python -m benchmarks.posteriordb PATH`."""
