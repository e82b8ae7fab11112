"""Atomic file writes: a reader sees either the complete new file or the unchanged old one."""

import os
import shutil
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from srmc.errors import InputError

PathLike = str | os.PathLike[str]


def require_writable(path: PathLike, inputs: Iterable[PathLike] = ()) -> None:
    """Raise `InputError` if `path` cannot be written or is the same file as one of `inputs`."""
    target = _resolve_path(path)
    if reason := _get_write_error(target):
        raise InputError(f"Cannot write {path}: {reason}. Choose another path.")
    for input_path in inputs:
        with suppress(OSError):  # A file that does not exist cannot be overwritten.
            if target.samefile(_resolve_path(input_path)):
                raise InputError(f"Writing {path} would overwrite the input file {input_path}. Choose another path.")


@contextmanager
def write_atomically(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path, with the same suffix, that replaces `path` if the block succeeds.

    Earlier temporary files of `path` are removed. Of two concurrent writers the first may therefore fail, but their
    contents are never interleaved.
    """
    target = _resolve_path(path)
    if reason := _get_write_error(target):
        raise OSError(f"Cannot write {path}: {reason}.")
    prefix = get_sibling_path(path, "-").name
    temporary_path = target.with_name(prefix + os.urandom(6).hex() + target.suffix)
    try:
        for stale_file in target.parent.glob(prefix + "*"):
            _remove_file(stale_file)
        temporary_path.touch(exist_ok=False)
        if target.exists():
            shutil.copymode(target, temporary_path)
        yield temporary_path
        _sync_to_disk(temporary_path, os.O_RDWR)
        os.replace(temporary_path, target)
    except OSError as error:
        write_error = OSError(f"Cannot write {path}: {error.strerror or error}. Any existing file is unchanged.")
        write_error.errno = error.errno
        raise write_error from error
    finally:
        _remove_file(temporary_path)
    with suppress(OSError):  # Not every system can sync a directory.
        _sync_to_disk(target.parent, os.O_RDONLY)


def get_sibling_path(path: PathLike, suffix: str) -> Path:
    """Return a hidden path in the directory of `path`. All paths that resolve to one file give the same result."""
    target = _resolve_path(path)
    # Use a checksum of the name, since appending to the name itself could exceed the file system's maximum length.
    return target.with_name(f".srmc-{zlib.crc32(os.fsencode(target.name)):08x}{suffix}")


def _resolve_path(path: PathLike) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))


def _get_write_error(target: Path) -> str | None:
    """Return the reason why `target` cannot be written, or None."""
    if not os.path.isdir(target.parent):
        return f"the directory {target.parent} does not exist"
    try:
        target.stat()
    except FileNotFoundError:
        pass
    except OSError as error:
        return error.strerror
    else:
        if target.is_dir():
            return "it is a directory"
        if not target.is_file():  # Renaming would replace the device or pipe itself.
            return "it is not a regular file"
        if not os.access(target, os.W_OK):
            return "the file is read-only"
    if not os.access(target.parent, os.W_OK | os.X_OK):
        return f"the directory {target.parent} is not writable"
    return None


def _remove_file(path: Path) -> None:
    with suppress(OSError):
        path.unlink()


def _sync_to_disk(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
