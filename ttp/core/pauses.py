"""Pause, continue and stop. A stop is a pause and a checkpoint, so the job can go on if that cannot be written."""

from ttp.core.messages import Outcome
from ttp.core.schedule import Schedule
from ttp.core.state import JobState
from ttp.errors import Refused

_MAX_LIMIT_S = 10**7


class Pauses:
    def __init__(self, state: JobState, schedule: Schedule) -> None:
        self.pausing = False  # or paused
        self.until_s: float | None = None
        self._state, self._schedule = state, schedule
        self.limit_s = 0.0
        self._pause_tickets: list[int] = []
        self._stop_tickets: list[int] = []
        self._saved_by_s: float | None = None  # set while a stop waits for its checkpoint

    @property
    def deadline_s(self) -> float | None:
        return min((each for each in (self.until_s, self._saved_by_s) if each is not None), default=None)

    @property
    def wants_halt(self) -> bool:
        return self.pausing or self._state.stopping

    def pause(self, ticket: int, limit_s: float) -> None:
        if not 0 <= limit_s <= _MAX_LIMIT_S:
            raise Refused(f"a pause cannot last {limit_s:g} s. Give from 0, for no limit, to {_MAX_LIMIT_S} seconds.")
        self.pausing, self.limit_s, self.until_s = True, limit_s, None
        self._pause_tickets.append(ticket)

    def go_on(self, ticket: int) -> None:
        if not self.pausing:
            raise Refused("the job is not paused, so there is nothing to continue.")
        self._state.settle(ticket, self._end_pause("training continues"))

    def stop(self, ticket: int) -> None:
        self._state.stopping = True
        self._stop_tickets.append(ticket)

    def advance(self, halted_at: int | None) -> None:
        state = self._state
        if self.until_s is not None and state.now_s >= self.until_s:
            self._end_pause(f"the pause has lasted its {self.limit_s:g} s; training continues")
        if self._saved_by_s is not None and state.now_s >= self._saved_by_s:
            self._schedule.withdraw(self._on_saved)
            self._on_saved(state.step, f"nothing was saved within {state.policy.phase_timeout_s:g} s (phase_timeout).")
        if halted_at is None:
            return
        if self._pause_tickets or (self.pausing and self.limit_s and self.until_s is None):
            self.until_s = state.now_s + self.limit_s if self.limit_s else None
            text = f"paused at step {halted_at}" + f", for at most {self.limit_s:g} s" * bool(self.limit_s)
            state.notify(text)
            while self._pause_tickets:
                state.settle(self._pause_tickets.pop(), text)
        if state.stopping and self._saved_by_s is None:
            self._saved_by_s = state.now_s + state.policy.phase_timeout_s
            self._schedule.request(self._on_saved)

    def close(self, reason: str) -> None:
        """Training is over, or the job is."""
        state, outcome = self._state, self._state.outcome
        self.pausing, self.until_s, self._saved_by_s, state.stopping = False, None, None, False
        while self._pause_tickets:
            state.refuse(self._pause_tickets.pop(), reason)
        while self._stop_tickets:
            if outcome and outcome.saved_step is not None:
                state.settle(
                    self._stop_tickets.pop(), f"stopped, with step {outcome.saved_step} saved", outcome.saved_step
                )
            elif outcome and outcome.stopped:
                state.settle(self._stop_tickets.pop(), "stopped before training began")
            else:
                state.refuse(self._stop_tickets.pop(), reason)

    def _end_pause(self, text: str) -> str:
        self.pausing, self.until_s = False, None
        while self._pause_tickets:
            self._state.refuse(self._pause_tickets.pop(), "the job was told to continue before it had paused.")
        self._state.notify(text)
        return text

    def _on_saved(self, step: int, failure: str) -> None:
        state, self._saved_by_s = self._state, None
        if state.ended or not state.stopping:
            return
        if failure:
            state.stopping = False
            while self._stop_tickets:
                state.refuse(self._stop_tickets.pop(), f"{failure} The job has not stopped.")
        else:
            state.end(Outcome(saved_step=step, stopped=True))
