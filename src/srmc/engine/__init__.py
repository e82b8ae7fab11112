"""The compiled loop, where it runs, and the state of the chains between its calls."""
