"""Asks for the replacements of an incident, and says how long to wait for them."""

from collections.abc import Iterable

from ttp.core.incident import Incident
from ttp.core.ladder import Ladder
from ttp.core.messages import Lost
from ttp.core.state import JobState
from ttp.core.strategies import RELOAD, REPLACE, SHRINK


class Arrivals:
    def __init__(self, state: JobState, incident: Incident) -> None:
        self._state, self._incident = state, incident
        self._since_s: float | None = None
        self._told = ""

    @property
    def timed_out(self) -> bool:
        return (
            self._since_s is not None and self._state.now_s >= self._since_s + self._state.policy.replacement_timeout_s
        )

    def ask(self, lost: Lost) -> None:
        """At once, so that its set-up overlaps the stop."""
        state, allowed = self._state, self._state.policy.strategies
        wanted = REPLACE.name in allowed or (RELOAD.name in allowed and SHRINK.name not in allowed)
        if lost.rank in self._incident.were_carried:
            state.lose_newcomer(lost.rank)
        elif wanted and not self._incident.hopeless:
            state.ask_for(lost.rank, lost.cause)
        else:
            state.give_up_on(lost.rank)

    def start_again(self) -> None:
        self._since_s = None

    def deadline_s(self, awaited: Iterable[int]) -> float:
        """First the time to think of shrinking, and then the time to give up."""
        state, policy, incident = self._state, self._state.policy, self._incident
        self._since_s = state.now_s if self._since_s is None else self._since_s
        patience_s = policy.replacement_timeout_s
        if SHRINK.name in policy.strategies and not incident.waited and incident.preferred != REPLACE.name:
            coming = all(state.members[rank].on_its_way for rank in awaited)
            patience_s = min(patience_s, policy.shrink_after_s * coming)
        return self._since_s + patience_s

    def say_why_not_shrunk(self, ladder: Ladder) -> None:
        if ladder.impatient and (obstacle := ladder.obstacle()) and obstacle != self._told:
            self._told = obstacle
            self._state.notify(f"the job is not shrunk, as {obstacle}")
