"""A key-value store for forming communicators. It lives here so that no rank is special."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from ttp.core.messages import Entries, Entry
from ttp.core.store_limits import MAX_STORE_BYTES, cost, in_parts
from ttp.wire.codec import Envelope, encode


@dataclass
class _Request:
    rank: int
    keys: tuple[str, ...]
    missing: int


class Rendezvous:
    """Holds one generation's keys, so that nobody dials an address from an earlier one."""

    def __init__(self, term: int, generation: int) -> None:
        self.version = term, generation
        self._last: tuple[tuple[str, ...], list[bytes]] = (), []  # Many ranks ask for the same keys.
        self._values: dict[str, bytes] = {}
        self._used: Counter[int] = Counter()
        self._waiting: defaultdict[str, list[_Request]] = defaultdict(list)

    def has_room(self, rank: int, entry: Entry) -> bool:
        """And takes it."""
        old = self._values.get(entry.key)
        self._used[rank] += cost(entry) if old is None else max(0, len(entry.value) - len(old))
        return self._used[rank] <= MAX_STORE_BYTES

    def put(self, entry: Entry) -> list[tuple[int, list[bytes]]]:
        """Returns the encoded answers that are now due, by rank."""
        self._values[entry.key], self._last = entry.value, ((), [])
        requests = self._waiting.pop(entry.key, [])
        for request in requests:
            request.missing -= 1
        return [self._answer(request) for request in requests if not request.missing]

    def look_up(self, rank: int, keys: tuple[str, ...]) -> list[tuple[int, list[bytes]]]:
        missing = set(keys) - self._values.keys()
        request = _Request(rank, keys, len(missing))
        for key in missing:
            self._waiting[key].append(request)
        return [] if missing else [self._answer(request)]

    def _answer(self, request: _Request) -> tuple[int, list[bytes]]:
        if not self._last[1] or self._last[0] != request.keys:
            parts = in_parts(Entry(key, self._values[key]) for key in request.keys)
            self._last = request.keys, [encode(Envelope(Entries(part), *self.version)) for part in parts]
        return request.rank, self._last[1]
