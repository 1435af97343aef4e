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
        self._out_of_step = False
        self._patient_until_s = 0.0

    def on_dropped(self, rank: int) -> None:
        self.dropped.pop(rank, None)
        self.dropped[rank] = self._state.members[rank].incarnation, self._state.now_s

    def on_return(self, rank: int) -> None:
        self._out_of_step = True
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

    def all_gone(self, silent_s: float) -> list[Lost]:
        """When no rank has been heard for this long. With their streams open and no spare node, it is only a pause."""
        state, policy = self._state, self._state.policy
        if silent_s < policy.silence_timeout_s:
            return []
        connected = state.connected()
        closed = all(rank in self._awaited or self.is_dropped(rank) for rank in connected)
        spare = state.nodes.spare(state.members, state.now_s) is not None
        if (closed and spare) or ((closed or spare) and silent_s >= policy.controller_timeout_s):
            return [Lost(rank, state.members[rank].incarnation, DISCONNECTED) for rank in connected]
        return []

    def give_up_on(self, rank: int) -> list[Lost]:
        return [Lost(rank, self.dropped.pop(rank)[0], DISCONNECTED)] if rank in self.dropped else []

    def is_dropped(self, rank: int) -> bool:
        return rank in self.dropped and self._stands(rank, self.dropped[rank][0])

    def all_are_back(self) -> bool:
        """True once, when the last rank has returned or been lost. Orders and answers may have gone astray."""
        if not self._out_of_step:
            return False
        while self._awaited:
            rank, incarnation = self._awaited.popitem()
            if self._stands(rank, incarnation):
                self._awaited[rank] = incarnation
                return False
        self._out_of_step = any(map(self.is_dropped, reversed(self.dropped)))
        return not self._out_of_step

    def _stands(self, rank: int, incarnation: int) -> bool:
        member = self._state.members[rank]
        return member.incarnation == incarnation and member.connected
