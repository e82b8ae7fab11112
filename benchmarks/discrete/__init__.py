"""Discrete and mixed targets: accuracy against exact values, and speed against baseline libraries."""
