"""The memory limit, which is checked before an allocation."""

import os
from contextlib import suppress
from pathlib import Path

from srmc.errors import InputError

MAX_MEMORY_FRACTION = 0.4  # Below 1/2, since summarizing, saving or extending a run needs a second copy.
REDUCE_STORAGE_ADVICE = "Reduce `chains` or `draws`, or store less with `thin`, `keep` or `track`."
SPLIT_CALL_ADVICE = "Request fewer per call, with a new seed for each call."


def get_memory_limit() -> float:
    """Return the bytes that a run may use: a fraction of the lowest of the machine, cgroup and process limits."""
    limits = [float("inf")]
    with suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with suppress(OSError, ValueError):
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    with suppress(ImportError):
        import resource

        soft_limits = (resource.getrlimit(resource_id)[0] for resource_id in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
        limits += [limit for limit in soft_limits if limit != resource.RLIM_INFINITY]
    return MAX_MEMORY_FRACTION * min(limits)


def require_memory(byte_count: int, description: str, advice: str = REDUCE_STORAGE_ADVICE) -> None:
    """Raise `InputError` if `byte_count` exceeds the limit. `description` is the subject of the message."""
    if byte_count > (limit := get_memory_limit()):
        raise InputError(
            f"{description} would need {byte_count / 1e9:,.1f} GB of memory, "
            f"but the limit is {limit / 1e9:.1f} GB. {advice}"
        )
