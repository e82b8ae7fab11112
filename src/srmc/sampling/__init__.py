"""Takes a run from its arguments to its result. Only this package and `storage` hold a whole `RunState`."""
