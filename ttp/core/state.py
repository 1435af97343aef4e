"""The job's state that outlasts an incident, and the commands that it has yet to hand out."""

import bisect
from collections import Counter
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, field, replace

from ttp.core.events import Command, Send, Settled
from ttp.core.messages import Absent, Action, Evict, Notice, Order, Outcome, Promote, Refusal, Replace
from ttp.core.nodes import Nodes
from ttp.core.planner import choose_carriers, heaviest_load
from ttp.core.policy import DEFAULT_HANG_TIMEOUT_S, Policy
from ttp.core.replicas import Layout, layout_of, unshare
from ttp.core.requests import Result
from ttp.core.roster import Member, Roster, Status
from ttp.core.tally import Tally
from ttp.core.whole_replicas import WholeReplicas


@dataclass
class Setbacks:
    """Reloads that have not been followed by new ground."""

    count: int = 0
    furthest: int = -1


@dataclass
class JobState:
    policy: Policy
    members: Roster
    checkpoints: str
    saved: list[int] = field(default_factory=list)  # the steps that have a checkpoint, oldest first
    unconfirmed: set[int] = field(default_factory=set)  # those that may have one, as a fault cut its publishing
    saved_s: float | None = None  # when this run last wrote one
    tally: Tally = field(default_factory=Tally)
    step: int = 0  # as last heard: ranks do not report each one
    layout: Layout = ()
    whole_replicas: WholeReplicas | None = None  # if ranks can be dropped only with the rest of their replica
    unshared: set[int] = field(default_factory=set)  # kinds whose ranks have proved to be no replicas
    memory_since: int = 0  # the generation before which snapshots in memory are void
    generation: int = 0  # goes up whenever ranks are stopped
    orders: int = 0
    group_timeout_s: float = DEFAULT_HANG_TIMEOUT_S
    unproven_s: dict[str, list[float]] = field(default_factory=dict)  # when code raised and was not run again
    failures_s: list[float] = field(default_factory=list)  # when each was, within the budget's window
    setbacks: Setbacks = field(default_factory=Setbacks)
    verified: int | None = None  # the last step whose gradients came from replicas known to be equal
    disputed: int | None = None  # the last step at which replicas had no majority
    differing: str = ""  # set once the ranks prove to differ by design: why no repair or checkpoint is exact
    signal: int = 0  # that has preempted the job
    stopping: bool = False  # on request
    outcome: Outcome | None = None
    carriers: dict[int, int] = field(default_factory=dict)  # by rank that the job goes without
    load: int = 1  # of the busiest carrier, in ranks
    inexact_while_shrunk: list[str] = field(default_factory=list)
    rigid: str = ""  # why the program cannot do that
    understudies: dict[int, Member] = field(default_factory=dict)  # by rank: for a drain, or as a standby
    retiring: dict[int, Member] = field(default_factory=dict)  # kept until their understudies have the state
    standing_by: set[int] = field(default_factory=set)  # carried though they have state, and kept until a step is done
    issued: Counter[int] = field(default_factory=Counter)  # each rank's highest incarnation
    stragglers: set[int] = field(default_factory=set)  # newly found
    traced: set[int] = field(default_factory=set)  # in a debugger such as gdb
    nodes: Nodes = field(default_factory=Nodes)
    saving_only: bool = False  # this controller has no majority
    job_id: str = ""  # and the program, as the first launcher gave them
    program: str = ""
    spares: int = 0
    managed: bool = False
    offers: int = 0
    parameter: str = ""
    now_s: float = 0  # leaves out the time for which the whole job was suspended
    commands: list[Command] = field(default_factory=list)

    @property
    def ended(self) -> bool:
        return self.outcome is not None

    @property
    def comparing(self) -> bool:
        return self.policy.checksum_every is not None and not self.differing

    def lay_out(self) -> None:
        """Once every rank has declared its groups."""
        declared = [member.declared for member in self.members if member.declared]
        self.layout = unshare(layout_of([each.groups for each in declared]), self.unshared)
        self.whole_replicas = WholeReplicas(self.layout) if any(each.whole_replicas for each in declared) else None

    def teams(self, ranks: Iterable[int]) -> list[tuple[int, ...]]:
        """Those that these ranks are in. A team leaves a shrinking job, and comes back, only as one."""
        return self.whole_replicas.of(ranks) if self.whole_replicas else [(rank,) for rank in ranks]

    def with_teammates(self, ranks: Iterable[int]) -> frozenset[int]:
        return frozenset(rank for team in self.teams(ranks) for rank in team)

    def carriers_for(self, absent: Set[int]) -> dict[int, int] | None:
        """None if the ranks that are left would not make a whole copy."""
        return self.whole_replicas.carriers(absent) if self.whole_replicas else choose_carriers(self.layout, absent)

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
            parameter=self.parameter,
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
        return sorted(self.members.connected)

    def active(self) -> list[int]:
        """The ranks that the job does not go without."""
        return [rank for rank in range(len(self.members)) if rank not in self.carriers]

    def too_few(self, absent: Iterable[int]) -> str:
        """Why the job cannot go without these ranks and their teammates, whatever the others hold."""
        if self.whole_replicas and self.whole_replicas.obstacle:
            return self.whole_replicas.obstacle
        left = len(self.members) - len(self.with_teammates(absent))
        return f"{left} of its ranks would be left, and min_ranks is {self.policy.min_ranks}" * (
            left < self.policy.min_ranks
        )

    def is_newcomer(self, rank: int) -> bool:
        """Whether the job goes without it, and its process, if it has one, has yet to join."""
        return rank in self.carriers and rank not in self.standing_by

    def go_without(self, carriers: Mapping[int, int]) -> None:
        if carriers.keys() != self.carriers.keys():
            self.commands.append(Absent(tuple(sorted(carriers))))
        self.carriers, self.load = dict(carriers), heaviest_load(carriers)

    def settle(self, ticket: int, text: str, step: int | None = None) -> None:
        self.commands.append(Settled(ticket, Result(text, self.step if step is None else step)))

    def refuse(self, ticket: int, reason: str) -> None:
        self.commands.append(Settled(ticket, Refusal(reason)))

    def notify(self, text: str, details: str = "") -> None:
        self.commands.append(Notice(text, details))

    def renew(self, rank: int) -> None:
        """Gives the rank to a new process."""
        self.standing_by.discard(rank)
        if rank in self.understudies and self.nodes.is_home(self.understudies[rank].node, rank, self.now_s):
            self.commands.append(Evict(rank, self.members[rank].incarnation))
            self.promote(rank, self.understudies.pop(rank))
        else:
            self.dismiss_understudy(rank)
            self.members.seat(rank, self.successor(rank))
            self.traced.discard(rank)
            self.commands.append(self.start_order(rank, self.members[rank]))

    def start_order(self, rank: int, member: Member, *, beside: bool = False) -> Replace:
        return Replace(rank, member.incarnation, beside, member.node, self.nodes.master)

    def ask_for(self, rank: int, cause: str = "is missing") -> None:
        self.renew(rank)
        if not self.members[rank].launched:
            self.notify(f"rank {rank} {cause}; waiting for another process with RANK={rank}")

    def successor(self, rank: int) -> Member:
        self.issued[rank] += 1
        old = self.members[rank]
        new = replace(old, incarnation=self.issued[rank], status=Status.EXPECTED, barred="")
        node = self.nodes.place(rank, self.members, self.now_s)
        return replace(new, done=False, finished=False, token=0, node=node, stranded=rank in self.nodes.stranded)

    def promote(self, rank: int, member: Member) -> None:
        self.members.seat(rank, member)
        self.traced.discard(rank)
        self.commands.append(Promote(rank, member.incarnation))

    def give_up_on(self, rank: int, *, gently: bool = False) -> None:
        self.members[rank].status = Status.GONE
        self.standing_by.discard(rank)
        self.commands.append(Evict(rank, self.members[rank].incarnation, gently))
        self.dismiss_understudy(rank)

    def bar(self, rank: int, reason: str, *, gently: bool = False) -> None:
        if self.members[rank].status is not Status.GONE:
            self.give_up_on(rank, gently=gently)
        self.members[rank].barred = reason

    def lose_newcomer(self, rank: int) -> None:
        """One that the job can go without."""
        member = self.members[rank]
        member.false_starts += 1
        self.give_up_on(rank)
        if member.false_starts >= self.policy.max_repeats:
            member.barred = f"{member.false_starts} new processes in a row were lost"

    def forgive_false_starts(self) -> None:
        """They may have been the fault of the nodes that there were."""
        for member in (self.members[rank] for rank in self.carriers):
            if member.false_starts >= self.policy.max_repeats:
                member.barred, member.false_starts = "", 0

    def ask_for_understudy(self, rank: int) -> None:
        understudy = self.understudies[rank] = self.successor(rank)
        self.commands.append(self.start_order(rank, understudy, beside=True))
        if not understudy.launched:
            self.notify(f"to drain rank {rank}, start another process with RANK={rank}")

    def dismiss_understudy(self, rank: int) -> None:
        if understudy := self.understudies.pop(rank, None):
            self.commands.append(Evict(rank, understudy.incarnation))

    def swap(self, rank: int) -> None:
        self.retiring[rank] = self.members[rank]
        self.promote(rank, self.understudies.pop(rank))

    def swap_back(self) -> None:
        while self.retiring:
            rank, old = self.retiring.popitem()
            self.commands.append(Evict(rank, self.members[rank].incarnation))
            self.promote(rank, old)

    def retire(self) -> None:
        while self.retiring:
            rank, old = self.retiring.popitem()
            self.commands.append(Evict(rank, old.incarnation, gently=True))

    def spend_budget(self) -> str:
        """Counts one failure. Says so if that is one too many."""
        if (budget := self.policy.budget) is None:
            return ""
        self.failures_s.append(self.now_s)
        del self.failures_s[: bisect.bisect_left(self.failures_s, self.now_s - budget.window_s)]
        if len(self.failures_s) <= budget.failures:
            return ""
        window = f" in {budget.window_s:g} s" * (budget.window_s < float("inf"))
        return f"the failure budget of {budget.failures}{window} is spent"

    def budget_left(self) -> int | None:
        if (budget := self.policy.budget) is None:
            return None
        spent = len(self.failures_s) - bisect.bisect_left(self.failures_s, self.now_s - budget.window_s)
        return max(0, budget.failures - spent)

    def stop_comparing(self) -> None:
        if self.comparing:
            self.differing = "the ranks' weights differ, and one rank's stand in for another's"
            self.notify(
                "the ranks' weights or optimizer states seem to differ by design, so they are no longer compared, "
                "and recoveries will not be exact. Protect what each rank has for itself with per_rank=True"
            )

    def note_saved(self, step: int) -> None:
        self.saved_s = self.now_s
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
        if 0 in self.carriers and not (outcome.failure or outcome.stopped):
            self.notify(
                f"rank {self.carriers[0]} stood in for rank 0 to the end. If the script noted its rank in its set-up, "
                "its export has not run: run the job again with the same --run-dir, which goes straight to the end"
            )
        absent = [
            rank
            for rank, member in enumerate(self.members)
            if rank in self.carriers or self._lacks_state(member) or (outcome.stopped and not member.present)
        ]
        for rank in list(self.understudies):
            self.dismiss_understudy(rank)
        for rank in absent:
            self.bar(rank, "the job has ended")
        self.step = max(self.step, outcome.saved_step or 0)
        self.outcome = replace(
            outcome,
            requeue=bool(self.signal),
            wants_nodes=outcome.wants_nodes or self.saving_only,
            summary=self.tally.summary(self.now_s, self.step),
        )
        self.send_exit(self.connected())
        self.commands.append(self.outcome)

    def _lacks_state(self, member: Member) -> bool:
        """A signal would have such a process run the script's `finally`, with untrained weights."""
        return member.setting_up and bool(member.incarnation or self.saved)

    def send_exit(self, ranks: Iterable[int]) -> None:
        assert self.outcome
        self.send(ranks, replace(self.new_order(Action.EXIT), failure=self.outcome.failure, signal=self.signal))

    def take_commands(self) -> list[Command]:
        commands, self.commands = self.commands, []
        return commands
