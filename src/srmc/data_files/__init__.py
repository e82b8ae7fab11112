"""The data files of the command and of `from_stan`."""

from srmc.data_files.reading import read_data

__all__ = ["read_data"]
