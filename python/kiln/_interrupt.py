"""Ctrl-C during a native call, which must end that call in good order."""

import contextlib
import signal
import threading
from collections.abc import Iterator


class Interrupt:
    """Remembers a Ctrl-C, until the native code comes to a place where it can stop."""

    def __init__(self) -> None:
        self.has_come = False

    def check(self) -> None:
        if self.has_come:
            raise KeyboardInterrupt


@contextlib.contextmanager
def deferring_interrupts() -> Iterator[Interrupt]:
    """Python would raise in whichever callback runs next, even in one whose errors are dropped."""
    interrupt = Interrupt()
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield interrupt
        return
    signal.signal(signal.SIGINT, lambda *_: setattr(interrupt, "has_come", True))
    try:
        yield interrupt
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    interrupt.check()


@contextlib.contextmanager
def cancellable() -> Iterator[Interrupt]:
    """For work with nothing to save, which ends at its next report of progress."""
    from kiln import _native

    with deferring_interrupts() as interrupt:
        _native.set_cancel_check(interrupt.check)
        try:
            yield interrupt
        finally:
            _native.set_cancel_check(None)
