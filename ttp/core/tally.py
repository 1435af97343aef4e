"""Where the run's time has gone since training began, and how fast it has stepped."""

from dataclasses import dataclass, field, replace
from enum import StrEnum

from ttp.core.incident import IncidentReport
from ttp.core.messages import Summary
from ttp.core.strategies import PROOF

MAX_SAMPLES = 480
_TIMING_S, _TIMING_STEPS = 120, 20  # beyond both, older steps count for half


class Doing(StrEnum):
    NOTHING = "nothing"
    TRAINING = "training"
    PAUSED = "paused"
    RECOVERING = "recovering"
    PROVING = "proving"  # whether this step is one done again is known when the incident closes


class Loss(StrEnum):
    DETECTION = "detection"
    RECOVERY = "recovery"
    REDONE = "redone"
    SHRUNK = "shrunk"


@dataclass
class Tally:
    began_s: float | None = None
    first_step: int = 0
    incidents: int = 0
    elapsed_s: float = 0  # but for pauses
    paused_s: float = 0
    lost_s: dict[Loss, float] = field(default_factory=lambda: dict.fromkeys(Loss, 0.0))
    steps_run: int = 0  # those done again count again
    samples: list[tuple[float, int]] = field(default_factory=list)  # of that, by seconds since training began
    sample_s: float = 1.0
    timed: tuple[float, float] = (0, 0)  # seconds and steps, with no fault in between
    # As last observed:
    doing: Doing = Doing.NOTHING
    slowdown: float = 0  # the share of its speed that a shrunk job has lost
    step: int = 0
    counted_s: float = 0
    stepped_s: float | None = None

    @property
    def step_s(self) -> float:
        seconds, steps = self.timed
        return seconds / steps if steps else 0

    def age_s(self, now_s: float) -> float:
        return 0 if self.began_s is None else now_s - self.began_s

    def observe(self, now_s: float, doing: Doing, step: int, slowdown: float) -> None:
        if self.began_s is None:
            if doing not in (Doing.TRAINING, Doing.PROVING):
                return
            self.began_s, self.first_step, self.step, self.samples = now_s, step, step, [(0.0, 0)]
        self._count(now_s)
        if doing is not Doing.TRAINING or slowdown != self.slowdown:
            self.stepped_s = None
        if step > self.step:
            self.steps_run += step - self.step
            self._time(now_s, step - self.step)
            self.stepped_s = now_s if doing is Doing.TRAINING else None
            self._sample(now_s)
        self.doing, self.step, self.slowdown = doing, step, slowdown

    def settle(self, report: IncidentReport, now_s: float, unsaved_steps: int = 0) -> IncidentReport:
        """Adds the incident's cost to the tally, and to its report."""
        self._count(now_s)
        self.incidents += 1
        proof_s = report.phases_s.get(PROOF.name, 0)
        # Of the steps up to the end of the incident, one is new ground.
        steps = report.steps_redone - 1 if report.recovered else unsaved_steps
        undetected_s = self._lose(Loss.DETECTION, report.undetected_s)
        redone_s = self._lose(Loss.REDONE, proof_s + steps * self.step_s)
        lost_s = undetected_s + report.duration_s - proof_s + redone_s
        return replace(report, lost_s=lost_s, at_s=max(0.0, self.age_s(now_s) - report.duration_s))

    def summary(self, now_s: float, step: int) -> Summary | None:
        if self.began_s is None:
            return None
        self._count(now_s)
        return Summary(self.first_step, step, self.incidents, self.elapsed_s, sum(self.lost_s.values()), self.paused_s)

    def _count(self, now_s: float) -> None:
        seconds, self.counted_s = max(0.0, now_s - self.counted_s), now_s
        if self.doing is Doing.PAUSED:
            self.paused_s += seconds
        elif self.doing is not Doing.NOTHING:
            self.elapsed_s += seconds
        if self.doing is Doing.RECOVERING:
            self._lose(Loss.RECOVERY, seconds)
        elif self.doing is Doing.TRAINING and self.slowdown:
            self._lose(Loss.SHRUNK, seconds * self.slowdown)

    def _lose(self, reason: Loss, seconds: float) -> float:
        """Estimates may overlap, but no more can be lost than has passed."""
        seconds = max(0.0, min(seconds, self.elapsed_s - sum(self.lost_s.values())))
        self.lost_s[reason] += seconds
        return seconds

    def _time(self, now_s: float, steps: int) -> None:
        if self.stepped_s is not None:
            seconds, count = self.timed
            weight = 0.5 if seconds > _TIMING_S and count > _TIMING_STEPS else 1
            self.timed = weight * seconds + now_s - self.stepped_s, weight * count + steps

    def _sample(self, now_s: float) -> None:
        """Only as a step is heard of, so that slow steps do not look like stalls."""
        if self.age_s(now_s) - self.samples[-1][0] < 0.9 * self.sample_s:
            return
        self.samples.append((self.age_s(now_s), self.steps_run))
        if len(self.samples) > MAX_SAMPLES:
            self.samples = self.samples[::2]
            self.sample_s = self.samples[-1][0] / (len(self.samples) - 1)
