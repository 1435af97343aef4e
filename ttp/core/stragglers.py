"""Names the rank whose own work is persistently slow. Time spent waiting for peers does not count."""

import statistics
from collections import Counter

from ttp.core.messages import Heartbeat
from ttp.core.state import JobState

_WINDOW_HEARTBEATS = 5
_WINDOW_STEPS = 3
_WINDOWS = 3  # in a row
_RATIO = 1.5
_SHARE_OF_STEP = 0.1  # a smaller excess costs too little to mention


class Stragglers:
    def __init__(self, state: JobState) -> None:
        self._state = state
        self._latest: dict[int, Heartbeat] = {}
        self._at_start: dict[int, Heartbeat] = {}
        self._started_s = state.now_s
        self._slow_windows: Counter[int] = Counter()
        self._named: set[int] = set()

    def on_heartbeat(self, rank: int, beat: Heartbeat) -> None:
        self._latest[rank] = beat
        self._at_start.setdefault(rank, beat)

    def restart_window(self) -> None:
        self._at_start, self._started_s = {}, self._state.now_s

    def on_tick(self) -> None:
        state = self._state
        elapsed_s, ranks = state.now_s - self._started_s, len(state.members)
        if state.carriers:  # Carriers are slow for a good reason.
            self.restart_window()
        if ranks < 2 or len(self._at_start) < ranks or elapsed_s < _WINDOW_HEARTBEATS * state.policy.heartbeat_s:
            return
        steps = {rank: self._latest[rank].work_steps - first.work_steps for rank, first in self._at_start.items()}
        if min(steps.values()) < _WINDOW_STEPS:
            return
        work_s = {
            rank: (self._latest[rank].work_s - first.work_s) / steps[rank] for rank, first in self._at_start.items()
        }
        usual_s = statistics.median_low(work_s.values())
        limit_s = max(_RATIO * usual_s, usual_s + _SHARE_OF_STEP * elapsed_s / max(steps.values()))
        self._slow_windows = Counter({rank: self._slow_windows[rank] + 1 for rank in work_s if work_s[rank] > limit_s})
        self._named &= {rank for rank in work_s if work_s[rank] > (usual_s + limit_s) / 2}
        for rank, windows in sorted(self._slow_windows.items()):
            if windows >= _WINDOWS and rank not in self._named:
                self._named.add(rank)
                state.stragglers.add(rank)
                state.notify(
                    f"straggler: rank {rank} on {state.members[rank].host} is slow, not stuck. Its own work takes "
                    f"{work_s[rank] * 1000:.1f} ms a step, against {usual_s * 1000:.1f} ms for the median rank"
                )
        self._at_start, self._started_s = dict(self._latest), state.now_s
