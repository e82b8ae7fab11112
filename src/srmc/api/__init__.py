"""The entry points that return results: `sample`, `load` and `anneal`."""
