"""A key-value store for forming communicators. It lives here so that no rank is special."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from ttp.core.messages import Entries, Entry
from ttp.wire.codec import Envelope, encode
from ttp.wire.streams import Excess

MAX_STORE_BYTES = 16 << 20  # from one rank in one generation
_OVERHEAD_BYTES = 100


@dataclass
class _Request:
    rank: int
    keys: tuple[str, ...]
    missing: int


class Rendezvous:
    """Holds one generation's keys, so that nobody dials an address from an earlier one."""

    def __init__(self, term: int, generation: int) -> None:
        self.version = term, generation
        self._last: tuple[tuple[str, ...], bytes] = (), b""  # Many ranks ask for the same keys.
        self._values: dict[str, bytes] = {}
        self._used: Counter[int] = Counter()
        self._waiting: defaultdict[str, list[_Request]] = defaultdict(list)

    def put(self, rank: int, entry: Entry) -> list[tuple[int, bytes]]:
        """Returns the encoded answers that are now due, by rank."""
        if entry.key not in self._values:
            self._used[rank] += len(entry.key) + len(entry.value) + _OVERHEAD_BYTES
        if self._used[rank] > MAX_STORE_BYTES or len(entry.value) > MAX_STORE_BYTES:
            raise Excess(f"rank {rank} has put over {MAX_STORE_BYTES >> 20} MiB in the store. Keep its values small.")
        self._values[entry.key], self._last = entry.value, ((), b"")
        requests = self._waiting.pop(entry.key, [])
        for request in requests:
            request.missing -= 1
        return [self._answer(request) for request in requests if not request.missing]

    def look_up(self, rank: int, keys: tuple[str, ...]) -> list[tuple[int, bytes]]:
        missing = set(keys) - self._values.keys()
        request = _Request(rank, keys, len(missing))
        for key in missing:
            self._waiting[key].append(request)
        return [] if missing else [self._answer(request)]

    def _answer(self, request: _Request) -> tuple[int, bytes]:
        if not self._last[1] or self._last[0] != request.keys:
            entries = Entries(tuple(Entry(key, self._values[key]) for key in request.keys))
            self._last = request.keys, encode(Envelope(entries, *self.version))
        return request.rank, self._last[1]
