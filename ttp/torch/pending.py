"""Waits that a cut can end.

When a connection closes in the middle of a message, gloo tells nobody, and the wait lasts until its timeout.
So the training thread never waits inside gloo.
"""

import queue
import threading
from collections.abc import Callable
from typing import Any


class Pending:
    """The outcome of an operation. The first to settle it wins."""

    def __init__(self) -> None:
        self.value: Any = None
        self.error: Exception | None = None
        self.done = threading.Event()
        self._lock = threading.Lock()
        self._callbacks: list[Callable[[Pending], object]] | None = []

    def settle(self, produce: Callable[[], Any]) -> None:
        value, error = None, None
        try:
            value = produce()
        except Exception as raised:
            error = raised.with_traceback(None)  # or its frames would keep the connections alive, in a cycle
        self._finish(value, error)

    def fail(self, error: Exception) -> None:
        self._finish(None, error)

    def then(self, callback: Callable[["Pending"], object]) -> None:
        """The callback runs before any waiter wakes."""
        with self._lock:
            if self._callbacks is not None:
                self._callbacks.append(callback)
                return
        callback(self)

    def result(self, timeout_s: float | None = None) -> Any:
        if not self.done.wait(timeout_s):
            raise RuntimeError(f"the operation timed out after {timeout_s:g} s")
        if self.error:
            raise self.error
        return self.value

    def _finish(self, value: Any, error: Exception | None) -> None:
        with self._lock:
            callbacks, self._callbacks = self._callbacks, None
            if callbacks is None:
                return
            self.value, self.error = value, error
        try:
            for callback in callbacks:
                callback(self)
        finally:
            self.done.set()


_Task = tuple[Pending, Callable[[], Any]]
_idle: list[queue.SimpleQueue[_Task]] = []


def in_background(pending: Pending, produce: Callable[[], Any]) -> None:
    """On a daemon thread, as an executor would wait at exit for one that is stuck."""
    try:
        tasks = _idle.pop()
    except IndexError:
        tasks = queue.SimpleQueue()
        threading.Thread(target=_serve, args=(tasks,), name="ttp-wait", daemon=True).start()
    tasks.put((pending, produce))


def _serve(tasks: queue.SimpleQueue[_Task]) -> None:
    while True:
        Pending.settle(*tasks.get())
        _idle.append(tasks)
