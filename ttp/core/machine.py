"""The job's state machine. It hands each event to the part whose business it is."""

from collections.abc import Sequence
from enum import StrEnum

from ttp.core.admission import admit
from ttp.core.events import Asked, Command, Event, FromRank, Managed, Pulse, Send, Tick
from ttp.core.incident import Error
from ttp.core.messages import (
    DISCONNECTED,
    Action,
    Committed,
    Differing,
    Done,
    Evict,
    Fault,
    Goodbye,
    Heartbeat,
    Hello,
    Inexact,
    LauncherHello,
    Lost,
    Outcome,
    Promote,
    Ready,
    Reply,
    StopRequest,
    Traced,
)
from ttp.core.newcomers import set_up_result
from ttp.core.policy import Policy
from ttp.core.recovery import Recovery
from ttp.core.requests import JobStatus
from ttp.core.roster import Member, Status
from ttp.core.schedule import Schedule
from ttp.core.startup import Startup
from ttp.core.state import JobState
from ttp.core.status import describe
from ttp.core.steering import Steering
from ttp.core.strategies import SET_UP
from ttp.core.watch import Finding, Watch
from ttp.errors import FaultKind


class Stage(StrEnum):
    STARTING = "starting"
    TRAINING = "training"
    PAUSED = "paused"
    RECOVERING = "recovering"
    ENDED = "ended"


class Job:
    def __init__(self, world_size: int, policy: Policy, checkpoints: str = "", saved: Sequence[int] = ()) -> None:
        """The job starts from the last of the `saved` steps."""
        members = [Member() for _ in range(world_size)]
        self.state = state = JobState(policy, members, checkpoints, sorted(saved), step=max(saved, default=0))
        self._startup: Startup | None = Startup(state, self._recover)
        self._recovery: Recovery | None = None
        self._watch, self._schedule = Watch(state), Schedule(state)
        self._steering = Steering(state, self._schedule, self._recover)
        self._incidents = 0
        self._scan_s = 0.0

    @property
    def stage(self) -> Stage:
        if self.state.ended:
            return Stage.ENDED
        if self._startup:
            return Stage.STARTING
        if self._recovery:
            return Stage.RECOVERING
        return Stage.PAUSED if self._steering.paused else Stage.TRAINING

    def status(self) -> JobStatus:
        return describe(self.state, self.stage, self._incidents, self._recovery, self._steering)

    @property
    def deadline_s(self) -> float | None:
        """When a `Tick` is due."""
        if self.state.ended:
            return None
        silence = self._watch.silence
        due = [self._recovery.deadline_s if self._recovery else None]
        due += [self._watch.deadline_s] if self._running or self._repairing else []
        due += [self._schedule.deadline_s, self._steering.pauses.deadline_s] if self._training else []
        return min([self._scan_s, *(silence.real(each) for each in due if each is not None and not silence.held)])

    def overdue(self) -> list[int]:
        """Ranks for which a `Pulse` would be news."""
        return self._watch.silence.overdue()

    @property
    def _training(self) -> bool:
        return not (self._startup or self.state.ended) and (self._recovery is None or self._recovery.training)

    @property
    def _running(self) -> bool:
        held = self._schedule.holding_ranks or self._steering.halt.step is not None
        return bool(self._startup) or (self._training and not held)

    @property
    def _repairing(self) -> set[int] | None:
        return self._recovery.repairing if self._recovery else None

    def handle(self, event: Event, now_s: float) -> list[Command]:
        self._watch.silence.set_clock(now_s)
        match event:
            case Hello():
                self._on_hello(event)
            case Asked(ticket, request):
                self._steering.on_request(ticket, request, self._recovery)
            case _ if self.state.ended:
                pass
            case LauncherHello():
                self.state.spares = event.spares
            case Managed(attached):
                self.state.managed = attached
                if self._recovery and not attached:
                    self._recovery.on_manager_gone()
            case FromRank() if self._is_current(event.rank, event.incarnation):
                self._watch.silence.hear(event.rank)
                if self.state.is_newcomer(event.rank):
                    self._on_newcomers_message(event)
                else:
                    self._on_message(event)
            case FromRank() if self._is_understudy(event.rank, event.incarnation):
                self._on_understudys_message(event)
            case Pulse() if self._is_current(event.rank, event.incarnation):
                self._watch.silence.feel(event.rank, event.age_s)
            case Lost():
                self._on_lost(event)
            case Traced(ranks, traced):
                for rank in ranks:
                    if 0 <= rank < len(self.state.members):
                        self.state.members[rank].traced = traced
            case StopRequest():
                self._on_request(event)
            case Tick():
                self._scan_s = now_s + self.state.policy.heartbeat_s / 2
                self._act_on(self._watch.on_tick(running=self._running, repairing=self._repairing))
                if self._recovery and not self._recovery.closed:
                    self._recovery.on_tick(self._watch.excused)
        self._move_on()
        if outcome := self.state.outcome:
            for part in (self._schedule, self._steering):
                part.close(f"the job has ended{f': {outcome.failure}' * bool(outcome.failure)}.")
        commands = self.state.take_commands()
        for command in commands:
            if isinstance(command, Promote):  # The silence of the rank's last process is not this one's.
                self._watch.silence.hear(command.rank)
        # A rank that is let go may at once reach the step of a snapshot or a halt.
        return sorted(commands, key=lambda c: isinstance(c, Send) and Action.RESUME in c.order.actions)

    def _move_on(self) -> None:
        state, startup, recovery = self.state, self._startup, self._recovery
        if state.ended:
            return
        if recovery and not recovery.training:
            self._steering.advance(recovery, training=False)
        if startup and state.stopping:
            startup.outcome = startup.outcome or Outcome(
                "it was stopped on request" * bool(recovery), stopped=not recovery
            )
        if startup and startup.outcome:
            recovery.end_in_set_up(startup.outcome) if recovery else state.end(startup.outcome)
        elif startup and state.layout:
            self._startup = None
            if recovery:
                recovery.after_set_up(state.step)
            else:
                state.send(range(len(state.members)), state.resume_order(state.step))
        elif recovery and recovery.phase is SET_UP and not startup:
            self._startup = Startup(state, self._recover)
            self._startup.restart()
        if recovery and recovery.closed:
            self._recovery = None
        if not (self._recovery or state.ended) and all(
            m.finished or r in state.carriers for r, m in enumerate(state.members)
        ):
            if self._startup or not state.policy.checkpointing or state.step in (0, *state.saved):
                state.end(Outcome())
            else:
                self._recover().close_job()
        if self._training:
            self._steering.advance(self._recovery, training=True)
        if self._training:
            self._schedule.advance(self._steering.halt.step)

    def _is_current(self, rank: int, incarnation: int) -> bool:
        member = self.state.members[rank]
        return member.incarnation == incarnation and member.connected

    def _is_understudy(self, rank: int, incarnation: int) -> bool:
        return rank in self.state.understudies and self.state.understudies[rank].incarnation == incarnation

    def _recover(self) -> Recovery:
        if self._recovery is None or self._recovery.closed:
            self._incidents += 1
            self._recovery = Recovery(self.state, self._incidents)
        return self._recovery

    def _on_hello(self, hello: Hello) -> None:
        member = admit(self.state, hello, starting=self._startup is not None)
        if member and member is self.state.members[hello.rank]:
            self._watch.silence.hear(hello.rank)
        if member and self._startup:
            self._startup.on_hello()

    def _on_message(self, event: FromRank) -> None:
        state, rank, member = self.state, event.rank, self.state.members[event.rank]
        fresh = event.generation == state.generation
        match event.message:
            case StopRequest() as request:
                self._on_request(request)
            case Heartbeat() as beat:
                if fresh and self._training:
                    state.step = max(state.step, beat.step)
                    if self._recovery:
                        self._recovery.on_progress(rank, beat.step)
                self._act_on(
                    self._watch.on_heartbeat(rank, beat, running=fresh and self._running, repairing=self._repairing)
                )
            case Goodbye() | Ready() | Fault() if member.status is Status.JOINED and not self._startup:
                self._on_replacements_message(event)
            case Goodbye(step) if not member.finished:
                member.status, member.finished, state.step = Status.FINISHED, True, max(state.step, step)
                self._steering.on_end_of_training()
                if self._startup:
                    self._startup.on_goodbye()
                elif fresh and self._recovery:
                    self._recovery.on_committed(rank, Committed(step))
            case _ if self._startup:
                self._on_set_up_message(self._startup, event)
            case Fault() as fault:
                self._on_fault(event, fault)
            case Reply() as reply:
                if self._steering.halt.on_reply(rank, reply):
                    if self._recovery:  # A paused job commits no step, and this is all the proof that it can give.
                        self._recovery.on_committed(rank, Committed(state.step))
                elif differing := self._schedule.on_reply(rank, reply):
                    self._recover().on_error(Error(None, differing))
                elif self._recovery:
                    self._recovery.on_reply(rank, reply)
            case Committed() as committed if fresh and self._recovery:
                self._recovery.on_committed(rank, committed)
            case Inexact(reason) if reason not in state.inexact_while_shrunk:
                state.inexact_while_shrunk.append(reason)
                state.notify(f"NOT EXACT: {reason}")
            case Differing():
                state.stop_comparing()
            case Done(step) if fresh:
                member.done, state.step = True, step
                self._steering.on_end_of_training()
                self._schedule.on_done(rank, step)

    def _on_set_up_message(self, startup: Startup, event: FromRank) -> None:
        joining = self.state.members[event.rank].status is Status.JOINED
        match event.message:
            case Ready() as ready if joining and event.generation == self.state.generation:
                startup.on_ready(event.rank, ready)
            case Fault() as fault:
                startup.on_fault(event.rank, fault)
            case Reply() as reply:
                startup.on_reply(event.rank, reply)

    def _on_replacements_message(self, event: FromRank) -> None:
        match set_up_result(self.state.members[event.rank], event):
            case Lost() as lost:
                self._on_lost(lost)
            case Fault() as fault:
                self._recover().on_unfit(event.rank, fault)
            case Ready():
                self._recover().on_arrival(event.rank)

    def _on_newcomers_message(self, event: FromRank) -> None:
        state, rank = self.state, event.rank
        match set_up_result(state.members[rank], event):
            case Lost() as lost:
                self._on_lost(lost)
            case Fault() as fault:
                state.bar(rank, f"its new process raised {fault.summary}")
                state.notify(f"rank {rank} cannot come back, as {state.members[rank].barred}", fault.traceback)
                if self._recovery:
                    self._recovery.reconsider()
            case Ready() if self._recovery:
                self._recovery.on_arrival(rank)

    def _on_understudys_message(self, event: FromRank) -> None:
        match set_up_result(self.state.understudies[event.rank], event):
            case Lost() as lost:
                self._on_lost(lost)
            case Fault() as fault:
                self._steering.drains.on_understudy_lost(
                    event.rank, f"raised {fault.summary}", fault.traceback, unfit=True
                )

    def _on_fault(self, event: FromRank, fault: Fault) -> None:
        rank, behind = event.rank, self.state.generation - event.generation
        if fault.kind is FaultKind.DEVICE_LOST:
            self._on_lost(Lost(rank, event.incarnation, f"raised {fault.summary}", stack=fault.traceback))
        elif behind == 0 or (behind == 1 and not self._training):
            self._recover().on_error(Error(rank, fault))

    def _on_request(self, request: StopRequest) -> None:
        state = self.state
        state.signal = state.signal or request.signal
        if self._startup:
            self._startup.outcome = Outcome(request.reason)
        elif self._training and state.step in state.saved and all(state.members[rank].done for rank in state.active()):
            state.end(Outcome(request.reason, saved_step=state.step))  # There is nothing more to save.
        else:
            self._recover().on_request(request)

    def _act_on(self, findings: list[Finding]) -> None:
        for finding in findings:
            if self.state.ended or (self._startup and self._startup.outcome):
                return
            if isinstance(finding, Lost):
                self._on_lost(finding)
            elif self._startup:
                self._startup.outcome = Outcome(str(finding), finding.fault.traceback)
            else:
                self._recover().on_error(finding)

    def _on_lost(self, lost: Lost) -> None:
        state = self.state
        if not 0 <= lost.rank < len(state.members):
            return
        member = state.members[lost.rank]
        if self._is_understudy(lost.rank, lost.incarnation):
            self._steering.drains.on_understudy_lost(lost.rank, lost.cause, lost.stack)
        elif lost.rank in state.retiring and state.retiring[lost.rank].incarnation == lost.incarnation:
            state.commands.append(Evict(lost.rank, state.retiring.pop(lost.rank).incarnation))
        elif lost.incarnation != member.incarnation or member.status is Status.GONE:
            if self._recovery:
                self._recovery.incident.add_details(lost)
        elif state.is_newcomer(lost.rank):
            state.lose_newcomer(lost.rank)
            state.notify(f"the new process for rank {lost.rank} {lost.cause}", lost.stack)
            if self._recovery:
                self._recovery.reconsider()
        elif self._startup:
            self._startup.on_lost(lost)
        elif member.done and member.launched and lost.cause == DISCONNECTED and self._training:
            pass  # Its launcher will say whether the script ended with `os._exit(0)`.
        else:
            member.finished |= member.done and lost.exit_code == 0
            if member.finished and self._training:  # Its work is complete, so this is no failure.
                state.give_up_on(lost.rank)
                if self._recovery:
                    self._recovery.on_committed(lost.rank, Committed(state.step))
            else:
                self._recover().on_lost(lost)
