"""The job's state machine: membership, start and end. `recovery` handles each incident."""

from collections import Counter
from dataclasses import dataclass
from enum import StrEnum

from ttp.core.events import Answer, Command, Event, FromRank, Tick
from ttp.core.messages import (
    Action,
    Committed,
    Fault,
    Goodbye,
    Heartbeat,
    Hello,
    Lost,
    Outcome,
    Ready,
    Refusal,
    Reply,
    StopRequest,
    Welcome,
)
from ttp.core.recovery import Recovery
from ttp.core.replicas import build_layout, check_groups
from ttp.core.roster import Member, Status, refusal
from ttp.core.state import JobState
from ttp.core.strategies import Policy
from ttp.errors import UsageError


class Stage(StrEnum):
    STARTING = "starting"
    TRAINING = "training"
    RECOVERING = "recovering"
    ENDED = "ended"


@dataclass(frozen=True)
class Origin:
    """Where the job starts from."""

    step: int = 0
    checkpoint: str = ""


class Job:
    def __init__(self, world_size: int, policy: Policy, checkpoints: str = "", origin: Origin | None = None) -> None:
        self._origin = origin or Origin()
        self.state = JobState(policy, [Member() for _ in range(world_size)], checkpoints, step=self._origin.step)
        self._recovery: Recovery | None = None
        self._incidents = 0
        self._arrivals: Counter[Status] = Counter()

    @property
    def stage(self) -> Stage:
        if self.state.ended:
            return Stage.ENDED
        if not self.state.layout:
            return Stage.STARTING
        return Stage.RECOVERING if self._recovery else Stage.TRAINING

    @property
    def deadline_s(self) -> float | None:
        """When a `Tick` is due."""
        return self._recovery.deadline_s if self._recovery else None

    def handle(self, event: Event, now_s: float) -> list[Command]:
        self.state.now_s = now_s
        match event:
            case Hello():
                self._on_hello(event)
            case _ if self.state.ended:
                pass
            case FromRank() if self._is_current(event.rank, event.incarnation):
                self._on_message(event)
            case Lost():
                self._on_lost(event)
            case StopRequest() if self.stage is Stage.STARTING:
                self.state.end(Outcome(event.reason))
            case StopRequest():
                self._recover().on_request(event.reason)
            case Tick() if self._recovery:
                self._recovery.on_tick()
        if self._recovery and self._recovery.closed:
            self._recovery = None
        if self._arrivals[Status.FINISHED] == len(self.state.members) and not (self._recovery or self.state.ended):
            self.state.end(Outcome())
        return self.state.take_commands()

    def _is_current(self, rank: int, incarnation: int) -> bool:
        member = self.state.members[rank]
        return member.incarnation == incarnation and member.connected

    def _recover(self) -> Recovery:
        if self._recovery is None:
            self._incidents += 1
            self._recovery = Recovery(self.state, self._incidents)
        return self._recovery

    def _on_hello(self, hello: Hello) -> None:
        state = self.state
        reason = "the job has ended. Start it again to resume." if state.ended else refusal(hello, state.members)
        if reason:
            state.commands.append(Answer(Refusal(reason)))
            return
        member = state.members[hello.rank]
        member.status, member.host, member.pid = Status.JOINED, hello.host, hello.pid
        self._arrivals[Status.JOINED] += 1
        welcome = Welcome(
            member.incarnation,
            state.policy.heartbeat_s,
            replacement=member.declared is not None,
            step=self._origin.step,
            checkpoint="" if member.declared else self._origin.checkpoint,
            setup_record=member.declared.setup_record if member.declared else b"",
        )
        state.commands.append(Answer(welcome))
        self._check_start()

    def _on_message(self, event: FromRank) -> None:
        rank, member = event.rank, self.state.members[event.rank]
        fresh = event.generation == self.state.generation
        match event.message:
            case Ready() as ready if member.status is Status.JOINED:
                self._on_ready(rank, ready)
            case Heartbeat(step):
                self.state.step = max(self.state.step, step)
            case Fault() as fault if self.stage is Stage.STARTING:
                self.state.end(Outcome(f"rank {rank} raised {fault.summary}", fault.traceback))
            case Fault() as fault if member.status is Status.JOINED:
                self._recover().on_unfit(rank, fault)
            case Fault() as fault if fresh:
                self._recover().on_fault(rank, fault)
            case Reply() as reply if self._recovery:
                self._recovery.on_reply(rank, reply)
            case Committed() if fresh and self._recovery:
                self._recovery.on_committed(rank)
            case Goodbye() if member.status is Status.JOINED and self._recovery:
                self._recovery.on_unfit(rank, Fault(0, "SystemExit before its replacement had begun to train"))
            case Goodbye() if member.status is not Status.FINISHED:
                self._finish(member)
                if fresh and self._recovery:
                    self._recovery.on_committed(rank)

    def _on_ready(self, rank: int, ready: Ready) -> None:
        state, member = self.state, self.state.members[rank]
        if member.declared is not None:
            if ready.groups == member.declared.groups:
                member.status = Status.READY
                self._recover().on_arrival(rank)
            else:
                summary = "UsageError: its replacement declared other replica groups. Declare the same ones each time."
                self._recover().on_unfit(rank, Fault(0, summary))
            return
        member.status, member.declared = Status.READY, ready
        self._arrivals[Status.READY] += 1
        try:
            check_groups(rank, len(state.members), ready.groups)
            if self._arrivals[Status.READY] == len(state.members):
                state.layout = build_layout({r: m.declared.groups for r, m in enumerate(state.members) if m.declared})
                state.send(range(len(state.members)), state.new_order((Action.RESUME,), step=state.step))
        except UsageError as error:
            state.end(Outcome(str(error)))
        self._check_start()

    def _finish(self, member: Member) -> None:
        member.status = Status.FINISHED
        self._arrivals[Status.FINISHED] += 1
        self._check_start()

    def _check_start(self) -> None:
        """Ranks that wait for one that will never come would wait for ever."""
        if self.stage is not Stage.STARTING:
            return
        never_joined = self._arrivals[Status.GONE] and self._arrivals[Status.JOINED]
        if never_joined or (self._arrivals[Status.READY] and self._arrivals[Status.FINISHED]):
            rank = next(r for r, m in enumerate(self.state.members) if m.status in (Status.FINISHED, Status.GONE))
            self.state.end(Outcome(f"rank {rank} ended before training began. Every rank must reach the first step."))

    def _on_lost(self, lost: Lost) -> None:
        state = self.state
        if not 0 <= lost.rank < len(state.members):
            return
        member = state.members[lost.rank]
        if lost.incarnation != member.incarnation or member.status is Status.GONE:
            if self._recovery:
                self._recovery.on_details(lost)
        elif self.stage is not Stage.STARTING:
            self._recover().on_lost(lost)
        elif lost.clean and member.status is Status.EXPECTED:  # A script that does not use ttp.
            member.status = Status.GONE
            self._arrivals.update([Status.GONE, Status.FINISHED])
            self._check_start()
        else:
            state.end(Outcome(f"rank {lost.rank} {lost.cause}"))
