"""Turns heartbeats, and the lack of them, into faults."""

import math
from collections.abc import Set

from ttp.core.hangs import Hang, Hangs
from ttp.core.incident import Category, Error
from ttp.core.messages import Fault, Heartbeat, Lost
from ttp.core.silence import Silence
from ttp.core.state import JobState
from ttp.core.stragglers import Stragglers
from ttp.errors import FaultKind

Finding = Lost | Error


class Watch:
    def __init__(self, state: JobState) -> None:
        self.silence = Silence(state)
        self._state = state
        self._hangs = Hangs(state, self.silence.pulsing)
        self._stragglers = Stragglers(state)
        self._held_ticks = 0
        self._excused_s: dict[int, float] = {}

    @property
    def deadline_s(self) -> float | None:
        return self._hangs.deadline_s if self._hangs.generation == self._state.generation else None

    def excused(self, rank: int) -> bool:
        """Whether the rank is in a debugger, or in work that it has declared slow."""
        return rank in self._state.traced or self._excused_s.get(rank, 0) > self._state.now_s

    def on_heartbeat(self, rank: int, beat: Heartbeat, *, running: bool, repairing: Set[int] | None) -> list[Finding]:
        """`running` says that the ranks are in their scripts. In a repair or a reload, `repairing` are not done."""
        state = self._state
        if beat.excused_s or self.excused(rank):
            self._excused_s[rank] = state.now_s + beat.excused_s
        if beat.wait and beat.wait.limit_s and not beat.wait.peers:
            state.group_timeout_s = beat.wait.limit_s
        if not running and repairing is None:
            return []
        self._follow(repairing)
        self._hangs.excuse(max(self.silence.woke_s, min(state.now_s, self._excused_s.get(rank, 0))))
        self._stragglers.on_heartbeat(rank, beat)
        return self._blame(self._hangs.on_heartbeat(rank, beat))

    def on_tick(self, *, running: bool, repairing: Set[int] | None) -> list[Finding]:
        state = self._state
        if self.silence.held:
            self._held_ticks += 1  # and not seconds, as the controller may have been suspended too
            if self._held_ticks == math.ceil(2 * state.policy.silence_timeout_s / state.policy.heartbeat_s):
                state.notify("all ranks are silent, which counts as a pause; they go on when they get SIGCONT")
            return []
        self._held_ticks = 0
        if frozen := self.silence.frozen():
            silent_s = state.policy.silence_timeout_s
            cause = f"was frozen or cut off for {silent_s:g} s"
            return [
                Lost(rank, state.members[rank].incarnation, cause, category=Category.FROZEN, waited_s=silent_s)
                for rank in frozen
            ]
        if not running and repairing is None:
            self._hangs = Hangs(state, self.silence.pulsing)
            self._stragglers.restart_window()
            return []
        self._follow(repairing)
        self._hangs.excuse(self.silence.woke_s)
        excused_s = state.now_s if state.traced else max(self._excused_s.values(), default=0)
        self._hangs.excuse(min(state.now_s, excused_s))
        self._stragglers.on_tick()
        return self._blame(self._hangs.on_tick())

    def _follow(self, repairing: Set[int] | None) -> None:
        if self._hangs.generation != self._state.generation or self._hangs.repairing is not repairing:
            self._hangs = Hangs(self._state, self.silence.pulsing, repairing)
            self._stragglers.restart_window()

    def _blame(self, hang: Hang | None) -> list[Finding]:
        if hang is None:
            return []
        members = self._state.members
        if left := [rank for rank in hang.stuck if members[rank].finished]:
            text = f"rank {left[0]} ended its script while its peers waited for it"
            return [Error(None, Fault(self._state.step, text, kind=FaultKind.COMMUNICATION), raised=False)]
        if not hang.stuck:
            fault = Fault(self._state.step, hang.text, hang.details, kind=FaultKind.COMMUNICATION)
            return [Error(hang.odd, fault, raised=False)]
        return [
            Lost(
                rank,
                members[rank].incarnation,
                f"hung {where} while its peers waited {hang.waited_s:.1f} s",
                stack=stack,
                category=Category.HANG,
                waited_s=hang.waited_s,
            )
            for rank, (where, stack) in hang.stuck.items()
        ]
