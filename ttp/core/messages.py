"""What ranks, launchers and the controller say to each other. proto/ttp/wire/control.proto mirrors these by name."""

from dataclasses import dataclass
from enum import StrEnum

PROTOCOL_VERSION = 1
DISCONNECTED = "lost its connection"


@dataclass(frozen=True)
class ReplicaGroup:
    """Ranks that share one kind of state, which is split into shards that each live on `count` of them.

    Without a shift, positions that are equal modulo `len(ranks) // count` hold the same shard. With one, there are
    `shift` shards on the first `shift * count` positions, and the remaining ranks together hold one more copy.
    """

    ranks: tuple[int, ...]
    count: int
    shift: int | None = None


@dataclass(frozen=True)
class PrivateCopy:
    """A copy of `owner`'s private state for the start of `step`. An inexact one may lack the last changes."""

    owner: int
    step: int
    exact: bool = True


@dataclass(frozen=True)
class Holdings:
    """What a stopped rank can contribute. State is "at step n" when n steps have been applied to it."""

    steps: tuple[int, ...] = ()  # intact replicated state, live or copied
    after_gate: int | None = None  # where it would be if told to finish the step whose gate failed
    salvage: int | None = None  # updated, but the step was cut short: only good as a last checkpoint
    reached: int = 0  # where the work that it had begun would have led
    private: tuple[PrivateCopy, ...] = ()
    inexact: str = ""  # why going on from its newest step would not be exact
    leaving: str = ""  # why this process cannot train on


class Action(StrEnum):
    STOP = "stop"
    ADVANCE = "advance"
    REBUILD = "rebuild"
    REPAIR = "repair"
    ROLLBACK = "rollback"
    RESUME = "resume"
    SAVE = "save"
    RENAME = "rename"
    EXIT = "exit"


@dataclass(frozen=True)
class Transfer:
    """`source` sends `destination` its shard of the replica group that both declared at index `kind`."""

    kind: int
    source: int
    destination: int


@dataclass(frozen=True)
class PrivateTransfer:
    """`source` has the best copy of `owner`'s private state."""

    owner: int
    source: int


@dataclass(frozen=True)
class Savers:
    """The ranks that together write one replica group's state, in shard order."""

    kind: int
    ranks: tuple[int, ...]


@dataclass(frozen=True)
class Hello:
    rank: int
    world_size: int
    host: str = ""
    pid: int = 0
    incarnation: int | None = None  # set by a launcher; others take whichever the rank is waiting for
    protocol: int = PROTOCOL_VERSION


@dataclass(frozen=True)
class Ready:
    groups: tuple[ReplicaGroup, ...]
    has_private_state: bool = False
    setup_record: bytes = b""


@dataclass(frozen=True)
class Fault:
    step: int
    summary: str
    traceback: str = ""
    location: str = ""  # the same for every occurrence of one error


@dataclass(frozen=True)
class Reply:
    order: int
    error: Fault | None = None
    holdings: Holdings | None = None
    inexact: str = ""  # why the rollback was not exact


@dataclass(frozen=True)
class Committed:
    """Sent for the first step after a recovery, and for no other."""

    step: int


@dataclass(frozen=True)
class Heartbeat:
    step: int


@dataclass(frozen=True)
class Goodbye:
    """The script has ended. The process stays, as a possible saver, until it is told to exit."""

    step: int


@dataclass(frozen=True)
class Welcome:
    incarnation: int
    heartbeat_s: float
    replacement: bool = False
    step: int = 0
    checkpoint: str = ""
    setup_record: bytes = b""


@dataclass(frozen=True)
class Refusal:
    reason: str


@dataclass(frozen=True)
class Order:
    number: int
    actions: tuple[Action, ...]
    timeout_s: float
    step: int = 0
    transfers: tuple[Transfer, ...] = ()
    private: tuple[PrivateTransfer, ...] = ()
    savers: tuple[Savers, ...] = ()
    checkpoints: str = ""  # the directory that holds them
    inexact: str = ""
    failure: str = ""  # with EXIT: why the job did not finish


@dataclass(frozen=True)
class Entry:
    """A value in the rendezvous store."""

    key: str
    value: bytes


@dataclass(frozen=True)
class Lookup:
    keys: tuple[str, ...]


@dataclass(frozen=True)
class Entries:
    entries: tuple[Entry, ...]


@dataclass(frozen=True)
class LauncherHello:
    world_size: int
    ranks: tuple[int, ...]


@dataclass(frozen=True)
class Lost:
    """A rank's process or connection has ended."""

    rank: int
    incarnation: int
    cause: str
    clean: bool = False  # it exited with status 0


@dataclass(frozen=True)
class StopRequest:
    reason: str


@dataclass(frozen=True)
class Replace:
    """End the rank's process, if it still runs, and start this incarnation."""

    rank: int
    incarnation: int


@dataclass(frozen=True)
class Notice:
    text: str


@dataclass(frozen=True)
class Outcome:
    failure: str = ""
    traceback: str = ""
    saved_step: int | None = None


RankMessage = Ready | Fault | Reply | Committed | Heartbeat | Goodbye
