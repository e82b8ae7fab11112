"""Deferred handling of SIGINT."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def defer_interrupt() -> Iterator[threading.Event]:
    """Yield an event that the first SIGINT sets, so that no update is interrupted. The second raises as usual."""
    interrupted = threading.Event()
    is_main_thread = threading.current_thread() is threading.main_thread()
    can_install_handler = is_main_thread and signal.getsignal(signal.SIGINT) is signal.default_int_handler

    def handle_interrupt(*_: object) -> None:
        if interrupted.is_set():
            raise KeyboardInterrupt
        interrupted.set()

    if can_install_handler:
        signal.signal(signal.SIGINT, handle_interrupt)
    try:
        yield interrupted
    finally:
        if can_install_handler:
            signal.signal(signal.SIGINT, signal.default_int_handler)
