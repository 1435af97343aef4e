"""The state machine's inputs (facts) and outputs (requests), beyond the messages that pass through unchanged."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ttp.core.messages import (
    Absent,
    Evict,
    Hello,
    LauncherHello,
    Lost,
    NodeMessage,
    Order,
    Outcome,
    Promote,
    RankMessage,
    Refusal,
    Release,
    Replace,
    Roll,
    StopRequest,
    Welcome,
)
from ttp.core.requests import News, Request, Result


class FromRank(NamedTuple):
    rank: int
    incarnation: int
    generation: int
    message: RankMessage


@dataclass(frozen=True)
class FromNode:
    node: str
    message: NodeMessage


@dataclass(frozen=True)
class Dropped:
    """A process's stream has ended. Unless that is `for_good`, it may live and open another."""

    token: int
    rank: int | None = None  # None for a launcher
    for_good: bool = False


class Pulse(NamedTuple):
    """These processes run, though they have sent no message."""

    processes: Sequence[tuple[int, int]]  # each a rank and an incarnation
    age_s: float = 0


@dataclass(frozen=True)
class Tick:
    """Time has passed. Due when the job's `deadline` is reached, and harmless at any other time."""


@dataclass(frozen=True)
class Asked:
    """Every ticket is settled once, sooner or later."""

    ticket: int
    request: Request


@dataclass(frozen=True)
class Managed:
    """A cluster manager has come or gone."""

    attached: bool


@dataclass(frozen=True)
class Settled:
    ticket: int
    answer: Result | Refusal


@dataclass(frozen=True)
class Answer:
    """To the process that said hello with this token."""

    token: int
    message: Welcome | Refusal
    generation: int = 0


@dataclass(frozen=True)
class ToNode:
    node: str
    message: Roll | Absent | Release | Outcome


@dataclass(frozen=True)
class Send:
    ranks: tuple[int, ...]
    generation: int
    order: Order


Event = Hello | FromRank | LauncherHello | FromNode | Dropped | Lost | StopRequest | Pulse | Tick | Asked | Managed
Command = Answer | Send | ToNode | Replace | Promote | Evict | Absent | Outcome | Settled | News
