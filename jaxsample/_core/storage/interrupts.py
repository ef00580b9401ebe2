"""Ctrl-C, put off until a run is at a point where it can be saved."""

import signal
import threading
from typing import Any, Self


class DeferredInterrupt:
    """Inside it, the first Ctrl-C only sets `is_pending`, and a second interrupts at once.

    One that nobody has acted on is raised on leaving. A program's own handler is left alone.
    """

    def __init__(self) -> None:
        self.is_pending = self._is_installed = False

    def __enter__(self) -> Self:
        self._is_installed = (
            threading.current_thread() is threading.main_thread()
            and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        )
        if self._is_installed:
            signal.signal(signal.SIGINT, self._note)
        return self

    def __exit__(self, kind: Any, *_: Any) -> None:
        if self._is_installed:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        if self.is_pending and kind is None:
            raise KeyboardInterrupt

    def _note(self, *_: Any) -> None:
        if self.is_pending:
            raise KeyboardInterrupt
        self.is_pending = True
