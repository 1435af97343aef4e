"""The job's state that outlasts an incident, and the commands that it has yet to hand out."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from ttp.core.events import Command, Send
from ttp.core.messages import Action, Order, Outcome
from ttp.core.replicas import Layout
from ttp.core.roster import Member
from ttp.core.strategies import Policy


@dataclass
class JobState:
    policy: Policy
    members: list[Member]
    checkpoints: str
    step: int = 0  # as last heard: ranks do not report each one
    layout: Layout = ()
    generation: int = 0  # goes up whenever ranks are stopped
    orders: int = 0
    unproven_errors: Counter[str] = field(default_factory=Counter)  # raised by code that was not run again
    ended: bool = False
    now_s: float = 0
    commands: list[Command] = field(default_factory=list)

    def new_order(self, actions: tuple[Action, ...], *, step: int = 0, failure: str = "") -> Order:
        self.orders += 1
        return Order(self.orders, actions, self.policy.phase_timeout_s, step=step, failure=failure)

    def send(self, ranks: Iterable[int], order: Order) -> None:
        self.commands.append(Send(tuple(ranks), self.generation, order))

    def end(self, outcome: Outcome) -> None:
        self.ended = True
        connected = (rank for rank, member in enumerate(self.members) if member.connected)
        self.send(connected, self.new_order((Action.EXIT,), failure=outcome.failure))
        self.commands.append(outcome)

    def take_commands(self) -> list[Command]:
        commands, self.commands = self.commands, []
        return commands
