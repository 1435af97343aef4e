"""What ranks, launchers and the controller say to each other. proto/ttp/wire/control.proto mirrors these by name."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from signal import Signals

from ttp.errors import FaultKind

PROTOCOL_VERSION = 1
PING_S = 1.0  # gRPC's own keepalive, which goes on while Python holds the GIL; it allows no shorter
PREEMPTING = (Signals.SIGTERM, Signals.SIGUSR1)
REQUEUE_EXIT_CODE = 75  # EX_TEMPFAIL
DISCONNECTED = "lost its connection"


@dataclass(frozen=True)
class ReplicaGroup:
    """Ranks that share one kind of state, which is split into shards that each live on `count` of them.

    Without a shift, positions that are equal modulo `len(ranks) // count` hold the same shard. With one, there are
    `shift` shards on the first `shift * count` positions, and the remaining ranks together hold one more copy.
    """

    ranks: Sequence[int]
    count: int
    shift: int | None = None


@dataclass(frozen=True)
class Declaration:
    """A `ReplicaGroup` as it travels, so that its size does not grow with the job's."""

    spans: tuple[int, ...]  # start, stop and step of each run of ranks; none if the rank has no state of this kind
    count: int
    shift: int | None = None


@dataclass(frozen=True)
class PrivateCopy:
    """A copy of `owner`'s private state for the start of `step`. An inexact one may lack the last changes."""

    owner: int
    step: int
    exact: bool = True


@dataclass(frozen=True)
class MemoryCopy:
    """A snapshot in host memory of `owner`'s private state and of these kinds of its state, at the start of `step`.

    Copies belong together only if they were taken at the same step and in the same generation.
    """

    owner: int
    step: int
    generation: int
    kinds: tuple[int, ...]
    inexact: str = ""


@dataclass(frozen=True)
class Checksums:
    """Of a rank's replicated state at `step`, one for each of its replica groups."""

    step: int
    values: tuple[int, ...]


@dataclass(frozen=True)
class Wait:
    """A collective that a rank has begun and not finished."""

    call: str  # the same on all ranks that make it rightly
    group: str = ""
    number: int = 0  # among the group's collectives, from 1; 0 if it is not counted
    serial: int = 0  # among this process's waits
    seconds: float = 0
    limit_s: float = 0  # the group's timeout
    peers: tuple[int, ...] = ()  # empty for all ranks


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
    replaceable: bool = False  # though it is leaving, another process could
    corrupted: bool = False  # it has seen an error that puts every rank's state in doubt
    checksums: tuple[Checksums, ...] = ()
    verified: int | None = None  # the last step whose gradients came from replicas known to be equal
    stuck_in: Wait | None = None
    rigid: str = ""  # why this program cannot train without some of its ranks
    memory: tuple[MemoryCopy, ...] = ()  # those that it can read, whatever has become of its live state
    unshared: tuple[int, ...] = ()  # kinds whose ranks have proved to be no replicas of each other


class Action(StrEnum):
    STOP = "stop"
    ADVANCE = "advance"
    REBUILD = "rebuild"
    REPAIR = "repair"
    RELOAD = "reload"
    RECALL = "recall"  # a snapshot in host memory
    ROLLBACK = "rollback"
    RESUME = "resume"
    SAVE = "save"
    RENAME = "rename"
    EXIT = "exit"
    REJOIN = "rejoin"  # a rank was lost in set-up
    SNAPSHOT = "snapshot"  # on reaching the step, write a checkpoint in the background
    PUBLISH = "publish"  # that checkpoint
    RELEASE = "release"  # from the end of training
    PROBE = "probe"  # send a heartbeat now, with a stack
    HOLD = "hold"  # at the next step boundary, and say at once which that is
    HALT = "halt"  # at this step boundary, and say so on reaching it
    CONTINUE = "continue"


@dataclass(frozen=True)
class Transfer:
    """`source` sends `destination` its shard of the replica group that both declared at index `kind`."""

    kind: int
    source: int
    destination: int
    part: int = 0  # of `parts`, each from another donor
    parts: int = 1
    owner: int | None = None  # whose `MemoryCopy` it is to come from; None for the source's live state


@dataclass(frozen=True)
class PrivateTransfer:
    """`source` has the best copy of `owner`'s private state. `destination` is the owner, or its carrier."""

    owner: int
    source: int
    destination: int


@dataclass(frozen=True)
class Carry:
    """The job goes without `rank`, and `carrier` does its work."""

    rank: int
    carrier: int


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
    token: int = 0  # random: how the process is known again on another stream
    run: str = ""  # that it has been welcomed to


@dataclass(frozen=True)
class Ready:
    groups: tuple[Declaration, ...]
    has_private_state: bool = False
    setup_record: bytes = b""
    can_reload: bool = False
    can_shrink: bool = False
    donors: int = 1  # from which it can take one kind of state at once
    keeps_memory: bool = False  # copies that outlive its process
    whole_replicas: bool = False  # a rank can train only with all the others that make up its copy of the model


@dataclass(frozen=True)
class Fault:
    step: int
    summary: str
    traceback: str = ""
    location: str = ""  # the same for every occurrence of one error
    kind: FaultKind = FaultKind.OTHER


@dataclass(frozen=True)
class Received:
    """The state that a rank took in a repair."""

    size: int  # bytes
    seconds: float
    route: str


@dataclass(frozen=True)
class Reply:
    order: int
    error: Fault | None = None
    holdings: Holdings | None = None
    inexact: str = ""  # why the rollback or the snapshot was not exact
    checksums: Checksums | None = None  # of the state that it received, loaded or wrote
    missed_at: int | None = None  # its step, if that was past the snapshot's or it was still writing the last
    boundary: int | None = None  # the step before which it will hold, or has halted
    received: Received | None = None


@dataclass(frozen=True)
class Committed:
    """Sent for the first step after a recovery, and for no other."""

    step: int
    skipped: bool = False  # its update, for non-finite gradients


@dataclass(frozen=True)
class Heartbeat:
    step: int
    wait: Wait | None = None  # the oldest
    excused_s: float = 0  # for this long it is in a debugger, or in work that it has declared slow
    work_s: float = 0  # the total of its steps' time, less their waits
    work_steps: int = 0
    calls: int = 0  # waits begun so far
    probe: int = 0  # the order that asked for it, and for the rest
    phase: str = ""
    stack: str = ""
    received: int = 0  # bytes so far, while it takes state in a repair


@dataclass(frozen=True)
class Differing:
    """The script's own writes have made the replicas differ."""


@dataclass(frozen=True)
class Inexact:
    """The shrunk job has parted from a run with no fault by more than rounding."""

    reason: str


@dataclass(frozen=True)
class Done:
    """Training has reached its last step. The rank waits there until that step is saved."""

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
    checkpoint: str = ""  # the directory that holds them, if the process is to load that of `step`
    setup_record: bytes = b""
    run: str = ""
    controllers: tuple[str, ...] = ()  # to keep streams to
    saving: bool = False  # the controller has no majority, and will only save
    quorum_timeout_s: float = 0
    controller_timeout_s: float = 0
    shared: str = ""  # the checkpoint directory, if it bears this run's mark
    world_size: int = 0
    node: str = ""  # a launcher's name


@dataclass(frozen=True)
class Controllers:
    """They have changed."""

    addresses: tuple[str, ...]


@dataclass(frozen=True)
class Leaderless:
    """From a controller that knows of no leader or only saves, once a second, to each process with a stream to it."""


@dataclass(frozen=True)
class Ping:
    """A leader sends it back."""


@dataclass(frozen=True)
class Plea:
    """To a leaderless controller: training is stuck, and no leader answers, so save it."""


@dataclass(frozen=True)
class Closed:
    """A lane of a stream has ended."""

    for_good: bool = False  # the process will not come back


@dataclass(frozen=True)
class Refusal:
    reason: str
    saving: bool = False  # from a controller that only saves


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
    signal: int = 0  # with STOP and EXIT: the one that preempted the job
    keep: int = 0  # with RENAME and PUBLISH: checkpoints to leave; 0 for all
    checksum_every: int | None = None  # with RESUME: steps, 0 for as often as is cheap, None for never
    checksum_until: int = 0  # with RESUME: at every step up to this one
    skip: bool = False  # with RESUME: if this step's gradients are non-finite again, go on without its update
    check_gradients: bool = True  # with RESUME
    movable: bool = False  # with SNAPSHOT: a later step would do as well
    carried: tuple[Carry, ...] = ()  # with REBUILD
    growing: bool = False  # with REBUILD: some rank that the job went without is back
    parameter: str = ""  # a manager's, for the handlers
    attempt: int = 0  # with SNAPSHOT and PUBLISH: keeps apart two attempts at one step
    recalled: int | None = None  # with RECALL and SAVE: the generation of the `MemoryCopy`s to use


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
    ranks: int  # on each node
    world_size: int = 0  # 0 if any will do
    spares: int = 0
    host: str = ""
    node_rank: int | None = None
    master: str = ""  # MASTER_ADDR and MASTER_PORT, should it get rank 0
    controller: str = ""  # the one inside it, which can be a backup
    protocol: int = PROTOCOL_VERSION
    token: int = 0
    run: str = ""
    job_id: str = ""  # --rdzv-id
    program: str = ""


@dataclass(frozen=True)
class NodeReady:
    """The launcher sees the checkpoint directory, and can start processes."""


@dataclass(frozen=True)
class Lost:
    """A rank's process or connection has ended."""

    rank: int
    incarnation: int
    cause: str
    exit_code: int | None = None  # negative for a signal; only a launcher knows it
    stack: str = ""  # where it hung
    category: str = ""  # a `Category`, if the process had not ended
    waited_s: float = 0  # for it to move, in that case


@dataclass(frozen=True)
class Traced:
    """The ranks that a debugger such as gdb has hold of. Their launcher repeats it while that lasts."""

    ranks: tuple[int, ...]
    traced: bool


@dataclass(frozen=True)
class StopRequest:
    reason: str
    signal: int = 0  # if it is a preemption, after which the job is to be run again


@dataclass(frozen=True)
class Replace:
    """End the rank's process, if it still runs, and start this incarnation."""

    rank: int
    incarnation: int
    beside: bool = False  # as an understudy: the rank's process goes on
    node: str = ""
    master: str = ""


@dataclass(frozen=True)
class Roll:
    """All the processes that a node is to have. It ends any other, and starts those that it has not."""

    processes: tuple[Replace, ...]


@dataclass(frozen=True)
class Promote:
    """From now on this process is the rank. The one that was goes on until it is evicted."""

    rank: int
    incarnation: int


@dataclass(frozen=True)
class Evict:
    """End this process, and start no other."""

    rank: int
    incarnation: int
    gently: bool = False  # it has done no wrong, and may exit by itself


@dataclass(frozen=True)
class Absent:
    """The ranks that the job goes without from now on. How their processes end is no concern of the job's."""

    ranks: tuple[int, ...]


@dataclass(frozen=True)
class Notice:
    text: str
    details: str = ""  # several lines
    data: str = ""  # a JSON object, for logs that a program reads


@dataclass(frozen=True)
class Summary:
    """Of one run, since its training began."""

    first_step: int
    step: int
    incidents: int
    elapsed_s: float  # but for pauses
    lost_s: float
    paused_s: float

    @property
    def goodput(self) -> float:
        return 1 - self.lost_s / self.elapsed_s if self.elapsed_s else 1


@dataclass(frozen=True)
class Outcome:
    failure: str = ""
    traceback: str = ""
    saved_step: int | None = None
    requeue: bool = False
    stopped: bool = False  # on request, before its last step
    wants_nodes: bool = False  # it failed for lack of them, so a scheduler may run it again
    summary: Summary | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Release:
    """The node may leave, and the job goes on."""


class NoteKind(StrEnum):
    VOLUNTEER = "volunteer"
    SOUNDING = "sounding"  # would you vote for me? It changes no term.
    SUPPORT = "support"  # I would
    CANVASS = "canvass"
    VOTE = "vote"
    LED = "led"  # the job has a leader
    HELD = "held"  # it has none, but its ranks live
    UPDATE = "update"
    ACK = "ack"
    GAP = "gap"  # the update does not follow on from what I hold
    DISMISSAL = "dismissal"  # you are no voter
    RESIGNATION = "resignation"
    ADJOURNMENT = "adjournment"  # a majority knows that the job has ended


@dataclass(frozen=True)
class Stamp:
    """A version of the ledger."""

    term: int = 0
    index: int = 0


@dataclass(frozen=True)
class Note:
    """From one controller to another. Each is named by its address, a slash and a random part."""

    kind: NoteKind
    sender: str
    run: str
    term: int
    stamp: Stamp
    leader: str = ""
    # The rest is for an update.
    since: Stamp | None = None  # None for the whole ledger
    entries: tuple[Entry, ...] = ()
    voters: tuple[str, ...] = ()  # the first wins a tie
    outgoing: tuple[str, ...] = ()  # while the voters change: those before, whose majority is needed too
    silence_s: float = 0
    part: int = 0
    more: bool = False


RankMessage = Ready | Fault | Reply | Committed | Heartbeat | Differing | Inexact | Done | Goodbye | StopRequest
NodeMessage = NodeReady | Heartbeat | Lost | Traced | StopRequest
