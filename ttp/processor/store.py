"""A rank's view of the controller's rendezvous store."""

import threading
from collections.abc import Callable, Sequence

from ttp.core.messages import Entries, Entry, Lookup
from ttp.core.store_limits import MAX_STORE_BYTES, cost, store_is_full
from ttp.errors import ControllerLost, Interrupted, UsageError


class Store:
    """Small values, such as addresses, shared by the ranks of one generation. Set each key once."""

    def __init__(self, generation: int, host: str, send: Callable[[Entry | Lookup, int], None]) -> None:
        self.generation = generation
        self.host = host  # this machine's address on the route to the controller: the one to listen on
        self.closed = False
        self._send, self._used, self._abandoned = send, 0, False
        self._values: dict[str, bytes] = {}
        self._changed = threading.Condition()

    def set(self, key: str, value: bytes) -> None:
        entry = Entry(key, bytes(value))
        if self._used + cost(entry) > MAX_STORE_BYTES:
            raise UsageError(store_is_full())
        self._used += cost(entry)
        self._send(entry, self.generation)

    def get(self, keys: Sequence[str], timeout: float | None = None) -> list[bytes]:
        """Waits until all the keys are set. Raises `Interrupted` if the generation ends first."""
        with self._changed:
            if missing := tuple(key for key in keys if key not in self._values):
                self._send(Lookup(missing), self.generation)

            def ready() -> bool:
                return all(key in self._values for key in missing)

            if not self._changed.wait_for(lambda: self.closed or self._abandoned or ready(), timeout):
                raise TimeoutError(f"not all ranks arrived within {timeout:g} s. Check that every rank was started.")
            if self.closed:
                raise Interrupted("the ranks were stopped while they were connecting")
            if not ready():
                raise ControllerLost("the controller is gone, so the ranks cannot connect. Start the job again.")
            return [self._values[key] for key in keys]

    def _receive(self, answer: Entries) -> None:
        with self._changed:
            self._values.update((entry.key, entry.value) for entry in answer.entries)
            self._changed.notify_all()

    def _abandon(self, abandoned: bool) -> None:
        with self._changed:
            self._abandoned = abandoned
            self._changed.notify_all()

    def _close(self) -> None:
        with self._changed:
            self.closed = True
            self._changed.notify_all()
