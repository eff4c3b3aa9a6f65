"""Turns SIGTERM and SIGHUP into KeyboardInterrupt, so that one code path handles every interrupt.

This module does not import torch, because the command enters `handle_interrupts` at start-up.
"""

import os
import select
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any

_DEFAULT_HANDLERS: dict[int, Any] = {
    signal.SIGINT: signal.default_int_handler,
    signal.SIGTERM: signal.SIG_DFL,
    signal.SIGHUP: signal.SIG_DFL,
}


@dataclass
class InterruptState:
    """`signal_number` is the signal received so far, or 0. While `is_deferred`, a signal sets
    `is_pending` instead of raising KeyboardInterrupt."""

    signal_number: int = 0
    is_deferred: bool = False
    is_pending: bool = False

    def receive_signal(self, signal_number: int, _frame: FrameType | None = None) -> None:
        """The signal handler. It raises KeyboardInterrupt unless that is deferred."""
        _redirect_disconnected_streams()
        is_terminating = self.signal_number in (signal.SIGTERM, signal.SIGHUP)
        # A scheduler and a launcher may each send a signal. The second must not abort the save.
        if is_terminating and signal_number != signal.SIGINT:
            return
        if not is_terminating:
            self.signal_number = signal_number
        if not self.is_deferred:
            raise KeyboardInterrupt
        self.is_pending = True


class _ThreadState(threading.local):
    """Python runs signal handlers in the main thread, so only that thread ever has a state."""

    interrupts: InterruptState | None = None


_current = _ThreadState()


@contextmanager
def handle_interrupts() -> Iterator[InterruptState]:
    """Within the block, SIGTERM and SIGHUP raise KeyboardInterrupt, as SIGINT does.

    After either, the outermost block ends with SystemExit(128 + signal number), even if its body
    caught the KeyboardInterrupt. A signal that is ignored, as SIGHUP is under nohup, or that has a
    custom handler is left unchanged.
    """
    if _current.interrupts or threading.current_thread() is not threading.main_thread():
        yield _current.interrupts or InterruptState()
        return
    state = _current.interrupts = InterruptState()
    numbers = [n for n, handler in _DEFAULT_HANDLERS.items() if signal.getsignal(n) == handler]
    try:
        for number in numbers:
            signal.signal(number, state.receive_signal)
        yield state
    except KeyboardInterrupt:
        if state.signal_number in (0, signal.SIGINT):
            raise
    finally:
        _current.interrupts = None
        for number in numbers:
            signal.signal(number, _DEFAULT_HANDLERS[number])
    if state.signal_number not in (0, signal.SIGINT):
        raise SystemExit(128 + state.signal_number)


@contextmanager
def defer_interrupts() -> Iterator[InterruptState]:
    """Postpones the KeyboardInterrupt of SIGINT, SIGTERM or SIGHUP to the end of the block."""
    with handle_interrupts() as state:
        was_deferred, state.is_deferred = state.is_deferred, True
        try:
            yield state
        finally:
            state.is_deferred = was_deferred
            should_raise = state.is_pending and not was_deferred
            state.is_pending &= was_deferred
        if should_raise:
            raise KeyboardInterrupt


def _redirect_disconnected_streams() -> None:
    """Points stdout and stderr at the null device if their terminal or pipe has closed. Otherwise
    the next progress update would raise OSError before the model is saved."""
    poller = select.poll()
    for descriptor in (1, 2):
        poller.register(descriptor, select.POLLERR | select.POLLHUP)
    for descriptor, events in poller.poll(0):
        if not events & select.POLLNVAL:
            with Path(os.devnull).open("wb") as null_device:
                os.dup2(null_device.fileno(), descriptor)
