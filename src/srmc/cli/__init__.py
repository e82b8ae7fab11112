"""The `srmc` command, and the model files that it reads."""

from srmc.cli.main import run

__all__ = ["run"]
