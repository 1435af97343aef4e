"""Checks that repairs arrive whole, and remembers for one incident whose state is known to be wrong."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from ttp.core.checksums import checksums_at, vote
from ttp.core.messages import Checksums, Holdings
from ttp.core.planner import Plan
from ttp.core.replicas import Layout


class Audit:
    def __init__(self) -> None:
        self.restored: dict[int, tuple[int, ...]] = {}  # by rank: the checksums of what it received or loaded
        self._disowned: set[int] = set()
        self._step = 0
        self._sent: defaultdict[int, dict[int, int]] = defaultdict(dict)  # checksums by receiver and kind

    def disown(self, ranks: Iterable[int]) -> None:
        self._disowned.update(ranks)

    def expect(self, plan: Plan, ballots: Mapping[int, Sequence[Checksums]]) -> None:
        """As a repair or a reload begins."""
        self.restored, self._step = {}, plan.step
        self._sent.clear()
        for move in plan.transfers:
            for value in checksums_at(ballots.get(move.source, ()), plan.step)[move.kind : move.kind + 1]:
                self._sent[move.destination][move.kind] = value

    def vet(self, rank: int, held: Holdings) -> Holdings:
        """A fault may have ended the last repair before it was checked."""
        values = checksums_at(held.checksums, self._step)
        if rank in self._disowned or (values and not self._as_sent(rank, values)):
            self._disowned.add(rank)
            return replace(held, steps=(), after_gate=None, salvage=None, checksums=())
        return held

    def conclude(self, layout: Layout, *, reloaded: bool) -> set[int]:
        """Once all ranks have finished: those whose state is wrong."""
        if reloaded:
            outvoted = vote(layout, self.restored)
            self._disowned = set(self.restored) if outvoted is None else outvoted
        else:
            self._disowned = {rank for rank in self._sent if not self._as_sent(rank, self.restored.get(rank, ()))}
        self._sent.clear()
        return self._disowned

    def _as_sent(self, rank: int, values: Sequence[int]) -> bool:
        return all(kind < len(values) and values[kind] == sent for kind, sent in self._sent.get(rank, {}).items())
