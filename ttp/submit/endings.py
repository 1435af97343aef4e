"""What a task's exit code means: for the job, and for whether to start it again."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from ttp.core.messages import REQUEUE_EXIT_CODE

RETRY_EXIT_CODE = 3  # The task has failed by itself, and the job may go on.
FAILED_EXIT_CODE = 4  # The job has. Python's own 1 and 2 may come from one broken node.
MAX_IDLE_ATTEMPTS = 5
_FALSE_START_S, _FALSE_STARTS = 30, 3


@dataclass(frozen=True)
class Verdict:
    again: bool
    text: str = ""


class Restarts:
    """Being preempted costs a task nothing."""

    def __init__(self, limit: int) -> None:
        self._left = limit
        self._false_starts: Counter[str] = Counter()

    def judge(self, name: str, code: int | None, lasted_s: float) -> Verdict:
        """`code` is None for a task that was lost."""
        if code in (0, FAILED_EXIT_CODE):
            return Verdict(False)
        if code == REQUEUE_EXIT_CODE:
            return Verdict(True, f"{name} had notice; starting it again")
        self._false_starts[name] = (self._false_starts[name] + 1) * (code is not None and lasted_s < _FALSE_START_S)
        if self._false_starts[name] >= _FALSE_STARTS:
            return Verdict(False, f"{name} is not started again, as it has failed at once {_FALSE_STARTS} times")
        if not self._left:
            return Verdict(False, f"{name} is not started again, as --max-replacements is spent")
        self._left -= 1
        return Verdict(True, f"starting {name} again")


class Results:
    """A node that does not see the run directory takes its own failure for the job's, so one alone is not believed."""

    def __init__(self, memory_s: float) -> None:
        self._memory_s, self._finished, self._failures_s = memory_s, False, list[float]()

    def add(self, code: int | None, now_s: float) -> None:
        self._finished |= code == 0
        self._failures_s += [now_s] * (code == FAILED_EXIT_CODE)

    def of_job(self, running: int, now_s: float) -> int | None:
        failures = sum(now_s - when_s <= self._memory_s for when_s in self._failures_s)
        return int(bool(failures)) if self._finished or failures > running else None


def is_going_nowhere(first_steps: Sequence[int], saved_step: int) -> bool:
    """Given the step at which each attempt began. Such a job would be requeued for ever."""
    return sum(step >= saved_step for step in first_steps) >= MAX_IDLE_ATTEMPTS
