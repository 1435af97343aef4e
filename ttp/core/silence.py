"""Tells a frozen rank from a suspended job: time counts only while some rank can be heard."""

import math
from collections.abc import Sequence

from ttp.core.messages import PING_S
from ttp.core.state import JobState

_PAUSE_S = 0.5


class Silence:
    def __init__(self, state: JobState) -> None:
        self.held = False  # the job's clock stands still
        self.woke_s = 0.0  # from the last pause
        self._state = state
        self._late_s = 1.25 * state.policy.heartbeat_s
        self._grace_s = max(state.policy.heartbeat_s, PING_S) + 0.75 * state.policy.heartbeat_s
        self._heard_s: dict[int, float] = {}  # by rank, on the job's clock
        self._spoke_s: dict[int, float] = {}  # the same, for messages alone
        self.latest_s = 0.0
        self._suspended_s = self._suspended_before_s = 0.0  # in all; and when a rank was last heard

    def set_clock(self, real_s: float) -> None:
        now_s, limit_s = real_s - self._suspended_s, self.latest_s + self._grace_s
        if now_s > limit_s and not self._state.members.connected:
            limit_s = self._state.now_s + self._grace_s  # Only a gap between ticks can show a suspension.
        self.held = now_s > limit_s
        if self.held:
            limit_s = max(limit_s, self._state.now_s)
            self._suspended_s, now_s = real_s - limit_s, limit_s
        self._state.now_s = now_s

    def take_over(self, real_s: float, leaderless_s: float) -> None:
        """The job's clock goes on from where another controller's stood, and every rank has a fresh start."""
        timeout_s = self._state.policy.silence_timeout_s
        if leaderless_s > timeout_s:  # The network was down, and TCP is slow to find that it is back.
            self.woke_s = self._state.now_s + timeout_s
        self._suspended_s = self._suspended_before_s = real_s - self._state.now_s
        self.latest_s = self._state.now_s
        for rank in self._state.connected():
            self.hear(rank)

    def real(self, job_s: float) -> float:
        return job_s + self._suspended_s

    def hear(self, rank: int) -> None:
        self._spoke_s[rank] = self._state.now_s
        self.feel((rank,), 0)

    def feel(self, ranks: Sequence[int], age_s: float) -> None:
        if not ranks:
            return
        if self._suspended_s - self._suspended_before_s > _PAUSE_S:  # The others may wake a moment later.
            self.woke_s = max(self.woke_s, self._state.now_s)
        self._suspended_before_s = self._suspended_s
        heard_s, when_s = self._heard_s, self._state.now_s - age_s
        for rank in ranks:
            if not age_s or when_s > heard_s.get(rank, -1):
                heard_s[rank] = when_s
        if when_s > self.latest_s:
            self.latest_s = when_s
        self.held = False

    def pulsing(self, rank: int) -> bool:
        """Whether it has pinged since a heartbeat was due."""
        return self._heard_s[rank] - self._spoke_s[rank] > self._late_s

    def overdue(self) -> list[int]:
        """Those whose connections are worth a look."""
        return self._state.connected() if self.held else self._silent_for(self._late_s)

    def frozen(self) -> list[int]:
        state = self._state
        for rank in state.traced:
            self._heard_s[rank] = state.now_s
        silent = self._silent_for(state.policy.silence_timeout_s)
        # If all that train are silent, they may be training on beyond a partition.
        heard = (state.members.connected - {*silent}) if silent else ()
        return silent if any(rank not in state.carriers for rank in heard) else []

    def _silent_for(self, seconds: float) -> list[int]:
        since_s, members = self._state.now_s - seconds, self._state.members
        if self.woke_s > since_s or min(self._heard_s.values(), default=math.inf) > since_s:
            return []
        return sorted(
            rank for rank, heard_s in self._heard_s.items() if heard_s <= since_s and rank in members.connected
        )
