"""Turns SIGTERM and SIGUSR1 into a request to save and stop. The script's own handlers still run."""

import contextlib
import functools
import os
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from ttp.core.messages import PREEMPTING
from ttp.errors import Interrupted


class Preemption:
    def __init__(self, request: Callable[[signal.Signals], None], delicate: Callable[[], bool]) -> None:
        """While the rank is `delicate`, a handler that exits would tear its state, so it has to wait."""
        self.active = True  # until the job has ended
        self._request, self._delicate = request, delicate
        self._interruptible: Callable[[], bool] | None = None
        self._received = self._passing_on = False
        self._withheld = 0  # a signal that would have ended the process
        self._deferred: list[Callable[[], object]] = []
        self._installed: dict[int, tuple[Any, Any]] = {}  # by signal: ours, and the one that it wraps
        self._masks: dict[int, set[Any]] = {}
        os.register_at_fork(before=self._before_fork, after_in_parent=self._after_fork, after_in_child=self._in_child)

    def install(self) -> None:
        """Again after the script's set-up, which may have put in handlers of its own."""
        for number in PREEMPTING if threading.current_thread() is threading.main_thread() else ():
            previous = signal.getsignal(number)
            if previous is not self._installed.get(number, (None,))[0]:
                self._installed[number] = (functools.partial(self._handle, previous), previous)
                signal.signal(number, self._installed[number][0])

    def uninstall(self) -> None:
        self.active = False
        for number, (ours, previous) in self._installed.items():
            if threading.current_thread() is threading.main_thread() and signal.getsignal(number) is ours:
                signal.signal(number, previous or signal.SIG_DFL)

    def pass_on(self, number: int) -> None:
        """The signal went to the launcher or to another rank. May be called from any thread."""
        main = threading.main_thread().ident
        if self._installed and not self._received and main and callable(signal.getsignal(number)):
            self._received = self._passing_on = True
            signal.pthread_kill(main, number)

    def on_job_ended(self, *, far_from_exit: bool) -> None:
        """On any thread. The launcher's signal may have come a moment before this news, and it sends only one."""
        self.active = False
        if far_from_exit and self._withheld:
            os.kill(os.getpid(), self._withheld)

    def run_deferred(self) -> None:
        while self._deferred:
            self._deferred.pop(0)()

    @contextlib.contextmanager
    def interruptible(self, harmless: Callable[[], bool]) -> Iterator[None]:
        """For long work that is run again after a restart, and that the save should not wait for."""
        self._interruptible = harmless
        try:
            yield
        finally:
            self._interruptible = None

    def _before_fork(self) -> None:
        """Python drops a signal that reaches a new child while it still has the parent's handlers."""
        self._masks[threading.get_ident()] = signal.pthread_sigmask(signal.SIG_BLOCK, PREEMPTING)

    def _after_fork(self) -> None:
        if (before := self._masks.pop(threading.get_ident(), None)) is not None:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, set(PREEMPTING) - before)

    def _in_child(self) -> None:
        self.uninstall()
        self._after_fork()

    def _handle(self, previous: Any, number: int, frame: FrameType | None) -> None:
        echo, self._passing_on, self._received = self._passing_on, False, True
        self._withheld = number * (previous is signal.SIG_DFL)
        if self.active:
            self._request(signal.Signals(number))
        if callable(previous) and self.active and self._delicate():
            self._deferred.append(lambda: previous(number, frame))
        elif callable(previous):
            previous(number, frame)
        elif not self.active and not echo and previous is not signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        if self._interruptible and not self._delicate() and self._interruptible():
            self._interruptible = None
            raise Interrupted("the job was preempted")
