"""One incident: from the first fault until a step commits again or the job ends."""

from collections import Counter
from dataclasses import dataclass, field
from enum import StrEnum
from signal import SIGABRT

from ttp.core.messages import DISCONNECTED, Checksums, Fault, Lost, Received
from ttp.core.words import name_ranks, name_size
from ttp.errors import FaultKind

_SLOW_RESTORE_S = 2


class Category(StrEnum):
    """With the kinds of error, all that an incident is put down to. The first that applies counts."""

    NODE = "node-lost"
    FROZEN = "frozen"
    HANG = "hang"
    PROCESS = "process-lost"
    REQUEST = "request"  # to stop, as by a signal
    PLANNED = "planned"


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
    kind: str = ""  # of the error, if there was one
    skipped: bool = False
    redone_at_least: bool = False
    training_ranks: int = 0  # afterwards
    world_size: int = 0
    time: float = 0  # of its end, in seconds since 1970; the core has no such clock, and leaves it to the controller
    transferred: int = 0  # bytes of state, from rank to rank
    transfer_rate: float = 0  # bytes a second, of the slowest transfer
    route: str = ""  # of that one
    category: str = ""  # a `Category` or a `FaultKind`
    undetected_s: float = 0  # for which ranks had waited before it began
    lost_s: float = 0  # of training, with that wait and the steps that were redone
    at_s: float = 0  # when it began, in seconds since the run's training did

    def timeline(self) -> dict[str, float]:
        """Seconds by phase, in order. A phase that came again stands once."""
        return ({"undetected": self.undetected_s} if self.undetected_s else {}) | self.phases_s

    def line(self) -> str:
        seconds = f"{self.duration_s:.3f} s"
        if self.recovered:
            redone = f"{self.steps_redone} step{'' if self.steps_redone == 1 else 's'} redone"
            if self.redone_at_least:
                redone = f"{self.steps_redone} or more steps redone"
            shrunk = f" on {self.training_ranks} of {self.world_size} ranks" * (self.training_ranks < self.world_size)
            result = f"{self.strategy} took {seconds}, resumed at step {self.step}{shrunk}, {redone}"
            result += ", its update skipped" * self.skipped
            if self.route and self.phases_s.get("restore", 0) >= _SLOW_RESTORE_S:
                result += f"; {name_size(self.transferred)} moved, at {name_size(self.transfer_rate)}/s {self.route}"
        elif self.strategy:
            result = f"{self.strategy} took {seconds}, step {self.step} saved"
        else:
            result = f"nothing recovered or saved after {seconds}"
        return f"incident {self.number}: {self.cause}; {result}" + (f"; NOT EXACT: {self.inexact}" * bool(self.inexact))


@dataclass(frozen=True)
class Error:
    rank: int | None  # None if no rank is to blame
    fault: Fault
    raised: bool = True  # or else the controller found it, and the summary tells it all

    @property
    def may_be_echo(self) -> bool:
        return self.raised and self.fault.kind is FaultKind.COMMUNICATION

    def __str__(self) -> str:
        return (
            f"rank {self.rank} raised {self.fault.summary}"
            if self.raised and self.rank is not None
            else self.fault.summary
        )


@dataclass
class Move:
    """A reason to stop the ranks that is no fault."""

    cause: str
    ranks: frozenset[int] = frozenset()  # to drain
    shrink: bool = False  # so they get no new processes
    attempts: int = 0
    failure: str = ""
    open_to_choice: bool = False


@dataclass
class Incident:
    number: int
    started_s: float
    world_size: int
    were_carried: frozenset[int]
    move: Move | None = None
    condemned: dict[tuple[int, int], str] = field(default_factory=dict)  # processes that the manager found faulty
    reported: set[tuple[int, int, str]] = field(default_factory=set)  # by the manager: rank, incarnation and kind
    preferred: str = ""  # the strategy that was chosen from outside, for this round
    waited: bool = False  # for replacements, as long as is worth while if the job can shrink
    dead_end: str = ""  # why some rank will get no new process
    losses: dict[tuple[int, int], Lost] = field(default_factory=dict)  # by rank and incarnation
    error: Error | None = None  # the latest that no loss explains
    suspect: Error | None = None  # may yet prove to be the echo of a loss
    findings: list[str] = field(default_factory=list)
    ballots: dict[int, tuple[Checksums, ...]] = field(default_factory=dict)  # of this round, by rank
    outvoted: set[int] = field(default_factory=set)
    left_behind: set[int] = field(default_factory=set)  # stood by when the others last resumed
    moved: set[int] = field(default_factory=set)  # drained, or back
    request: str = ""
    hopeless: str = ""  # why training cannot go on, whatever state is left
    distrust: str = ""  # why no rank's live state may be used, until all have reloaded
    written: int | None = None  # the step that this incident has saved
    save_error: str = ""
    failures: Counter[str] = field(default_factory=Counter)
    deaths: Counter[int] = field(default_factory=Counter)
    left: set[tuple[int, int]] = field(default_factory=set)  # processes that could not train on
    unexplained_mismatches: int = 0
    bad_saves: int = 0
    spoilt: set[tuple[int, int]] = field(default_factory=set)  # snapshots in memory that failed: steps and generations
    suspect_snapshot: tuple[int, int] | None = None  # is spoilt if `suspect` proves to be no echo
    newly_unshared: bool = False  # in this round, which explains a mismatch
    non_finite: Counter[int] = field(default_factory=Counter)  # by step
    cut_calls: str = ""  # the collectives that the survivors were in
    code_skipped: bool = False  # the error came outside a step, and a new process will not go back there
    cut_by_rigidity: bool = False  # in this round
    evicted: bool = False  # a live rank, in case the error sticks to its process
    phases_s: dict[str, float] = field(default_factory=dict)
    strategy: str = ""  # being tried
    replaced: bool = False
    reloaded: bool = False
    skipped: bool = False
    step: int | None = None
    reached: int = 0
    reached_unknown: bool = False  # all ranks were lost, and the last heartbeat may be behind
    inexact: str = ""
    lost_nodes: set[str] = field(default_factory=set)
    transferred: int = 0
    slowest: Received | None = None
    undetected_s: float = 0

    def note_wait(self, seconds: float, now_s: float) -> None:
        """One that has lasted until now."""
        self.undetected_s = max(self.undetected_s, seconds - (now_s - self.started_s))

    def note_transfer(self, received: Received) -> None:
        self.transferred += received.size
        if self.slowest is None or received.seconds > self.slowest.seconds:
            self.slowest = received

    @property
    def faultless(self) -> bool:
        return self.move is not None and not (self.losses or self.error or self.suspect or self.condemned)

    def note_loss(self, lost: Lost, max_repeats: int) -> None:
        self.losses[lost.rank, lost.incarnation] = lost
        self.deaths[lost.rank] += 1
        if self.deaths[lost.rank] >= max_repeats:
            self.give_up(f"rank {lost.rank} was lost {self.deaths[lost.rank]} times in a row")

    def add_details(self, lost: Lost) -> None:
        """The launcher knows how a process ended, but the closed connection is often seen first."""
        known = self.losses.get((lost.rank, lost.incarnation))
        if known and known.cause == DISCONNECTED:
            self.losses[lost.rank, lost.incarnation] = lost

    def give_up(self, reason: str) -> None:
        self.hopeless = self.hopeless or reason

    def cause(self) -> str:
        causes = [f"node {name} was lost" for name in sorted(self.lost_nodes)]
        causes += [f"rank {lost.rank} {lost.cause}" for lost in self.losses.values()]
        causes += [f"rank {key[0]} {cause}" for key, cause in self.condemned.items() if key not in self.losses]
        if len(causes) > 4:
            causes[3:] = [f"{len(causes) - 3} more losses"]
        if self.error and not (self.outvoted and self.error.fault.kind is FaultKind.MISMATCH):
            causes.append(str(self.error))
        if self.cut_calls and not self.findings and any(lost.exit_code == -SIGABRT for lost in self.losses.values()):
            causes.append(f"which gloo raises when a collective is skipped or mismatched: {self.cut_calls}")
        if self.outvoted:
            causes.append(f"{name_ranks(self.outvoted)} held corrupt state, by the other replicas' checksums")
        return ", ".join(
            dict.fromkeys(filter(None, [self.move.cause if self.move else "", *causes, *self.findings, self.request]))
        )

    def category(self) -> str:
        found = {lost.category or Category.PROCESS for lost in self.losses.values()}
        found |= {Category.NODE for _ in self.lost_nodes} | {Category.PROCESS for _ in self.condemned}
        if found:
            return next((each for each in Category if each in found), Category.PROCESS)
        if self.error or self.outvoted:
            return self.error.fault.kind if self.error else FaultKind.MISMATCH
        return Category.REQUEST if self.request else Category.PLANNED if self.move else FaultKind.OTHER

    def report(self, now_s: float, strategy: str, *, training_ranks: int) -> IncidentReport:
        recovered = training_ranks > 0
        ranks = {rank for rank, _ in (*self.losses, *self.condemned)} | self.outvoted | self.moved
        if self.error and self.error.rank is not None:
            ranks.add(self.error.rank)
        stacks = [self.error.fault.traceback if self.error else "", *(lost.stack for lost in self.losses.values())]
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
            traceback=next(filter(None, stacks), ""),
            kind=self.error.fault.kind if self.error else "",
            skipped=self.skipped,
            redone_at_least=self.reached_unknown,
            training_ranks=training_ranks,
            world_size=self.world_size,
            transferred=self.transferred,
            transfer_rate=self.slowest.size / max(self.slowest.seconds, 1e-9) if self.slowest else 0,
            route=self.slowest.route if self.slowest else "",
            category=self.category(),
            undetected_s=self.undetected_s,
        )
