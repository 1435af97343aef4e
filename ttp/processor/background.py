"""Writes and publishes checkpoints while training goes on."""

import threading
from collections.abc import Callable

from ttp.core.messages import Reply


class Background:
    """One task at a time. Each returns the answer to its order."""

    def __init__(self, send: Callable[[Reply], None]) -> None:
        self.publishing = False
        self._send = send
        self._idle = threading.Event()
        self._idle.set()

    @property
    def busy(self) -> bool:
        return not self._idle.is_set()

    def start(self, task: Callable[[], Reply], *, publishing: bool = False) -> None:
        def run() -> None:
            try:
                reply = task()
            finally:
                self.publishing = False
                self._idle.set()
            self._send(reply)

        self._idle.clear()
        self.publishing = publishing
        threading.Thread(target=run, name="ttp-checkpoint", daemon=True).start()

    def wait(self, timeout_s: float) -> None:
        self._idle.wait(timeout_s)
