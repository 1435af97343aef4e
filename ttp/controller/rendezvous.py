"""A key-value store for forming communicators. It lives here so that no rank is special."""

from collections import defaultdict
from dataclasses import dataclass

from ttp.core.messages import Entries, Entry


@dataclass
class _Request:
    rank: int
    keys: tuple[str, ...]
    missing: int


class Rendezvous:
    """Holds one generation's keys, so that nobody dials an address from an earlier one."""

    def __init__(self, generation: int) -> None:
        self.generation = generation
        self._values: dict[str, bytes] = {}
        self._waiting: defaultdict[str, list[_Request]] = defaultdict(list)

    def put(self, entry: Entry) -> list[tuple[int, Entries]]:
        """Returns the answers that are now due, by rank."""
        self._values[entry.key] = entry.value
        requests = self._waiting.pop(entry.key, [])
        for request in requests:
            request.missing -= 1
        return [self._answer(request) for request in requests if not request.missing]

    def look_up(self, rank: int, keys: tuple[str, ...]) -> list[tuple[int, Entries]]:
        missing = set(keys) - self._values.keys()
        request = _Request(rank, keys, len(missing))
        for key in missing:
            self._waiting[key].append(request)
        return [] if missing else [self._answer(request)]

    def _answer(self, request: _Request) -> tuple[int, Entries]:
        return request.rank, Entries(tuple(Entry(key, self._values[key]) for key in request.keys))
