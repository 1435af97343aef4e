"""Keeps an understudy for every rank, so that a replacement has done the script's set-up before it is needed."""

from collections import Counter
from collections.abc import Callable, Set

from ttp.core.state import JobState
from ttp.core.strategies import REPLACE

_REVIEW_S = 10


class Standbys:
    def __init__(self, state: JobState, draining: Callable[[], Set[int]], lose: Callable[[int, str], None]) -> None:
        self._state, self._draining, self._lose = state, draining, lose
        self._failures: Counter[tuple[int, int]] = Counter()  # by the rank and incarnation that they stood by for
        self._reviewed: tuple[int, int, float] | None = None
        self._heard_s: dict[int, float] = {}  # by rank

    def hear(self, rank: int) -> None:
        self._heard_s[rank] = self._state.now_s

    def advance(self) -> None:
        """While the ranks train and no incident is open, so that set-up takes no processor time from a recovery."""
        state = self._state
        if not state.policy.standby or state.stopping:
            return
        if REPLACE.name not in state.policy.strategies:
            for rank in self._standing_by():
                state.dismiss_understudy(rank)
            self._reviewed = None
        elif self._situation() != self._reviewed:
            self._drop_frozen()
            busy = state.understudies.keys() | self._draining()
            for rank in state.active():
                if rank not in busy and self._can_have_one(rank):
                    state.ask_for_understudy(rank)
            self._reviewed = self._situation()

    def on_lost(self, rank: int, *, unfit: bool) -> None:
        """`unfit` says that another would fail in the same way."""
        state, limit = self._state, self._state.policy.max_repeats
        if state.policy.standby:
            self._failures[key := (rank, state.members[rank].incarnation)] += limit if unfit else 1
            if self._failures[key] >= limit:
                state.notify(f"rank {rank} goes without a standby, until it is next replaced")

    def _drop_frozen(self) -> None:
        """Only a ready one can be judged, as a set-up may hold the GIL."""
        state, timeout_s = self._state, self._state.policy.silence_timeout_s
        for rank in self._standing_by():
            if state.understudies[rank].present and self._heard_s.get(rank, state.now_s) < state.now_s - timeout_s:
                self._lose(rank, f"was frozen or cut off for {timeout_s:g} s")

    def _standing_by(self) -> list[int]:
        """A drain's understudies are the drain's to end."""
        return sorted(self._state.understudies.keys() - self._draining())

    def _situation(self) -> tuple[int, int, float]:
        """It runs for each rank's message, so it looks at all ranks only when this changes."""
        return self._state.generation, len(self._state.understudies), self._state.now_s // _REVIEW_S

    def _can_have_one(self, rank: int) -> bool:
        state, member = self._state, self._state.members[rank]
        if not member.launched or self._failures[rank, member.incarnation] >= state.policy.max_repeats:
            return False
        return state.nodes.is_home(member.node, rank, state.now_s)
