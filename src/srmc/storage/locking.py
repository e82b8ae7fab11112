"""A file lock that allows one writer per checkpoint. The operating system releases it if the process is killed."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from srmc.errors import InputError
from srmc.runtime.atomic_write import PathLike, get_sibling_path


@contextmanager
def lock_checkpoint(path: PathLike) -> Iterator[None]:
    """Hold the lock of `path`, or raise `InputError` immediately if another process or thread holds it.

    The empty lock file is never deleted, since deleting it would let two later processes lock different files.
    """
    import filelock

    lock = filelock.FileLock(get_sibling_path(path, ".lock"), timeout=0)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise InputError(
            f"The checkpoint {path} is in use by another run. Wait until that run ends, or choose another path."
        ) from None
    except OSError as error:
        raise InputError(f"Cannot lock the checkpoint {path}: {error}. Choose another path.") from error
    try:
        yield
    finally:
        lock.release()


@contextmanager
def lock_if_checkpoint(path: PathLike) -> Iterator[None]:
    """Like `lock_checkpoint`, but create no lock file for a path that has never been a checkpoint."""
    has_lock_file = get_sibling_path(path, ".lock").exists()
    with lock_checkpoint(path) if has_lock_file else nullcontext():
        yield
