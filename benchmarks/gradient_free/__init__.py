"""Likelihood calls for a posterior and its evidence, on NumPy likelihoods with no gradient."""
