import sys

import pytest

from srmc.cli.main import main


@pytest.fixture
def run_command(tmp_path, monkeypatch, capsys):
    """A function that runs the command in a temporary directory, and returns (status, stdout, stderr)."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    return lambda command_line: (main(command_line.split()), *capsys.readouterr())
