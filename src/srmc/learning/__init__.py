"""Fits a `TriangularMap` to draws and scores, for any density with a gradient."""
