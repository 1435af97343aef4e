"""Strategies as data: each is a list of phases. A phase is a barrier among its ranks, under one deadline."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto

from ttp.core.messages import Action


class Audience(Enum):
    TRAINING = auto()  # every rank that has finished its set-up, but for newcomers that have yet to join
    PRESENT = auto()  # every rank that has finished its set-up, and has a part in the plan
    FINISHERS = auto()
    ABSENT = auto()
    SAVERS = auto()
    RENAMER = auto()
    MANAGER = auto()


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


STOP = Phase("stop", Audience.TRAINING, (Action.STOP,))
ADVANCE = Phase("advance", Audience.FINISHERS, (Action.ADVANCE,))
OFFER = Phase("manager", Audience.MANAGER, ())
ARRIVAL = Phase("arrival", Audience.ABSENT, ())
# These three wait for each other on the data plane, so barriers between them would only add round trips.
RESTORE = Phase("restore", Audience.PRESENT, (Action.REBUILD, Action.REPAIR, Action.ROLLBACK))
LOAD = Phase("reload", Audience.PRESENT, (Action.REBUILD, Action.RELOAD, Action.ROLLBACK))
FETCH = Phase("reload", Audience.PRESENT, (Action.REBUILD, Action.RECALL, Action.ROLLBACK))
REBUILDING = (RESTORE, LOAD, FETCH)
WRITE = Phase("save", Audience.SAVERS, (Action.SAVE,))
PUBLISH = Phase("rename", Audience.RENAMER, (Action.RENAME,))
SET_UP = Phase("set-up", Audience.ABSENT, ())  # of all ranks, as at the start of the job
# After any strategy: a recovery counts only once every rank has committed a step.
PROOF = Phase("first step", Audience.PRESENT, (Action.RESUME,))
PHASE_NAMES = tuple(each.name for each in (STOP, ADVANCE, OFFER, ARRIVAL, RESTORE, LOAD, WRITE, PUBLISH, SET_UP, PROOF))

RETRY = Strategy("retry", (RESTORE,), attempts=2)
REPLACE = Strategy("replace", (ARRIVAL, RESTORE), attempts=1)
SHRINK = Strategy("shrink", (RESTORE,), attempts=2)
SHRINK_BY_DISK = Strategy("shrink", (LOAD,), attempts=2)  # when ranks that it drops hold what no other does
RELOAD = Strategy("reload", (ARRIVAL, LOAD), attempts=1)
RECALL = Strategy("reload", (ARRIVAL, FETCH), attempts=1)  # from a snapshot in memory
RESTART = Strategy("reload", (SET_UP,), attempts=1)  # when there is no checkpoint yet
SAVE = Strategy("save", (WRITE, PUBLISH), attempts=2)
# New processes may find the snapshots that the lost ones left, so they are asked before anything older is taken.
SURVEY = Strategy("survey", (ARRIVAL, STOP), attempts=1)
LAST_SURVEY = Strategy("survey", (STOP,), attempts=1)  # with no time to wait for more of them

DRAIN, GROW = "drain", "grow"  # planned, and so always allowed; growing has the phases of a retry
SWAP = Strategy(DRAIN, (RESTORE,), attempts=1)
SWAP_BY_DISK = Strategy(DRAIN, (LOAD,), attempts=1)  # when no other rank has all that the drained ones hold

STRATEGY_NAMES = tuple(strategy.name for strategy in (RETRY, REPLACE, SHRINK, RELOAD, SAVE))
CHOICE_OF_STRATEGIES = f"one or more of {', '.join(STRATEGY_NAMES)}"


def allowed_strategies(given: str | Iterable[str]) -> tuple[str, ...]:
    """In the ladder's order, with the save that is always allowed. Empty if the choice is not valid."""
    names = {name.strip() for name in (given if isinstance(given, str) else ",".join(given)).split(",")} - {""}
    valid = names and names <= set(STRATEGY_NAMES)
    return tuple(name for name in STRATEGY_NAMES if valid and name in (*names, SAVE.name))
