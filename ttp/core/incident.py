"""One incident: from the first fault until a step commits again or the job ends."""

from collections import Counter
from dataclasses import dataclass, field

from ttp.core.messages import Fault, Lost


@dataclass(frozen=True)
class IncidentReport:
    number: int
    ranks: tuple[int, ...]
    cause: str
    strategy: str  # empty if none worked
    recovered: bool
    step: int | None
    steps_redone: int
    duration_s: float
    phases_s: dict[str, float]
    inexact: str = ""
    traceback: str = ""

    def line(self) -> str:
        seconds = f"{self.duration_s:.3f} s"
        if self.recovered:
            redone = f"{self.steps_redone} step{'' if self.steps_redone == 1 else 's'} redone"
            result = f"{self.strategy} took {seconds}, resumed at step {self.step}, {redone}"
        elif self.strategy:
            result = f"{self.strategy} took {seconds}, step {self.step} saved"
        else:
            result = f"nothing recovered or saved after {seconds}"
        return f"incident {self.number}: {self.cause}; {result}" + (f"; NOT EXACT: {self.inexact}" * bool(self.inexact))


@dataclass
class Incident:
    number: int
    started_s: float
    losses: dict[tuple[int, int], Lost] = field(default_factory=dict)  # by rank and incarnation
    error: tuple[int, Fault] | None = None  # the latest that no loss explains
    suspect: tuple[int, Fault] | None = None  # may yet prove to be the echo of a loss
    request: str = ""
    save_error: str = ""
    failures: Counter[str] = field(default_factory=Counter)
    deaths: Counter[int] = field(default_factory=Counter)
    phases_s: dict[str, float] = field(default_factory=dict)
    strategy: str = ""
    replaced: bool = False
    step: int | None = None
    reached: int = 0
    inexact: str = ""

    def cause(self) -> str:
        causes = [f"rank {lost.rank} {lost.cause}" for lost in self.losses.values()]
        if len(causes) > 4:
            causes[3:] = [f"{len(causes) - 3} more losses"]
        if self.error:
            causes.append(f"rank {self.error[0]} raised {self.error[1].summary}")
        if self.request:
            causes.append(self.request)
        return ", ".join(dict.fromkeys(causes))

    def report(self, now_s: float, strategy: str, *, recovered: bool) -> IncidentReport:
        ranks = {rank for rank, _ in self.losses} | ({self.error[0]} if self.error else set())
        return IncidentReport(
            number=self.number,
            ranks=tuple(sorted(ranks)),
            cause=self.cause(),
            strategy=strategy,
            recovered=recovered,
            step=self.step if strategy else None,
            steps_redone=max(0, self.reached - (self.step or 0)) if recovered else 0,
            duration_s=now_s - self.started_s,
            phases_s=dict(self.phases_s),
            inexact=self.inexact if strategy else "",
            traceback=self.error[1].traceback if self.error else "",
        )
