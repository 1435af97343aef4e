"""Tells a rank that has died from one that has only lost its stream, and will open another."""

from ttp.core.messages import DISCONNECTED, Lost
from ttp.core.silence import Silence
from ttp.core.state import JobState

RECONNECT_S = 1.0


class Presence:
    def __init__(self, state: JobState, silence: Silence) -> None:
        self.dropped: dict[int, tuple[int, float]] = {}  # by rank: the incarnation, and since when; oldest first
        self._state, self._silence = state, silence
        self._awaited = {rank: state.members[rank].incarnation for rank in state.connected()}  # by a new leader
        self._returned: set[int] = set()
        self._gathering = False  # a saver's latecomers, as each would have it start over
        self._patient_until_s = 0.0
        self._silent_s = 0.0  # since the last stream ended

    def on_dropped(self, rank: int) -> None:
        self._silent_s = 0
        self.dropped.pop(rank, None)
        self.dropped[rank] = self._state.members[rank].incarnation, self._state.now_s

    def on_return(self, rank: int) -> None:
        self._silent_s = 0
        self._returned.add(rank)
        self._gathering |= self._state.saving_only and rank not in self._awaited
        self._awaited.pop(rank, None)
        if self.dropped.pop(rank, None):  # What broke its stream may have broken the others'.
            self._patient_until_s = self._state.now_s + self._state.policy.silence_timeout_s / 2

    def dead(self, *, suspicious: bool) -> list[Lost]:
        """It takes a word from some other rank, as a fault in the controller's own network ends all streams at once.

        `suspicious` says that training has broken down, as it does when a rank dies.
        """
        silence, found = self._silence, []
        woke = silence.woke_s and silence.latest_s < silence.woke_s + self._state.policy.silence_timeout_s
        while self.dropped and not woke and silence.latest_s >= self._patient_until_s:
            rank, (_, since_s) = next(iter(self.dropped.items()))
            if silence.latest_s <= since_s + RECONNECT_S * (not suspicious):
                break
            found += self.give_up_on(rank)
        return found

    def on_tick(self) -> None:
        self._gathering = False

    def on_heard(self) -> None:
        self._silent_s = 0

    def all_gone(self) -> list[Lost]:
        """At each tick while no rank is heard. Unless all have hung up, they may be suspended, or training."""
        state, policy = self._state, self._state.policy
        silent_s = self._silent_s = self._silent_s + policy.heartbeat_s / 2
        spare = silent_s >= policy.quorum_timeout_s and state.nodes.spare(state.members, state.now_s)
        if not (spare or silent_s >= policy.controller_timeout_s) or not all(map(self.is_dropped, state.connected())):
            return []
        return [lost for rank in state.connected() for lost in self.give_up_on(rank)]

    @property
    def deserted(self) -> bool:
        """Some ranks have never come to this leader, and no other is heard. Going on could make two jobs of one."""
        state = self._state
        return self._silent_s >= state.policy.controller_timeout_s and (
            state.saving_only or all(rank in self._awaited or self.is_dropped(rank) for rank in state.members.connected)
        )

    def give_up_on(self, rank: int) -> list[Lost]:
        return [Lost(rank, self.dropped.pop(rank)[0], DISCONNECTED)] if rank in self.dropped else []

    def is_dropped(self, rank: int) -> bool:
        return rank in self.dropped and self._stands(rank, self.dropped[rank][0])

    def all_are_back(self) -> set[int]:
        """Once the last rank has returned or been lost: those whose orders and answers may have gone astray."""
        while self._returned and self._awaited:
            rank, incarnation = self._awaited.popitem()
            if self._stands(rank, incarnation):
                self._awaited[rank] = incarnation
                return set()
        if self._gathering or not self._returned or any(map(self.is_dropped, reversed(self.dropped))):
            return set()
        returned, self._returned = self._returned, set()
        return returned

    def _stands(self, rank: int, incarnation: int) -> bool:
        member = self._state.members[rank]
        return member.incarnation == incarnation and member.connected
