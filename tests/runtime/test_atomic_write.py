import errno
import os
import subprocess
import sys

import pytest

from srmc.errors import InputError
from srmc.runtime.atomic_write import require_writable, write_atomically


@pytest.fixture
def target(tmp_path):
    path = tmp_path / "run[1].nc"
    path.write_text("old")
    return path


def write_text_atomically(path, text):
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text)


def assert_only_file(target, text):
    assert list(target.parent.iterdir()) == [target]
    assert target.read_text() == text


def test_the_file_changes_only_at_the_end(target):
    with write_atomically(target) as temporary_path:
        assert (temporary_path.parent, temporary_path.suffix) == (target.parent, ".nc")
        temporary_path.write_text("new")
        assert target.read_text() == "old"
    assert_only_file(target, "new")


def test_an_interrupt_preserves_the_existing_file(target):
    with pytest.raises(KeyboardInterrupt), write_atomically(target) as temporary_path:
        temporary_path.write_text("partial")
        raise KeyboardInterrupt
    assert_only_file(target, "old")


def test_a_full_disk_error_names_the_path_and_cause(target, limit_file_size):
    with pytest.raises(OSError, match=r"Cannot write .*run\[1\].nc: File too large") as caught, limit_file_size(10):
        write_text_atomically(target, "x" * 100)
    assert caught.value.errno == errno.EFBIG
    assert_only_file(target, "old")


def test_temporary_files_of_killed_writers_do_not_accumulate(target):
    script = "import os, sys, srmc.runtime.atomic_write as a\nwith a.write_atomically(sys.argv[1]): os._exit(9)"
    for _ in range(2):
        assert subprocess.run([sys.executable, "-c", script, target]).returncode == 9
        assert len(list(target.parent.iterdir())) == 2
    write_text_atomically(target, "new")
    assert_only_file(target, "new")


def test_writers_of_different_files_do_not_interfere(target):
    with write_atomically(target) as temporary_path:
        temporary_path.write_text("new")
        write_text_atomically(target.with_name("other.nc"), "other")
    assert target.read_text() == "new"


def test_concurrent_writes_to_one_file_are_not_interleaved(target):
    with pytest.raises(OSError, match="Cannot write"), write_atomically(target) as temporary_path:
        temporary_path.write_text("first")
        write_text_atomically(target, "second")
    assert_only_file(target, "second")


def test_permissions_are_default_or_preserved(target):
    new_path = target.with_name("n" * 250)
    write_text_atomically(new_path, "new")
    assert new_path.stat().st_mode == target.stat().st_mode
    target.chmod(0o640)
    write_text_atomically(target, "new")
    assert target.stat().st_mode & 0o777 == 0o640


def test_symlinks_are_written_through(target):
    link = target.with_name("link")
    link.symlink_to(target.name)
    write_text_atomically(link, "new")
    assert link.is_symlink()
    assert target.read_text() == "new"


@pytest.mark.parametrize(
    ("name", "cause"),
    [("no/run.nc", "does not exist"), (".", "is a directory"), ("pipe", "not a regular file"), ("n" * 300, "too long")],
)
def test_unusable_paths_are_rejected(tmp_path, name, cause):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(InputError, match=cause):
        require_writable(tmp_path / name)
    with pytest.raises(OSError, match=cause):
        write_text_atomically(tmp_path / name, "new")


def test_missing_permission_is_rejected(target, monkeypatch):
    monkeypatch.setattr(os, "access", lambda *_: False)  # chmod would not stop root.
    with pytest.raises(InputError, match="read-only"):
        require_writable(target)
    with pytest.raises(InputError, match="not writable"):
        require_writable(target.with_name("new.nc"))


def test_an_input_is_rejected_under_any_name(target):
    symlink, hard_link = target.with_name("soft"), target.with_name("hard")
    symlink.symlink_to(target)
    hard_link.hardlink_to(target)
    for path in (target, symlink, hard_link, os.path.relpath(target)):
        with pytest.raises(InputError, match="overwrite the input"):
            require_writable(path, ["absent.py", target])
    require_writable(target, ["absent.py"])
    require_writable(target.with_name("new.nc"), [target])
