"""How many nodes to ask a scheduler for, given those that the job has and those that are on their way."""

from collections.abc import Collection, Mapping

JOINING_S = 300  # for which a node that has started may yet join


class Vacancies:
    def __init__(self, wanted: int) -> None:
        self._wanted = self._live = wanted
        self._started_s: dict[str, float] = {}  # by request that has started
        self._joined: set[str] = set()

    def count(self, live: int, requests: Mapping[str, bool], now_s: float, entered: Collection[str] = ()) -> int:
        """`requests` says of each whether it has started. The count is negative if there are too many.

        Those that have `entered` the task book count as joined, since a loss just then would hide it from `live`.
        """
        self._started_s = {name: self._started_s.get(name, now_s) for name, started in requests.items() if started}
        awaited = [name for name in self._started_s if name not in self._joined]
        awaited.sort(key=lambda name: name not in entered)
        self._joined.update(entered, awaited[: max(0, live - self._live)])
        self._joined.update(name for name in awaited if now_s - self._started_s[name] > JOINING_S)
        self._joined &= self._started_s.keys()
        self._live = live
        return self._wanted - live - (len(requests) - len(self._joined))
