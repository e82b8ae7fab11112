"""Saved runs and checkpoints. docs/stored-format.md describes the file."""
