"""srmc and its peers on the JAX models of `benchmarks.suite`. Run it as `python -m benchmarks.speed`."""
