"""Learns a proposal from the values of a log density that has no gradient. It is all NumPy."""
