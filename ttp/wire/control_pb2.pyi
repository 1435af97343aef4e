from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Frame(_message.Message):
    __slots__ = ("envelopes", "lanes", "alive")
    ENVELOPES_FIELD_NUMBER: _ClassVar[int]
    LANES_FIELD_NUMBER: _ClassVar[int]
    ALIVE_FIELD_NUMBER: _ClassVar[int]
    envelopes: _containers.RepeatedScalarFieldContainer[bytes]
    lanes: _containers.RepeatedScalarFieldContainer[int]
    alive: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, envelopes: _Optional[_Iterable[bytes]] = ..., lanes: _Optional[_Iterable[int]] = ..., alive: _Optional[_Iterable[int]] = ...) -> None: ...

class Envelope(_message.Message):
    __slots__ = ("term", "generation", "incarnation", "hello", "ready", "fault", "reply", "committed", "heartbeat", "goodbye", "entry", "lookup", "done", "differing", "inexact", "welcome", "refusal", "order", "entries", "controllers", "leaderless", "ping", "plea", "closed", "launcher_hello", "lost", "stop_request", "traced", "node_ready", "replace", "notice", "outcome", "evict", "promote", "absent", "roll", "release", "note")
    TERM_FIELD_NUMBER: _ClassVar[int]
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    HELLO_FIELD_NUMBER: _ClassVar[int]
    READY_FIELD_NUMBER: _ClassVar[int]
    FAULT_FIELD_NUMBER: _ClassVar[int]
    REPLY_FIELD_NUMBER: _ClassVar[int]
    COMMITTED_FIELD_NUMBER: _ClassVar[int]
    HEARTBEAT_FIELD_NUMBER: _ClassVar[int]
    GOODBYE_FIELD_NUMBER: _ClassVar[int]
    ENTRY_FIELD_NUMBER: _ClassVar[int]
    LOOKUP_FIELD_NUMBER: _ClassVar[int]
    DONE_FIELD_NUMBER: _ClassVar[int]
    DIFFERING_FIELD_NUMBER: _ClassVar[int]
    INEXACT_FIELD_NUMBER: _ClassVar[int]
    WELCOME_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    ORDER_FIELD_NUMBER: _ClassVar[int]
    ENTRIES_FIELD_NUMBER: _ClassVar[int]
    CONTROLLERS_FIELD_NUMBER: _ClassVar[int]
    LEADERLESS_FIELD_NUMBER: _ClassVar[int]
    PING_FIELD_NUMBER: _ClassVar[int]
    PLEA_FIELD_NUMBER: _ClassVar[int]
    CLOSED_FIELD_NUMBER: _ClassVar[int]
    LAUNCHER_HELLO_FIELD_NUMBER: _ClassVar[int]
    LOST_FIELD_NUMBER: _ClassVar[int]
    STOP_REQUEST_FIELD_NUMBER: _ClassVar[int]
    TRACED_FIELD_NUMBER: _ClassVar[int]
    NODE_READY_FIELD_NUMBER: _ClassVar[int]
    REPLACE_FIELD_NUMBER: _ClassVar[int]
    NOTICE_FIELD_NUMBER: _ClassVar[int]
    OUTCOME_FIELD_NUMBER: _ClassVar[int]
    EVICT_FIELD_NUMBER: _ClassVar[int]
    PROMOTE_FIELD_NUMBER: _ClassVar[int]
    ABSENT_FIELD_NUMBER: _ClassVar[int]
    ROLL_FIELD_NUMBER: _ClassVar[int]
    RELEASE_FIELD_NUMBER: _ClassVar[int]
    NOTE_FIELD_NUMBER: _ClassVar[int]
    term: int
    generation: int
    incarnation: int
    hello: Hello
    ready: Ready
    fault: Fault
    reply: Reply
    committed: Committed
    heartbeat: Heartbeat
    goodbye: Goodbye
    entry: Entry
    lookup: Lookup
    done: Done
    differing: Differing
    inexact: Inexact
    welcome: Welcome
    refusal: Refusal
    order: Order
    entries: Entries
    controllers: Controllers
    leaderless: Leaderless
    ping: Ping
    plea: Plea
    closed: Closed
    launcher_hello: LauncherHello
    lost: Lost
    stop_request: StopRequest
    traced: Traced
    node_ready: NodeReady
    replace: Replace
    notice: Notice
    outcome: Outcome
    evict: Evict
    promote: Promote
    absent: Absent
    roll: Roll
    release: Release
    note: Note
    def __init__(self, term: _Optional[int] = ..., generation: _Optional[int] = ..., incarnation: _Optional[int] = ..., hello: _Optional[_Union[Hello, _Mapping]] = ..., ready: _Optional[_Union[Ready, _Mapping]] = ..., fault: _Optional[_Union[Fault, _Mapping]] = ..., reply: _Optional[_Union[Reply, _Mapping]] = ..., committed: _Optional[_Union[Committed, _Mapping]] = ..., heartbeat: _Optional[_Union[Heartbeat, _Mapping]] = ..., goodbye: _Optional[_Union[Goodbye, _Mapping]] = ..., entry: _Optional[_Union[Entry, _Mapping]] = ..., lookup: _Optional[_Union[Lookup, _Mapping]] = ..., done: _Optional[_Union[Done, _Mapping]] = ..., differing: _Optional[_Union[Differing, _Mapping]] = ..., inexact: _Optional[_Union[Inexact, _Mapping]] = ..., welcome: _Optional[_Union[Welcome, _Mapping]] = ..., refusal: _Optional[_Union[Refusal, _Mapping]] = ..., order: _Optional[_Union[Order, _Mapping]] = ..., entries: _Optional[_Union[Entries, _Mapping]] = ..., controllers: _Optional[_Union[Controllers, _Mapping]] = ..., leaderless: _Optional[_Union[Leaderless, _Mapping]] = ..., ping: _Optional[_Union[Ping, _Mapping]] = ..., plea: _Optional[_Union[Plea, _Mapping]] = ..., closed: _Optional[_Union[Closed, _Mapping]] = ..., launcher_hello: _Optional[_Union[LauncherHello, _Mapping]] = ..., lost: _Optional[_Union[Lost, _Mapping]] = ..., stop_request: _Optional[_Union[StopRequest, _Mapping]] = ..., traced: _Optional[_Union[Traced, _Mapping]] = ..., node_ready: _Optional[_Union[NodeReady, _Mapping]] = ..., replace: _Optional[_Union[Replace, _Mapping]] = ..., notice: _Optional[_Union[Notice, _Mapping]] = ..., outcome: _Optional[_Union[Outcome, _Mapping]] = ..., evict: _Optional[_Union[Evict, _Mapping]] = ..., promote: _Optional[_Union[Promote, _Mapping]] = ..., absent: _Optional[_Union[Absent, _Mapping]] = ..., roll: _Optional[_Union[Roll, _Mapping]] = ..., release: _Optional[_Union[Release, _Mapping]] = ..., note: _Optional[_Union[Note, _Mapping]] = ...) -> None: ...

class Declaration(_message.Message):
    __slots__ = ("spans", "count", "shift")
    SPANS_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    SHIFT_FIELD_NUMBER: _ClassVar[int]
    spans: _containers.RepeatedScalarFieldContainer[int]
    count: int
    shift: int
    def __init__(self, spans: _Optional[_Iterable[int]] = ..., count: _Optional[int] = ..., shift: _Optional[int] = ...) -> None: ...

class PrivateCopy(_message.Message):
    __slots__ = ("owner", "step", "exact")
    OWNER_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    EXACT_FIELD_NUMBER: _ClassVar[int]
    owner: int
    step: int
    exact: bool
    def __init__(self, owner: _Optional[int] = ..., step: _Optional[int] = ..., exact: bool = ...) -> None: ...

class MemoryCopy(_message.Message):
    __slots__ = ("owner", "step", "generation", "kinds", "inexact")
    OWNER_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    KINDS_FIELD_NUMBER: _ClassVar[int]
    INEXACT_FIELD_NUMBER: _ClassVar[int]
    owner: int
    step: int
    generation: int
    kinds: _containers.RepeatedScalarFieldContainer[int]
    inexact: str
    def __init__(self, owner: _Optional[int] = ..., step: _Optional[int] = ..., generation: _Optional[int] = ..., kinds: _Optional[_Iterable[int]] = ..., inexact: _Optional[str] = ...) -> None: ...

class Checksums(_message.Message):
    __slots__ = ("step", "values")
    STEP_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    step: int
    values: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, step: _Optional[int] = ..., values: _Optional[_Iterable[int]] = ...) -> None: ...

class Wait(_message.Message):
    __slots__ = ("call", "group", "number", "serial", "seconds", "limit_s", "peers")
    CALL_FIELD_NUMBER: _ClassVar[int]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    SERIAL_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    LIMIT_S_FIELD_NUMBER: _ClassVar[int]
    PEERS_FIELD_NUMBER: _ClassVar[int]
    call: str
    group: str
    number: int
    serial: int
    seconds: float
    limit_s: float
    peers: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, call: _Optional[str] = ..., group: _Optional[str] = ..., number: _Optional[int] = ..., serial: _Optional[int] = ..., seconds: _Optional[float] = ..., limit_s: _Optional[float] = ..., peers: _Optional[_Iterable[int]] = ...) -> None: ...

class Holdings(_message.Message):
    __slots__ = ("steps", "after_gate", "salvage", "reached", "private", "inexact", "leaving", "replaceable", "corrupted", "checksums", "verified", "stuck_in", "rigid", "memory", "unshared")
    STEPS_FIELD_NUMBER: _ClassVar[int]
    AFTER_GATE_FIELD_NUMBER: _ClassVar[int]
    SALVAGE_FIELD_NUMBER: _ClassVar[int]
    REACHED_FIELD_NUMBER: _ClassVar[int]
    PRIVATE_FIELD_NUMBER: _ClassVar[int]
    INEXACT_FIELD_NUMBER: _ClassVar[int]
    LEAVING_FIELD_NUMBER: _ClassVar[int]
    REPLACEABLE_FIELD_NUMBER: _ClassVar[int]
    CORRUPTED_FIELD_NUMBER: _ClassVar[int]
    CHECKSUMS_FIELD_NUMBER: _ClassVar[int]
    VERIFIED_FIELD_NUMBER: _ClassVar[int]
    STUCK_IN_FIELD_NUMBER: _ClassVar[int]
    RIGID_FIELD_NUMBER: _ClassVar[int]
    MEMORY_FIELD_NUMBER: _ClassVar[int]
    UNSHARED_FIELD_NUMBER: _ClassVar[int]
    steps: _containers.RepeatedScalarFieldContainer[int]
    after_gate: int
    salvage: int
    reached: int
    private: _containers.RepeatedCompositeFieldContainer[PrivateCopy]
    inexact: str
    leaving: str
    replaceable: bool
    corrupted: bool
    checksums: _containers.RepeatedCompositeFieldContainer[Checksums]
    verified: int
    stuck_in: Wait
    rigid: str
    memory: _containers.RepeatedCompositeFieldContainer[MemoryCopy]
    unshared: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, steps: _Optional[_Iterable[int]] = ..., after_gate: _Optional[int] = ..., salvage: _Optional[int] = ..., reached: _Optional[int] = ..., private: _Optional[_Iterable[_Union[PrivateCopy, _Mapping]]] = ..., inexact: _Optional[str] = ..., leaving: _Optional[str] = ..., replaceable: bool = ..., corrupted: bool = ..., checksums: _Optional[_Iterable[_Union[Checksums, _Mapping]]] = ..., verified: _Optional[int] = ..., stuck_in: _Optional[_Union[Wait, _Mapping]] = ..., rigid: _Optional[str] = ..., memory: _Optional[_Iterable[_Union[MemoryCopy, _Mapping]]] = ..., unshared: _Optional[_Iterable[int]] = ...) -> None: ...

class Transfer(_message.Message):
    __slots__ = ("kind", "source", "destination", "part", "parts", "owner")
    KIND_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    DESTINATION_FIELD_NUMBER: _ClassVar[int]
    PART_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    OWNER_FIELD_NUMBER: _ClassVar[int]
    kind: int
    source: int
    destination: int
    part: int
    parts: int
    owner: int
    def __init__(self, kind: _Optional[int] = ..., source: _Optional[int] = ..., destination: _Optional[int] = ..., part: _Optional[int] = ..., parts: _Optional[int] = ..., owner: _Optional[int] = ...) -> None: ...

class PrivateTransfer(_message.Message):
    __slots__ = ("owner", "source", "destination")
    OWNER_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    DESTINATION_FIELD_NUMBER: _ClassVar[int]
    owner: int
    source: int
    destination: int
    def __init__(self, owner: _Optional[int] = ..., source: _Optional[int] = ..., destination: _Optional[int] = ...) -> None: ...

class Carry(_message.Message):
    __slots__ = ("rank", "carrier")
    RANK_FIELD_NUMBER: _ClassVar[int]
    CARRIER_FIELD_NUMBER: _ClassVar[int]
    rank: int
    carrier: int
    def __init__(self, rank: _Optional[int] = ..., carrier: _Optional[int] = ...) -> None: ...

class Savers(_message.Message):
    __slots__ = ("kind", "ranks")
    KIND_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    kind: int
    ranks: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, kind: _Optional[int] = ..., ranks: _Optional[_Iterable[int]] = ...) -> None: ...

class Hello(_message.Message):
    __slots__ = ("rank", "world_size", "host", "pid", "incarnation", "protocol", "token", "run")
    RANK_FIELD_NUMBER: _ClassVar[int]
    WORLD_SIZE_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    rank: int
    world_size: int
    host: str
    pid: int
    incarnation: int
    protocol: int
    token: int
    run: str
    def __init__(self, rank: _Optional[int] = ..., world_size: _Optional[int] = ..., host: _Optional[str] = ..., pid: _Optional[int] = ..., incarnation: _Optional[int] = ..., protocol: _Optional[int] = ..., token: _Optional[int] = ..., run: _Optional[str] = ...) -> None: ...

class Ready(_message.Message):
    __slots__ = ("groups", "has_private_state", "setup_record", "can_reload", "can_shrink", "donors", "keeps_memory", "whole_replicas")
    GROUPS_FIELD_NUMBER: _ClassVar[int]
    HAS_PRIVATE_STATE_FIELD_NUMBER: _ClassVar[int]
    SETUP_RECORD_FIELD_NUMBER: _ClassVar[int]
    CAN_RELOAD_FIELD_NUMBER: _ClassVar[int]
    CAN_SHRINK_FIELD_NUMBER: _ClassVar[int]
    DONORS_FIELD_NUMBER: _ClassVar[int]
    KEEPS_MEMORY_FIELD_NUMBER: _ClassVar[int]
    WHOLE_REPLICAS_FIELD_NUMBER: _ClassVar[int]
    groups: _containers.RepeatedCompositeFieldContainer[Declaration]
    has_private_state: bool
    setup_record: bytes
    can_reload: bool
    can_shrink: bool
    donors: int
    keeps_memory: bool
    whole_replicas: bool
    def __init__(self, groups: _Optional[_Iterable[_Union[Declaration, _Mapping]]] = ..., has_private_state: bool = ..., setup_record: _Optional[bytes] = ..., can_reload: bool = ..., can_shrink: bool = ..., donors: _Optional[int] = ..., keeps_memory: bool = ..., whole_replicas: bool = ...) -> None: ...

class Fault(_message.Message):
    __slots__ = ("step", "summary", "traceback", "location", "kind")
    STEP_FIELD_NUMBER: _ClassVar[int]
    SUMMARY_FIELD_NUMBER: _ClassVar[int]
    TRACEBACK_FIELD_NUMBER: _ClassVar[int]
    LOCATION_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    step: int
    summary: str
    traceback: str
    location: str
    kind: str
    def __init__(self, step: _Optional[int] = ..., summary: _Optional[str] = ..., traceback: _Optional[str] = ..., location: _Optional[str] = ..., kind: _Optional[str] = ...) -> None: ...

class Received(_message.Message):
    __slots__ = ("size", "seconds", "route")
    SIZE_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    ROUTE_FIELD_NUMBER: _ClassVar[int]
    size: int
    seconds: float
    route: str
    def __init__(self, size: _Optional[int] = ..., seconds: _Optional[float] = ..., route: _Optional[str] = ...) -> None: ...

class Reply(_message.Message):
    __slots__ = ("order", "error", "holdings", "inexact", "checksums", "missed_at", "boundary", "received")
    ORDER_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    HOLDINGS_FIELD_NUMBER: _ClassVar[int]
    INEXACT_FIELD_NUMBER: _ClassVar[int]
    CHECKSUMS_FIELD_NUMBER: _ClassVar[int]
    MISSED_AT_FIELD_NUMBER: _ClassVar[int]
    BOUNDARY_FIELD_NUMBER: _ClassVar[int]
    RECEIVED_FIELD_NUMBER: _ClassVar[int]
    order: int
    error: Fault
    holdings: Holdings
    inexact: str
    checksums: Checksums
    missed_at: int
    boundary: int
    received: Received
    def __init__(self, order: _Optional[int] = ..., error: _Optional[_Union[Fault, _Mapping]] = ..., holdings: _Optional[_Union[Holdings, _Mapping]] = ..., inexact: _Optional[str] = ..., checksums: _Optional[_Union[Checksums, _Mapping]] = ..., missed_at: _Optional[int] = ..., boundary: _Optional[int] = ..., received: _Optional[_Union[Received, _Mapping]] = ...) -> None: ...

class Committed(_message.Message):
    __slots__ = ("step", "skipped")
    STEP_FIELD_NUMBER: _ClassVar[int]
    SKIPPED_FIELD_NUMBER: _ClassVar[int]
    step: int
    skipped: bool
    def __init__(self, step: _Optional[int] = ..., skipped: bool = ...) -> None: ...

class Heartbeat(_message.Message):
    __slots__ = ("step", "wait", "excused_s", "work_s", "work_steps", "calls", "probe", "phase", "stack", "received")
    STEP_FIELD_NUMBER: _ClassVar[int]
    WAIT_FIELD_NUMBER: _ClassVar[int]
    EXCUSED_S_FIELD_NUMBER: _ClassVar[int]
    WORK_S_FIELD_NUMBER: _ClassVar[int]
    WORK_STEPS_FIELD_NUMBER: _ClassVar[int]
    CALLS_FIELD_NUMBER: _ClassVar[int]
    PROBE_FIELD_NUMBER: _ClassVar[int]
    PHASE_FIELD_NUMBER: _ClassVar[int]
    STACK_FIELD_NUMBER: _ClassVar[int]
    RECEIVED_FIELD_NUMBER: _ClassVar[int]
    step: int
    wait: Wait
    excused_s: float
    work_s: float
    work_steps: int
    calls: int
    probe: int
    phase: str
    stack: str
    received: int
    def __init__(self, step: _Optional[int] = ..., wait: _Optional[_Union[Wait, _Mapping]] = ..., excused_s: _Optional[float] = ..., work_s: _Optional[float] = ..., work_steps: _Optional[int] = ..., calls: _Optional[int] = ..., probe: _Optional[int] = ..., phase: _Optional[str] = ..., stack: _Optional[str] = ..., received: _Optional[int] = ...) -> None: ...

class Differing(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Inexact(_message.Message):
    __slots__ = ("reason",)
    REASON_FIELD_NUMBER: _ClassVar[int]
    reason: str
    def __init__(self, reason: _Optional[str] = ...) -> None: ...

class Done(_message.Message):
    __slots__ = ("step",)
    STEP_FIELD_NUMBER: _ClassVar[int]
    step: int
    def __init__(self, step: _Optional[int] = ...) -> None: ...

class Goodbye(_message.Message):
    __slots__ = ("step",)
    STEP_FIELD_NUMBER: _ClassVar[int]
    step: int
    def __init__(self, step: _Optional[int] = ...) -> None: ...

class Welcome(_message.Message):
    __slots__ = ("incarnation", "heartbeat_s", "replacement", "step", "checkpoint", "setup_record", "run", "controllers", "saving", "quorum_timeout_s", "controller_timeout_s", "shared", "world_size", "node")
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    HEARTBEAT_S_FIELD_NUMBER: _ClassVar[int]
    REPLACEMENT_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
    SETUP_RECORD_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    CONTROLLERS_FIELD_NUMBER: _ClassVar[int]
    SAVING_FIELD_NUMBER: _ClassVar[int]
    QUORUM_TIMEOUT_S_FIELD_NUMBER: _ClassVar[int]
    CONTROLLER_TIMEOUT_S_FIELD_NUMBER: _ClassVar[int]
    SHARED_FIELD_NUMBER: _ClassVar[int]
    WORLD_SIZE_FIELD_NUMBER: _ClassVar[int]
    NODE_FIELD_NUMBER: _ClassVar[int]
    incarnation: int
    heartbeat_s: float
    replacement: bool
    step: int
    checkpoint: str
    setup_record: bytes
    run: str
    controllers: _containers.RepeatedScalarFieldContainer[str]
    saving: bool
    quorum_timeout_s: float
    controller_timeout_s: float
    shared: str
    world_size: int
    node: str
    def __init__(self, incarnation: _Optional[int] = ..., heartbeat_s: _Optional[float] = ..., replacement: bool = ..., step: _Optional[int] = ..., checkpoint: _Optional[str] = ..., setup_record: _Optional[bytes] = ..., run: _Optional[str] = ..., controllers: _Optional[_Iterable[str]] = ..., saving: bool = ..., quorum_timeout_s: _Optional[float] = ..., controller_timeout_s: _Optional[float] = ..., shared: _Optional[str] = ..., world_size: _Optional[int] = ..., node: _Optional[str] = ...) -> None: ...

class Controllers(_message.Message):
    __slots__ = ("addresses",)
    ADDRESSES_FIELD_NUMBER: _ClassVar[int]
    addresses: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, addresses: _Optional[_Iterable[str]] = ...) -> None: ...

class Leaderless(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Ping(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Plea(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Closed(_message.Message):
    __slots__ = ("for_good",)
    FOR_GOOD_FIELD_NUMBER: _ClassVar[int]
    for_good: bool
    def __init__(self, for_good: bool = ...) -> None: ...

class Refusal(_message.Message):
    __slots__ = ("reason", "saving")
    REASON_FIELD_NUMBER: _ClassVar[int]
    SAVING_FIELD_NUMBER: _ClassVar[int]
    reason: str
    saving: bool
    def __init__(self, reason: _Optional[str] = ..., saving: bool = ...) -> None: ...

class Order(_message.Message):
    __slots__ = ("number", "actions", "timeout_s", "step", "transfers", "private", "savers", "checkpoints", "inexact", "failure", "signal", "keep", "checksum_every", "checksum_until", "skip", "check_gradients", "movable", "carried", "growing", "parameter", "attempt", "recalled")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    ACTIONS_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_S_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    TRANSFERS_FIELD_NUMBER: _ClassVar[int]
    PRIVATE_FIELD_NUMBER: _ClassVar[int]
    SAVERS_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINTS_FIELD_NUMBER: _ClassVar[int]
    INEXACT_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    SIGNAL_FIELD_NUMBER: _ClassVar[int]
    KEEP_FIELD_NUMBER: _ClassVar[int]
    CHECKSUM_EVERY_FIELD_NUMBER: _ClassVar[int]
    CHECKSUM_UNTIL_FIELD_NUMBER: _ClassVar[int]
    SKIP_FIELD_NUMBER: _ClassVar[int]
    CHECK_GRADIENTS_FIELD_NUMBER: _ClassVar[int]
    MOVABLE_FIELD_NUMBER: _ClassVar[int]
    CARRIED_FIELD_NUMBER: _ClassVar[int]
    GROWING_FIELD_NUMBER: _ClassVar[int]
    PARAMETER_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    RECALLED_FIELD_NUMBER: _ClassVar[int]
    number: int
    actions: _containers.RepeatedScalarFieldContainer[str]
    timeout_s: float
    step: int
    transfers: _containers.RepeatedCompositeFieldContainer[Transfer]
    private: _containers.RepeatedCompositeFieldContainer[PrivateTransfer]
    savers: _containers.RepeatedCompositeFieldContainer[Savers]
    checkpoints: str
    inexact: str
    failure: str
    signal: int
    keep: int
    checksum_every: int
    checksum_until: int
    skip: bool
    check_gradients: bool
    movable: bool
    carried: _containers.RepeatedCompositeFieldContainer[Carry]
    growing: bool
    parameter: str
    attempt: int
    recalled: int
    def __init__(self, number: _Optional[int] = ..., actions: _Optional[_Iterable[str]] = ..., timeout_s: _Optional[float] = ..., step: _Optional[int] = ..., transfers: _Optional[_Iterable[_Union[Transfer, _Mapping]]] = ..., private: _Optional[_Iterable[_Union[PrivateTransfer, _Mapping]]] = ..., savers: _Optional[_Iterable[_Union[Savers, _Mapping]]] = ..., checkpoints: _Optional[str] = ..., inexact: _Optional[str] = ..., failure: _Optional[str] = ..., signal: _Optional[int] = ..., keep: _Optional[int] = ..., checksum_every: _Optional[int] = ..., checksum_until: _Optional[int] = ..., skip: bool = ..., check_gradients: bool = ..., movable: bool = ..., carried: _Optional[_Iterable[_Union[Carry, _Mapping]]] = ..., growing: bool = ..., parameter: _Optional[str] = ..., attempt: _Optional[int] = ..., recalled: _Optional[int] = ...) -> None: ...

class Entry(_message.Message):
    __slots__ = ("key", "value")
    KEY_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    key: str
    value: bytes
    def __init__(self, key: _Optional[str] = ..., value: _Optional[bytes] = ...) -> None: ...

class Lookup(_message.Message):
    __slots__ = ("keys",)
    KEYS_FIELD_NUMBER: _ClassVar[int]
    keys: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, keys: _Optional[_Iterable[str]] = ...) -> None: ...

class Entries(_message.Message):
    __slots__ = ("entries",)
    ENTRIES_FIELD_NUMBER: _ClassVar[int]
    entries: _containers.RepeatedCompositeFieldContainer[Entry]
    def __init__(self, entries: _Optional[_Iterable[_Union[Entry, _Mapping]]] = ...) -> None: ...

class LauncherHello(_message.Message):
    __slots__ = ("ranks", "world_size", "spares", "host", "node_rank", "master", "controller", "protocol", "token", "run", "job_id", "program")
    RANKS_FIELD_NUMBER: _ClassVar[int]
    WORLD_SIZE_FIELD_NUMBER: _ClassVar[int]
    SPARES_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    NODE_RANK_FIELD_NUMBER: _ClassVar[int]
    MASTER_FIELD_NUMBER: _ClassVar[int]
    CONTROLLER_FIELD_NUMBER: _ClassVar[int]
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    JOB_ID_FIELD_NUMBER: _ClassVar[int]
    PROGRAM_FIELD_NUMBER: _ClassVar[int]
    ranks: int
    world_size: int
    spares: int
    host: str
    node_rank: int
    master: str
    controller: str
    protocol: int
    token: int
    run: str
    job_id: str
    program: str
    def __init__(self, ranks: _Optional[int] = ..., world_size: _Optional[int] = ..., spares: _Optional[int] = ..., host: _Optional[str] = ..., node_rank: _Optional[int] = ..., master: _Optional[str] = ..., controller: _Optional[str] = ..., protocol: _Optional[int] = ..., token: _Optional[int] = ..., run: _Optional[str] = ..., job_id: _Optional[str] = ..., program: _Optional[str] = ...) -> None: ...

class NodeReady(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Lost(_message.Message):
    __slots__ = ("rank", "incarnation", "cause", "exit_code", "stack", "category", "waited_s")
    RANK_FIELD_NUMBER: _ClassVar[int]
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    CAUSE_FIELD_NUMBER: _ClassVar[int]
    EXIT_CODE_FIELD_NUMBER: _ClassVar[int]
    STACK_FIELD_NUMBER: _ClassVar[int]
    CATEGORY_FIELD_NUMBER: _ClassVar[int]
    WAITED_S_FIELD_NUMBER: _ClassVar[int]
    rank: int
    incarnation: int
    cause: str
    exit_code: int
    stack: str
    category: str
    waited_s: float
    def __init__(self, rank: _Optional[int] = ..., incarnation: _Optional[int] = ..., cause: _Optional[str] = ..., exit_code: _Optional[int] = ..., stack: _Optional[str] = ..., category: _Optional[str] = ..., waited_s: _Optional[float] = ...) -> None: ...

class Traced(_message.Message):
    __slots__ = ("ranks", "traced")
    RANKS_FIELD_NUMBER: _ClassVar[int]
    TRACED_FIELD_NUMBER: _ClassVar[int]
    ranks: _containers.RepeatedScalarFieldContainer[int]
    traced: bool
    def __init__(self, ranks: _Optional[_Iterable[int]] = ..., traced: bool = ...) -> None: ...

class StopRequest(_message.Message):
    __slots__ = ("reason", "signal")
    REASON_FIELD_NUMBER: _ClassVar[int]
    SIGNAL_FIELD_NUMBER: _ClassVar[int]
    reason: str
    signal: int
    def __init__(self, reason: _Optional[str] = ..., signal: _Optional[int] = ...) -> None: ...

class Replace(_message.Message):
    __slots__ = ("rank", "incarnation", "beside", "node", "master")
    RANK_FIELD_NUMBER: _ClassVar[int]
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    BESIDE_FIELD_NUMBER: _ClassVar[int]
    NODE_FIELD_NUMBER: _ClassVar[int]
    MASTER_FIELD_NUMBER: _ClassVar[int]
    rank: int
    incarnation: int
    beside: bool
    node: str
    master: str
    def __init__(self, rank: _Optional[int] = ..., incarnation: _Optional[int] = ..., beside: bool = ..., node: _Optional[str] = ..., master: _Optional[str] = ...) -> None: ...

class Roll(_message.Message):
    __slots__ = ("processes",)
    PROCESSES_FIELD_NUMBER: _ClassVar[int]
    processes: _containers.RepeatedCompositeFieldContainer[Replace]
    def __init__(self, processes: _Optional[_Iterable[_Union[Replace, _Mapping]]] = ...) -> None: ...

class Promote(_message.Message):
    __slots__ = ("rank", "incarnation")
    RANK_FIELD_NUMBER: _ClassVar[int]
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    rank: int
    incarnation: int
    def __init__(self, rank: _Optional[int] = ..., incarnation: _Optional[int] = ...) -> None: ...

class Evict(_message.Message):
    __slots__ = ("rank", "incarnation", "gently")
    RANK_FIELD_NUMBER: _ClassVar[int]
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    GENTLY_FIELD_NUMBER: _ClassVar[int]
    rank: int
    incarnation: int
    gently: bool
    def __init__(self, rank: _Optional[int] = ..., incarnation: _Optional[int] = ..., gently: bool = ...) -> None: ...

class Absent(_message.Message):
    __slots__ = ("ranks",)
    RANKS_FIELD_NUMBER: _ClassVar[int]
    ranks: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, ranks: _Optional[_Iterable[int]] = ...) -> None: ...

class Notice(_message.Message):
    __slots__ = ("text", "details", "data")
    TEXT_FIELD_NUMBER: _ClassVar[int]
    DETAILS_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    text: str
    details: str
    data: str
    def __init__(self, text: _Optional[str] = ..., details: _Optional[str] = ..., data: _Optional[str] = ...) -> None: ...

class Summary(_message.Message):
    __slots__ = ("first_step", "step", "incidents", "elapsed_s", "lost_s", "paused_s")
    FIRST_STEP_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    INCIDENTS_FIELD_NUMBER: _ClassVar[int]
    ELAPSED_S_FIELD_NUMBER: _ClassVar[int]
    LOST_S_FIELD_NUMBER: _ClassVar[int]
    PAUSED_S_FIELD_NUMBER: _ClassVar[int]
    first_step: int
    step: int
    incidents: int
    elapsed_s: float
    lost_s: float
    paused_s: float
    def __init__(self, first_step: _Optional[int] = ..., step: _Optional[int] = ..., incidents: _Optional[int] = ..., elapsed_s: _Optional[float] = ..., lost_s: _Optional[float] = ..., paused_s: _Optional[float] = ...) -> None: ...

class Outcome(_message.Message):
    __slots__ = ("failure", "traceback", "saved_step", "requeue", "stopped", "wants_nodes", "summary")
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    TRACEBACK_FIELD_NUMBER: _ClassVar[int]
    SAVED_STEP_FIELD_NUMBER: _ClassVar[int]
    REQUEUE_FIELD_NUMBER: _ClassVar[int]
    STOPPED_FIELD_NUMBER: _ClassVar[int]
    WANTS_NODES_FIELD_NUMBER: _ClassVar[int]
    SUMMARY_FIELD_NUMBER: _ClassVar[int]
    failure: str
    traceback: str
    saved_step: int
    requeue: bool
    stopped: bool
    wants_nodes: bool
    summary: Summary
    def __init__(self, failure: _Optional[str] = ..., traceback: _Optional[str] = ..., saved_step: _Optional[int] = ..., requeue: bool = ..., stopped: bool = ..., wants_nodes: bool = ..., summary: _Optional[_Union[Summary, _Mapping]] = ...) -> None: ...

class Release(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Stamp(_message.Message):
    __slots__ = ("term", "index")
    TERM_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    term: int
    index: int
    def __init__(self, term: _Optional[int] = ..., index: _Optional[int] = ...) -> None: ...

class Note(_message.Message):
    __slots__ = ("kind", "sender", "run", "term", "stamp", "leader", "since", "entries", "voters", "outgoing", "silence_s", "part", "more")
    KIND_FIELD_NUMBER: _ClassVar[int]
    SENDER_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    TERM_FIELD_NUMBER: _ClassVar[int]
    STAMP_FIELD_NUMBER: _ClassVar[int]
    LEADER_FIELD_NUMBER: _ClassVar[int]
    SINCE_FIELD_NUMBER: _ClassVar[int]
    ENTRIES_FIELD_NUMBER: _ClassVar[int]
    VOTERS_FIELD_NUMBER: _ClassVar[int]
    OUTGOING_FIELD_NUMBER: _ClassVar[int]
    SILENCE_S_FIELD_NUMBER: _ClassVar[int]
    PART_FIELD_NUMBER: _ClassVar[int]
    MORE_FIELD_NUMBER: _ClassVar[int]
    kind: str
    sender: str
    run: str
    term: int
    stamp: Stamp
    leader: str
    since: Stamp
    entries: _containers.RepeatedCompositeFieldContainer[Entry]
    voters: _containers.RepeatedScalarFieldContainer[str]
    outgoing: _containers.RepeatedScalarFieldContainer[str]
    silence_s: float
    part: int
    more: bool
    def __init__(self, kind: _Optional[str] = ..., sender: _Optional[str] = ..., run: _Optional[str] = ..., term: _Optional[int] = ..., stamp: _Optional[_Union[Stamp, _Mapping]] = ..., leader: _Optional[str] = ..., since: _Optional[_Union[Stamp, _Mapping]] = ..., entries: _Optional[_Iterable[_Union[Entry, _Mapping]]] = ..., voters: _Optional[_Iterable[str]] = ..., outgoing: _Optional[_Iterable[str]] = ..., silence_s: _Optional[float] = ..., part: _Optional[int] = ..., more: bool = ...) -> None: ...
