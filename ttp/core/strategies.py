"""Strategies as data: each is a list of phases. A phase is a barrier among its ranks, under one deadline."""

from dataclasses import dataclass
from enum import Enum, auto

from ttp.core.messages import Action


class Audience(Enum):
    PRESENT = auto()  # every rank that has finished its set-up
    FINISHERS = auto()
    ABSENT = auto()
    SAVERS = auto()
    RENAMER = auto()


@dataclass(frozen=True)
class Phase:
    name: str
    audience: Audience
    actions: tuple[Action, ...]


@dataclass(frozen=True)
class Strategy:
    name: str
    phases: tuple[Phase, ...]
    attempts: int  # failures in one incident, not explained by a lost rank, before the next strategy is taken


STOP = Phase("stop", Audience.PRESENT, (Action.STOP,))
ADVANCE = Phase("advance", Audience.FINISHERS, (Action.ADVANCE,))
ARRIVAL = Phase("arrival", Audience.ABSENT, ())
# These three wait for each other on the data plane, so barriers between them would only add round trips.
RESTORE = Phase("restore", Audience.PRESENT, (Action.REBUILD, Action.REPAIR, Action.ROLLBACK))
WRITE = Phase("save", Audience.SAVERS, (Action.SAVE,))
PUBLISH = Phase("rename", Audience.RENAMER, (Action.RENAME,))

RETRY = Strategy("retry", (RESTORE,), attempts=2)
REPLACE = Strategy("replace", (ARRIVAL, RESTORE), attempts=1)
SAVE = Strategy("save", (WRITE, PUBLISH), attempts=2)

LADDER = (RETRY, REPLACE, SAVE)
STRATEGY_NAMES = tuple(strategy.name for strategy in LADDER)


@dataclass(frozen=True)
class Policy:
    strategies: tuple[str, ...] = STRATEGY_NAMES
    phase_timeout_s: float = 600
    replacement_timeout_s: float = 600
    heartbeat_s: float = 1
    max_repeats: int = 3  # of one rank's loss with no step between, or of an error whose code is never run again

    def timeout_s(self, phase: Phase) -> float:
        return self.replacement_timeout_s if phase is ARRIVAL else self.phase_timeout_s
