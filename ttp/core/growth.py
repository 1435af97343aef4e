"""Gets processes for the ranks that a shrunk job goes without. They prepare while the others train."""

from ttp.core.roster import Status
from ttp.core.state import JobState
from ttp.core.strategies import REPLACE
from ttp.core.words import name_ranks
from ttp.errors import Refused


class Growth:
    def __init__(self, state: JobState) -> None:
        self._state = state
        self._tickets: list[int] = []

    @property
    def due(self) -> bool:
        return any(self._state.members[rank].present for rank in self._state.carriers)

    def grow(self, ticket: int) -> None:
        state = self._state
        if not state.carriers:
            raise Refused(f"the job has all of its {len(state.members)} ranks, so it cannot grow.")
        for rank in state.carriers:
            member = state.members[rank]
            member.barred, member.false_starts = "", 0
            if member.status is Status.GONE:
                state.ask_for(rank)
        self._tickets.append(ticket)

    def advance(self) -> None:
        """While the ranks train and no incident is open."""
        state = self._state
        wanted = self._tickets or state.spares or REPLACE.name in state.policy.strategies
        for rank in state.carriers if wanted else ():
            member = state.members[rank]
            if member.status is Status.GONE and member.launched and not member.barred:
                state.renew(rank)
        if not self._tickets:
            return
        if not state.carriers:
            while self._tickets:
                state.settle(self._tickets.pop(), f"all {len(state.members)} ranks are training")
        elif all(state.members[rank].barred for rank in state.carriers):
            self.close(f"{name_ranks(state.carriers)} did not come back: {state.members[min(state.carriers)].barred}.")

    def close(self, reason: str) -> None:
        while self._tickets:
            self._state.refuse(self._tickets.pop(), reason)
