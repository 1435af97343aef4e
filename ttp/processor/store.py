"""A rank's view of the controller's rendezvous store."""

import threading
from collections.abc import Callable, Sequence

from ttp.core.messages import Entries, Entry, Lookup
from ttp.errors import Interrupted


class Store:
    """Small values, such as addresses, shared by the ranks of one generation. Set each key once."""

    def __init__(self, generation: int, host: str, send: Callable[[Entry | Lookup, int], None]) -> None:
        self.generation = generation
        self.host = host  # this machine's address on the route to the controller: the one to listen on
        self.closed = False
        self._send = send
        self._values: dict[str, bytes] = {}
        self._changed = threading.Condition()

    def set(self, key: str, value: bytes) -> None:
        self._send(Entry(key, value), self.generation)

    def get(self, keys: Sequence[str], timeout: float | None = None) -> list[bytes]:
        """Waits until all the keys are set. Raises `Interrupted` if the generation ends first."""
        with self._changed:
            if missing := tuple(key for key in keys if key not in self._values):
                self._send(Lookup(missing), self.generation)
            if not self._changed.wait_for(lambda: self.closed or all(key in self._values for key in missing), timeout):
                raise TimeoutError(f"not all ranks arrived within {timeout:g} s. Check that every rank was started.")
            if self.closed:
                raise Interrupted("the ranks were stopped while they were connecting")
            return [self._values[key] for key in keys]

    def _receive(self, answer: Entries) -> None:
        with self._changed:
            self._values.update((entry.key, entry.value) for entry in answer.entries)
            self._changed.notify_all()

    def _close(self) -> None:
        with self._changed:
            self.closed = True
            self._changed.notify_all()
