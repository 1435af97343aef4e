"""The job's state machine. It hands each event to the part whose business it is."""

from collections.abc import Sequence
from enum import StrEnum
from typing import Self

from ttp.core.admission import admit, recognise, welcome
from ttp.core.events import Asked, Command, Dropped, Event, FromNode, FromRank, Managed, Pulse, Send, Tick
from ttp.core.incident import Error
from ttp.core.launchers import Launchers
from ttp.core.ledger import Situation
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
    NodeMessage,
    NodeReady,
    Outcome,
    Promote,
    Ready,
    Reply,
    StopRequest,
    Traced,
)
from ttp.core.newcomers import set_up_result
from ttp.core.policy import Policy
from ttp.core.presence import Presence
from ttp.core.recovery import Recovery
from ttp.core.requests import JobStatus
from ttp.core.roster import Member, Roster, Status
from ttp.core.schedule import Schedule
from ttp.core.startup import Startup
from ttp.core.state import JobState
from ttp.core.status import describe
from ttp.core.steering import Steering
from ttp.core.strategies import ADVANCE, PROOF, SET_UP, STOP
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
        members = Roster(Member() for _ in range(world_size))
        self._assemble(JobState(policy, members, checkpoints, sorted(saved), step=max(saved, default=0)), Situation())

    def _assemble(self, state: JobState, situation: Situation) -> None:
        self.state, self._incidents = state, situation.incidents
        self._startup = Startup(state, self._recover) if situation.starting else None
        self._recovery = Recovery(state, self._incidents, situation.recovery) if situation.recovery else None
        self._watch, self._schedule, self._launchers = Watch(state), Schedule(state), Launchers(state)
        self._steering = Steering(state, self._schedule, self._recover)
        self._presence = Presence(state, self._watch.silence)
        self.stirred = False  # the last event may have brought `deadline_s` forward
        self._scan_s = 0.0
        self._unfinished = 0  # a rank that was, when last looked at

    @classmethod
    def take_over(cls, state: JobState, situation: Situation, now_s: float, leaderless_s: float) -> Self:
        job = cls.__new__(cls)
        job._assemble(state, situation)
        pauses = job._steering.pauses
        pauses.pausing, pauses.limit_s = situation.pausing, situation.pause_limit_s
        pauses.until_s, job._schedule.last_s = situation.pause_until_s, situation.last_checkpoint_s
        job._watch.silence.take_over(now_s, leaderless_s)
        if state.outcome:
            state.commands.append(state.outcome)
            return job
        for rank in list(state.understudies):  # Whoever asked for the drain has lost its call.
            state.dismiss_understudy(rank)
        if job._startup:
            job._startup.recount()
        elif job._recovery:
            job._recovery.incident.written = None if state.saving_only else job._recovery.incident.written
        if state.saving_only:
            job._on_request(StopRequest("this side has no majority of the controllers, so it may only save"))
        if job._recovery and not job._startup:
            job._recovery.start_over()
        return job

    def situation(self) -> Situation:
        pauses, recovery = self._steering.pauses, self._recovery
        return Situation(
            self._startup is not None,
            self._incidents,
            recovery.progress() if recovery and not recovery.closed else None,
            pauses.pausing,
            pauses.limit_s,
            pauses.until_s,
            self._schedule.last_s,
        )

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
        state, recovery = self.state, self._recovery
        step, hang_s, phase = state.step, self._watch.deadline_s, recovery and recovery.phase
        self._take(event)
        # Most events are signs of life, or one of many answers in a phase, and give the other parts nothing to do.
        kind = type(event.message if isinstance(event, FromRank | FromNode) else event)
        routine = kind in (Pulse, Heartbeat, Committed) or (kind is Reply and phase is not None and phase is not PROOF)
        unmoved = self._recovery is recovery and (not recovery or (recovery.phase is phase and not recovery.closed))
        if routine and unmoved and step == state.step and not (self._presence.dropped or state.commands):
            self.stirred = hang_s != self._watch.deadline_s
            return []
        self.stirred = True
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

    def _take(self, event: Event) -> None:
        match event:
            case FromRank() if self._is_current(event.rank, event.incarnation) and not self.state.ended:
                self._watch.silence.hear(event.rank)
                if self.state.is_newcomer(event.rank):
                    self._on_newcomers_message(event)
                else:
                    self._on_message(event)
            case Pulse():
                self._watch.silence.feel([each[0] for each in event.processes if self._is_current(*each)], event.age_s)
            case Hello():
                self._on_hello(event)
            case LauncherHello():
                self._launchers.on_hello(event)
            case Asked(ticket, request):
                self._steering.on_request(ticket, request, self._recovery)
            case _ if self.state.ended:
                pass
            case FromNode(name, message):
                self._on_nodes_message(name, message)
            case Dropped():
                self._on_dropped(event)
            case FromRank() if self._is_understudy(event.rank, event.incarnation):
                self._on_understudys_message(event)
            case Lost():
                self._on_lost(event)
            case StopRequest():
                self._on_request(event)
            case Tick():
                self._on_tick()
            case Managed(attached):
                self.state.managed = attached
                if self._recovery and not attached:
                    self._recovery.on_manager_gone()

    def _on_tick(self) -> None:
        state, silence = self.state, self._watch.silence
        self._scan_s = silence.real(state.now_s) + state.policy.heartbeat_s / 2
        self._act_on(self._watch.on_tick(running=self._running, repairing=self._repairing))
        if silence.held:
            self._act_on(self._presence.all_gone(self._watch.held_ticks * state.policy.heartbeat_s / 2))
        else:
            for name in self._launchers.newly_lost(silence.woke_s):
                self._on_node_away(name, for_good=True)
            self._rehouse()
        if self._startup:
            self._startup.on_tick()
        if self._recovery and not self._recovery.closed:
            self._recovery.on_tick(self._watch.excused)

    def _start_over(self) -> None:
        """Says again all that the ranks may have missed."""
        state = self.state
        if self._startup:
            self._startup.start_over()
            return
        if self._recovery and not self._recovery.closed:
            self._recovery.start_over()
        else:
            state.send(state.active(), state.resume_order(state.step))
        if self._training:
            self._steering.halt.start_over()
            self._schedule.start_over()

    def _all_finished(self) -> bool:
        state, size = self.state, len(self.state.members)
        for _ in range(size):
            if not (state.members[self._unfinished].finished or self._unfinished in state.carriers):
                return False
            self._unfinished = (self._unfinished + 1) % size
        return True

    def _move_on(self) -> None:
        if self._presence.dropped:
            stopping = self._recovery is not None and self._recovery.phase in (STOP, ADVANCE)
            self._act_on(self._presence.dead(suspicious=stopping))
        if not self.state.ended and self._presence.all_are_back():
            self._start_over()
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
        if not (self._recovery or state.ended) and self._all_finished():
            if self._startup or not state.policy.checkpointing or state.step in (0, *state.saved):
                state.end(Outcome())
            else:
                self._recover().close_job()
        if self._training:
            self._steering.advance(self._recovery, training=True)
        departures = self._steering.departures
        if (request := departures.must_stop) and not state.ended:
            departures.must_stop = None
            self._on_request(request)
            self._move_on()
        if self._training:
            self._schedule.advance(self._steering.halt.step)

    def _has_launcher(self, member: Member) -> bool:
        return member.launched and (not member.node or self.state.nodes.audible(member.node, self.state.now_s))

    def _is_current(self, rank: int, incarnation: int) -> bool:
        members = self.state.members
        return rank in members.connected and members[rank].incarnation == incarnation

    def _is_understudy(self, rank: int, incarnation: int) -> bool:
        return rank in self.state.understudies and self.state.understudies[rank].incarnation == incarnation

    def _recover(self) -> Recovery:
        if self._recovery is None or self._recovery.closed:
            self._incidents += 1
            self._recovery = Recovery(self.state, self._incidents)
        return self._recovery

    def _on_hello(self, hello: Hello) -> None:
        state, starting = self.state, self._startup is not None
        if known := recognise(state, hello.rank, hello.token):
            welcome(state, hello, known, starting=starting)
            if state.ended:
                state.send_exit([hello.rank])
            elif known is state.members[hello.rank]:
                self._watch.silence.hear(hello.rank)
                self._presence.on_return(hello.rank)
            return
        if not hello.run and hello.incarnation is None:  # Whoever started it knows that the last one has ended.
            self._act_on(self._presence.give_up_on(hello.rank))
        member = admit(state, hello, starting=starting)
        if member and member is self.state.members[hello.rank]:
            self._watch.silence.hear(hello.rank)
        if member and self._startup:
            self._startup.on_hello()

    def _on_dropped(self, event: Dropped) -> None:
        if event.rank is None:
            if name := self._launchers.on_dropped(event.token):
                self._on_node_away(name, for_good=event.for_good)
        elif member := recognise(self.state, event.rank, event.token):
            if member is self.state.members[event.rank] and not (event.for_good or member.finished):
                self._presence.on_dropped(event.rank)
            else:
                self._on_lost(Lost(event.rank, member.incarnation, DISCONNECTED))

    def _on_nodes_message(self, name: str, message: NodeMessage) -> None:
        self._launchers.hear(name)
        match message:
            case NodeReady():
                self._launchers.on_ready(name)
                self._rehouse()
            case Lost():
                self._on_lost(message)
            case Traced(ranks, True):
                self.state.traced.update(rank for rank in ranks if 0 <= rank < len(self.state.members))
            case Traced(ranks, False):
                self.state.traced.difference_update(ranks)
            case StopRequest():
                self._steering.departures.on_notice(name, message)

    def _on_node_away(self, name: str, *, for_good: bool) -> None:
        """Its ranks may live on, and are judged by themselves. Those that it was to start go elsewhere."""
        state, recovery = self.state, self._recovery
        state.traced.difference_update(state.nodes.hosted(name, state.members))
        for lost in () if state.saving_only else self._launchers.unborn(name):
            if self._is_understudy(lost.rank, lost.incarnation) or (self._startup and for_good):
                self._act_on([lost])
            elif not self._startup:
                state.renew(lost.rank)
                if recovery and not state.is_newcomer(lost.rank):
                    recovery.incident.lost_nodes.add(name)
        if recovery and not self._startup:
            recovery.reconsider()

    def _rehouse(self) -> None:
        if self.state.nodes.stranded and not self.state.saving_only and self._launchers.rehouse() and self._recovery:
            self._recovery.reconsider()

    def _on_message(self, event: FromRank) -> None:
        state, rank, member = self.state, event.rank, self.state.members[event.rank]
        fresh = event.generation == state.generation
        match event.message:
            case Heartbeat() as beat:
                if beat.received and self._recovery:
                    self._recovery.on_transfer(rank, beat.received)
                if fresh and self._training:
                    state.step = max(state.step, beat.step)
                    if self._recovery:
                        self._recovery.on_progress(rank, beat.step)
                self._act_on(
                    self._watch.on_heartbeat(rank, beat, running=fresh and self._running, repairing=self._repairing)
                )
            case StopRequest() as request if member.node and len(state.nodes.all) > 1:
                self._steering.departures.on_notice(member.node, request)
            case StopRequest() as request:
                self._on_request(request)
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

    def _act_on(self, findings: Sequence[Finding]) -> None:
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
        elif member.done and lost.cause == DISCONNECTED and self._training and self._has_launcher(member):
            pass  # Its launcher will say whether the script ended with `os._exit(0)`.
        else:
            member.finished |= member.done and lost.exit_code == 0
            if member.finished and self._training:  # Its work is complete, so this is no failure.
                state.give_up_on(lost.rank)
                if self._recovery:
                    self._recovery.on_committed(lost.rank, Committed(state.step))
            else:
                if member.node and not member.finished:
                    self._launchers.blame(member.node, self._recover().incident)
                    self._steering.departures.watch(member.node)
                self._recover().on_lost(lost)
