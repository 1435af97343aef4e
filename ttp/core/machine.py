"""The job's state machine. It hands each event to the part whose business it is."""

from collections.abc import Sequence, Set
from enum import StrEnum
from typing import Self

from ttp.core import from_nodes, from_ranks
from ttp.core.course import Course
from ttp.core.events import Asked, Command, Dropped, Event, FromNode, FromRank, Managed, Pulse, Send, Tick
from ttp.core.ledger import Situation
from ttp.core.messages import (
    Action,
    Committed,
    Heartbeat,
    Hello,
    LauncherHello,
    Lost,
    Outcome,
    Promote,
    Reply,
    StopRequest,
)
from ttp.core.policy import Policy
from ttp.core.requests import JobStatus
from ttp.core.roster import Member, Roster
from ttp.core.state import JobState
from ttp.core.status import describe
from ttp.core.strategies import PROOF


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
        self.state, self._course = state, Course(state, situation)
        self.stirred = False  # the last event may have brought `deadline_s` forward
        self._scan_s = 0.0

    @classmethod
    def take_over(cls, state: JobState, situation: Situation, now_s: float, leaderless_s: float) -> Self:
        job = cls.__new__(cls)
        job._assemble(state, situation)
        course = job._course
        course.watch.silence.take_over(now_s, leaderless_s)
        if state.outcome:
            state.commands.append(state.outcome)
            return job
        for rank in list(state.understudies):  # Whoever asked for the drain has lost its call.
            state.dismiss_understudy(rank)
        if course.startup:
            course.startup.recount()
        if state.saving_only:
            if course.recovery:
                course.recovery.incident.written = None
            course.on_request(
                StopRequest(
                    "this side has no majority of the controllers, so it may only save, and another may train on"
                )
            )
        if course.recovery and not course.startup:
            course.recovery.start_over()
        return job

    def situation(self) -> Situation:
        return self._course.situation()

    @property
    def stage(self) -> Stage:
        course = self._course
        if self.state.ended:
            return Stage.ENDED
        if course.startup:
            return Stage.STARTING
        if course.recovery:
            return Stage.RECOVERING
        return Stage.PAUSED if course.steering.paused else Stage.TRAINING

    def status(self, *, ranks: bool = True) -> JobStatus:
        course = self._course
        return describe(self.state, self.stage, course.incidents, course.recovery, course.steering, ranks=ranks)

    def draining(self) -> Set[int]:
        return self._course.steering.drains.ranks()

    @property
    def deadline_s(self) -> float | None:
        """When a `Tick` is due."""
        course = self._course
        if self.state.ended:
            return None
        silence = course.watch.silence
        due = [course.recovery.deadline_s if course.recovery else None]
        due += [course.watch.deadline_s] if course.running or course.repairing else []
        due += [course.schedule.deadline_s, course.steering.pauses.deadline_s] if course.training else []
        return min([self._scan_s, *(silence.real(each) for each in due if each is not None and not silence.held)])

    def overdue(self) -> list[int]:
        """Ranks for which a `Pulse` would be news."""
        return self._course.watch.silence.overdue()

    def handle(self, event: Event, now_s: float) -> list[Command]:
        course = self._course
        course.watch.silence.set_clock(now_s)
        state, recovery = self.state, course.recovery
        step, hang_s, phase = state.step, course.watch.deadline_s, recovery and recovery.phase
        self._take(event)
        # Most events are signs of life, or one of many answers in a phase, and give the other parts nothing to do.
        kind = type(event.message if isinstance(event, FromRank | FromNode) else event)
        routine = kind in (Pulse, Heartbeat, Committed) or (kind is Reply and phase is not None and phase is not PROOF)
        unmoved = course.recovery is recovery and (not recovery or (recovery.phase is phase and not recovery.closed))
        if routine and unmoved and step == state.step and not (course.presence.dropped or state.commands):
            self.stirred = hang_s != course.watch.deadline_s
            return []
        self.stirred = True
        course.move_on()
        state.tally.observe(state.now_s, course.doing, state.step, 1 - 1 / state.load)
        if outcome := self.state.outcome:
            for part in (course.schedule, course.steering):
                part.close(f"the job has ended{f': {outcome.failure}' * bool(outcome.failure)}.")
        commands = self.state.take_commands()
        for command in commands:
            if isinstance(command, Promote):  # The silence of the rank's last process is not this one's.
                course.watch.silence.hear(command.rank)
        # A rank that is let go may at once reach the step of a snapshot or a halt.
        return sorted(commands, key=lambda c: isinstance(c, Send) and Action.RESUME in c.order.actions)

    def _take(self, event: Event) -> None:
        course = self._course
        match event:
            case FromRank() if not self.state.ended:
                from_ranks.on_message(course, event)
            case Pulse(processes, age_s):
                course.watch.silence.feel([each[0] for each in processes if course.is_current(*each)], age_s)
            case Hello():
                from_ranks.on_hello(course, event)
            case LauncherHello():
                course.launchers.on_hello(event)
            case Asked(ticket, request):
                course.steering.on_request(ticket, request, course.recovery)
            case _ if self.state.ended:
                pass
            case FromNode(name, message):
                from_nodes.on_message(course, name, message)
            case Dropped(rank=int(rank)):
                from_ranks.on_dropped(course, rank, event)
            case Dropped():
                from_nodes.on_dropped(course, event)
            case Lost():
                course.on_lost(event)
            case StopRequest():
                course.on_request(event)
            case Tick():
                self._on_tick()
            case Managed(attached):
                self.state.managed = attached
                if course.recovery and not attached:
                    course.recovery.on_manager_gone()

    def _on_tick(self) -> None:
        course = self._course
        state, silence = self.state, course.watch.silence
        self._scan_s = silence.real(state.now_s) + state.policy.heartbeat_s / 2
        course.presence.on_tick()
        course.act_on(course.watch.on_tick(running=course.running, repairing=course.repairing))
        if silence.held:
            course.act_on(course.presence.all_gone())
            if state.members.connected and course.presence.deserted:
                state.end(Outcome(f"no rank has reached this controller for {state.policy.controller_timeout_s:g} s"))
                return
        else:
            course.presence.on_heard()
            from_nodes.on_tick(course)
        if course.startup:
            course.startup.on_tick()
        if course.recovery and not course.recovery.closed:
            course.recovery.on_tick(course.watch.excused)
