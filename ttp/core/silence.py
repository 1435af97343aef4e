"""Tells a frozen rank from a suspended job: time counts only while some rank can be heard."""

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
        self._latest_s = 0.0
        self._suspended_s = self._suspended_before_s = 0.0  # in all; and when a rank was last heard

    def set_clock(self, real_s: float) -> None:
        now_s, limit_s = real_s - self._suspended_s, self._latest_s + self._grace_s
        if now_s > limit_s and not any(member.connected for member in self._state.members):
            limit_s = self._state.now_s + self._grace_s  # Only a gap between ticks can show a suspension.
        self.held = now_s > limit_s
        if self.held:
            limit_s = max(limit_s, self._state.now_s)
            self._suspended_s, now_s = real_s - limit_s, limit_s
        self._state.now_s = now_s

    def real(self, job_s: float) -> float:
        return job_s + self._suspended_s

    def hear(self, rank: int) -> None:
        self._spoke_s[rank] = self._state.now_s
        self.feel(rank, 0)

    def feel(self, rank: int, age_s: float) -> None:
        if self._suspended_s - self._suspended_before_s > _PAUSE_S:  # The others may wake a moment later.
            self.woke_s = self._state.now_s
        self._suspended_before_s = self._suspended_s
        self._heard_s[rank] = max(self._state.now_s - age_s, self._heard_s.get(rank, 0))
        self._latest_s = max(self._latest_s, self._heard_s[rank])
        self.held = False

    def seconds(self, rank: int) -> float:
        return self._state.now_s - max(self._heard_s[rank], self.woke_s)

    def pulsing(self, rank: int) -> bool:
        """Whether it has pinged since a heartbeat was due."""
        return self._heard_s[rank] - self._spoke_s[rank] > self._late_s

    def overdue(self) -> list[int]:
        """Those whose connections are worth a look."""
        return [rank for rank in self._state.connected() if self.held or self.seconds(rank) > self._late_s]

    def frozen(self) -> list[int]:
        state, connected = self._state, self._state.connected()
        for rank in connected:
            if state.members[rank].traced:
                self._heard_s[rank] = state.now_s
        silent = [rank for rank in connected if self.seconds(rank) >= state.policy.silence_timeout_s]
        return silent if len(silent) < len(connected) else []
