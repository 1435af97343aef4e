"""The job's state that outlasts an incident, and the commands that it has yet to hand out."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from ttp.core.events import Command, Send
from ttp.core.messages import Action, Evict, Notice, Order, Outcome, Replace
from ttp.core.policy import DEFAULT_HANG_TIMEOUT_S, Policy
from ttp.core.replicas import Layout
from ttp.core.roster import Member, Status


@dataclass
class Setbacks:
    """Reloads that have not been followed by new ground."""

    count: int = 0
    furthest: int = -1


@dataclass
class JobState:
    policy: Policy
    members: list[Member]
    checkpoints: str
    saved: list[int] = field(default_factory=list)  # the steps that have a checkpoint, oldest first
    unconfirmed: set[int] = field(default_factory=set)  # those that may have one, as a fault cut its publishing
    step: int = 0  # as last heard: ranks do not report each one
    layout: Layout = ()
    generation: int = 0  # goes up whenever ranks are stopped
    orders: int = 0
    group_timeout_s: float = DEFAULT_HANG_TIMEOUT_S
    unproven_s: dict[str, list[float]] = field(default_factory=dict)  # when code raised and was not run again
    failures_s: deque[float] = field(default_factory=deque)  # when each was, within the budget's window
    setbacks: Setbacks = field(default_factory=Setbacks)
    verified: int | None = None  # the last step whose gradients came from replicas known to be equal
    disputed: int | None = None  # the last step at which replicas had no majority
    differing: str = ""  # set once the ranks prove to differ by design: why no repair or checkpoint is exact
    signal: int = 0  # that has preempted the job
    ended: bool = False
    now_s: float = 0  # leaves out the time for which the whole job was suspended
    commands: list[Command] = field(default_factory=list)

    @property
    def comparing(self) -> bool:
        return self.policy.checksum_every is not None and not self.differing

    def new_order(self, *actions: Action, step: int = 0) -> Order:
        self.orders += 1
        policy = self.policy
        return Order(
            self.orders,
            actions,
            policy.phase_timeout_s,
            step,
            checkpoints=self.checkpoints,
            keep=policy.keep_checkpoints,
        )

    def resume_order(self, step: int, *, skip: bool = False) -> Order:
        self.step = step
        every = self.policy.checksum_every if self.comparing else None
        until = self.disputed or 0  # to find where it begins, if it comes again
        return replace(
            self.new_order(Action.RESUME, step=step),
            checksum_every=every,
            checksum_until=until,
            skip=skip,
            check_gradients=self.policy.non_finite != "allow",
        )

    def send(self, ranks: Iterable[int], order: Order) -> None:
        self.commands.append(Send(tuple(ranks), self.generation, order))

    def connected(self) -> list[int]:
        return [rank for rank, member in enumerate(self.members) if member.connected]

    def notify(self, text: str, details: str = "") -> None:
        self.commands.append(Notice(text, details))

    def renew(self, rank: int) -> None:
        """Gives the rank to a new process."""
        member = self.members[rank]
        member.status, member.done, member.finished, member.traced = Status.EXPECTED, False, False, False
        member.incarnation += 1
        self.commands.append(Replace(rank, member.incarnation))

    def give_up_on(self, rank: int) -> None:
        self.members[rank].status = Status.GONE
        self.commands.append(Evict(rank, self.members[rank].incarnation))

    def spend_budget(self) -> str:
        """Counts one failure. Says so if that is one too many."""
        if (budget := self.policy.budget) is None:
            return ""
        self.failures_s.append(self.now_s)
        while self.failures_s[0] < self.now_s - budget.window_s:
            self.failures_s.popleft()
        if len(self.failures_s) <= budget.failures:
            return ""
        window = f" in {budget.window_s:g} s" * (budget.window_s < float("inf"))
        return f"the failure budget of {budget.failures}{window} is spent"

    def stop_comparing(self) -> None:
        if self.comparing:
            self.differing = "the ranks' weights differ, and one rank's stand in for another's"
            self.notify(
                "the ranks' weights or optimizer states seem to differ by design, so they are no longer compared, "
                "and recoveries will not be exact. Protect what each rank has for itself with per_rank=True"
            )

    def note_saved(self, step: int) -> None:
        self.saved = sorted({*self.saved, step})[-self.policy.keep_checkpoints :]
        self.unconfirmed = {other for other in self.unconfirmed if other > step}

    def forget_saved(self, step: int) -> None:
        self.saved = [other for other in self.saved if other != step]
        self.unconfirmed.discard(step)

    def reload_step(self) -> int | None:
        return max([*self.saved, *self.unconfirmed], default=None)

    def note_verified(self, step: int) -> None:
        self.verified = step if self.verified is None else max(step, self.verified)

    def end(self, outcome: Outcome) -> None:
        self.ended = True
        order = replace(self.new_order(Action.EXIT), failure=outcome.failure, signal=self.signal)
        self.send(self.connected(), order)
        self.commands.append(replace(outcome, requeue=bool(self.signal)))

    def take_commands(self) -> list[Command]:
        commands, self.commands = self.commands, []
        return commands
