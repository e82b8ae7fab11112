"""Multimodality: the search for modes and missed mass, and jumps between modes."""
