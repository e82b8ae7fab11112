"""Estimators as functions of arrays. A series has the shape (quantity, chain, draw), so that each is contiguous."""
