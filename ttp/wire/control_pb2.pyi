from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Envelope(_message.Message):
    __slots__ = ("term", "generation", "incarnation", "hello", "ready", "fault", "reply", "committed", "heartbeat", "goodbye", "entry", "lookup", "done", "differing", "inexact", "welcome", "refusal", "order", "entries", "launcher_hello", "lost", "stop_request", "traced", "replace", "notice", "outcome", "evict", "promote", "absent")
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
    LAUNCHER_HELLO_FIELD_NUMBER: _ClassVar[int]
    LOST_FIELD_NUMBER: _ClassVar[int]
    STOP_REQUEST_FIELD_NUMBER: _ClassVar[int]
    TRACED_FIELD_NUMBER: _ClassVar[int]
    REPLACE_FIELD_NUMBER: _ClassVar[int]
    NOTICE_FIELD_NUMBER: _ClassVar[int]
    OUTCOME_FIELD_NUMBER: _ClassVar[int]
    EVICT_FIELD_NUMBER: _ClassVar[int]
    PROMOTE_FIELD_NUMBER: _ClassVar[int]
    ABSENT_FIELD_NUMBER: _ClassVar[int]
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
    launcher_hello: LauncherHello
    lost: Lost
    stop_request: StopRequest
    traced: Traced
    replace: Replace
    notice: Notice
    outcome: Outcome
    evict: Evict
    promote: Promote
    absent: Absent
    def __init__(self, term: _Optional[int] = ..., generation: _Optional[int] = ..., incarnation: _Optional[int] = ..., hello: _Optional[_Union[Hello, _Mapping]] = ..., ready: _Optional[_Union[Ready, _Mapping]] = ..., fault: _Optional[_Union[Fault, _Mapping]] = ..., reply: _Optional[_Union[Reply, _Mapping]] = ..., committed: _Optional[_Union[Committed, _Mapping]] = ..., heartbeat: _Optional[_Union[Heartbeat, _Mapping]] = ..., goodbye: _Optional[_Union[Goodbye, _Mapping]] = ..., entry: _Optional[_Union[Entry, _Mapping]] = ..., lookup: _Optional[_Union[Lookup, _Mapping]] = ..., done: _Optional[_Union[Done, _Mapping]] = ..., differing: _Optional[_Union[Differing, _Mapping]] = ..., inexact: _Optional[_Union[Inexact, _Mapping]] = ..., welcome: _Optional[_Union[Welcome, _Mapping]] = ..., refusal: _Optional[_Union[Refusal, _Mapping]] = ..., order: _Optional[_Union[Order, _Mapping]] = ..., entries: _Optional[_Union[Entries, _Mapping]] = ..., launcher_hello: _Optional[_Union[LauncherHello, _Mapping]] = ..., lost: _Optional[_Union[Lost, _Mapping]] = ..., stop_request: _Optional[_Union[StopRequest, _Mapping]] = ..., traced: _Optional[_Union[Traced, _Mapping]] = ..., replace: _Optional[_Union[Replace, _Mapping]] = ..., notice: _Optional[_Union[Notice, _Mapping]] = ..., outcome: _Optional[_Union[Outcome, _Mapping]] = ..., evict: _Optional[_Union[Evict, _Mapping]] = ..., promote: _Optional[_Union[Promote, _Mapping]] = ..., absent: _Optional[_Union[Absent, _Mapping]] = ...) -> None: ...

class ReplicaGroup(_message.Message):
    __slots__ = ("ranks", "count", "shift")
    RANKS_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    SHIFT_FIELD_NUMBER: _ClassVar[int]
    ranks: _containers.RepeatedScalarFieldContainer[int]
    count: int
    shift: int
    def __init__(self, ranks: _Optional[_Iterable[int]] = ..., count: _Optional[int] = ..., shift: _Optional[int] = ...) -> None: ...

class PrivateCopy(_message.Message):
    __slots__ = ("owner", "step", "exact")
    OWNER_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    EXACT_FIELD_NUMBER: _ClassVar[int]
    owner: int
    step: int
    exact: bool
    def __init__(self, owner: _Optional[int] = ..., step: _Optional[int] = ..., exact: bool = ...) -> None: ...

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
    __slots__ = ("steps", "after_gate", "salvage", "reached", "private", "inexact", "leaving", "replaceable", "corrupted", "checksums", "verified", "stuck_in", "rigid")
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
    def __init__(self, steps: _Optional[_Iterable[int]] = ..., after_gate: _Optional[int] = ..., salvage: _Optional[int] = ..., reached: _Optional[int] = ..., private: _Optional[_Iterable[_Union[PrivateCopy, _Mapping]]] = ..., inexact: _Optional[str] = ..., leaving: _Optional[str] = ..., replaceable: bool = ..., corrupted: bool = ..., checksums: _Optional[_Iterable[_Union[Checksums, _Mapping]]] = ..., verified: _Optional[int] = ..., stuck_in: _Optional[_Union[Wait, _Mapping]] = ..., rigid: _Optional[str] = ...) -> None: ...

class Transfer(_message.Message):
    __slots__ = ("kind", "source", "destination")
    KIND_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    DESTINATION_FIELD_NUMBER: _ClassVar[int]
    kind: int
    source: int
    destination: int
    def __init__(self, kind: _Optional[int] = ..., source: _Optional[int] = ..., destination: _Optional[int] = ...) -> None: ...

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
    __slots__ = ("rank", "world_size", "host", "pid", "incarnation", "protocol")
    RANK_FIELD_NUMBER: _ClassVar[int]
    WORLD_SIZE_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    rank: int
    world_size: int
    host: str
    pid: int
    incarnation: int
    protocol: int
    def __init__(self, rank: _Optional[int] = ..., world_size: _Optional[int] = ..., host: _Optional[str] = ..., pid: _Optional[int] = ..., incarnation: _Optional[int] = ..., protocol: _Optional[int] = ...) -> None: ...

class Ready(_message.Message):
    __slots__ = ("groups", "has_private_state", "setup_record", "can_reload", "can_shrink")
    GROUPS_FIELD_NUMBER: _ClassVar[int]
    HAS_PRIVATE_STATE_FIELD_NUMBER: _ClassVar[int]
    SETUP_RECORD_FIELD_NUMBER: _ClassVar[int]
    CAN_RELOAD_FIELD_NUMBER: _ClassVar[int]
    CAN_SHRINK_FIELD_NUMBER: _ClassVar[int]
    groups: _containers.RepeatedCompositeFieldContainer[ReplicaGroup]
    has_private_state: bool
    setup_record: bytes
    can_reload: bool
    can_shrink: bool
    def __init__(self, groups: _Optional[_Iterable[_Union[ReplicaGroup, _Mapping]]] = ..., has_private_state: bool = ..., setup_record: _Optional[bytes] = ..., can_reload: bool = ..., can_shrink: bool = ...) -> None: ...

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

class Reply(_message.Message):
    __slots__ = ("order", "error", "holdings", "inexact", "checksums", "missed_at", "boundary")
    ORDER_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    HOLDINGS_FIELD_NUMBER: _ClassVar[int]
    INEXACT_FIELD_NUMBER: _ClassVar[int]
    CHECKSUMS_FIELD_NUMBER: _ClassVar[int]
    MISSED_AT_FIELD_NUMBER: _ClassVar[int]
    BOUNDARY_FIELD_NUMBER: _ClassVar[int]
    order: int
    error: Fault
    holdings: Holdings
    inexact: str
    checksums: Checksums
    missed_at: int
    boundary: int
    def __init__(self, order: _Optional[int] = ..., error: _Optional[_Union[Fault, _Mapping]] = ..., holdings: _Optional[_Union[Holdings, _Mapping]] = ..., inexact: _Optional[str] = ..., checksums: _Optional[_Union[Checksums, _Mapping]] = ..., missed_at: _Optional[int] = ..., boundary: _Optional[int] = ...) -> None: ...

class Committed(_message.Message):
    __slots__ = ("step", "skipped")
    STEP_FIELD_NUMBER: _ClassVar[int]
    SKIPPED_FIELD_NUMBER: _ClassVar[int]
    step: int
    skipped: bool
    def __init__(self, step: _Optional[int] = ..., skipped: bool = ...) -> None: ...

class Heartbeat(_message.Message):
    __slots__ = ("step", "wait", "excused_s", "work_s", "work_steps", "calls", "probe", "phase", "stack")
    STEP_FIELD_NUMBER: _ClassVar[int]
    WAIT_FIELD_NUMBER: _ClassVar[int]
    EXCUSED_S_FIELD_NUMBER: _ClassVar[int]
    WORK_S_FIELD_NUMBER: _ClassVar[int]
    WORK_STEPS_FIELD_NUMBER: _ClassVar[int]
    CALLS_FIELD_NUMBER: _ClassVar[int]
    PROBE_FIELD_NUMBER: _ClassVar[int]
    PHASE_FIELD_NUMBER: _ClassVar[int]
    STACK_FIELD_NUMBER: _ClassVar[int]
    step: int
    wait: Wait
    excused_s: float
    work_s: float
    work_steps: int
    calls: int
    probe: int
    phase: str
    stack: str
    def __init__(self, step: _Optional[int] = ..., wait: _Optional[_Union[Wait, _Mapping]] = ..., excused_s: _Optional[float] = ..., work_s: _Optional[float] = ..., work_steps: _Optional[int] = ..., calls: _Optional[int] = ..., probe: _Optional[int] = ..., phase: _Optional[str] = ..., stack: _Optional[str] = ...) -> None: ...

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
    __slots__ = ("incarnation", "heartbeat_s", "replacement", "step", "checkpoint", "setup_record")
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    HEARTBEAT_S_FIELD_NUMBER: _ClassVar[int]
    REPLACEMENT_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
    SETUP_RECORD_FIELD_NUMBER: _ClassVar[int]
    incarnation: int
    heartbeat_s: float
    replacement: bool
    step: int
    checkpoint: str
    setup_record: bytes
    def __init__(self, incarnation: _Optional[int] = ..., heartbeat_s: _Optional[float] = ..., replacement: bool = ..., step: _Optional[int] = ..., checkpoint: _Optional[str] = ..., setup_record: _Optional[bytes] = ...) -> None: ...

class Refusal(_message.Message):
    __slots__ = ("reason",)
    REASON_FIELD_NUMBER: _ClassVar[int]
    reason: str
    def __init__(self, reason: _Optional[str] = ...) -> None: ...

class Order(_message.Message):
    __slots__ = ("number", "actions", "timeout_s", "step", "transfers", "private", "savers", "checkpoints", "inexact", "failure", "signal", "keep", "checksum_every", "checksum_until", "skip", "check_gradients", "movable", "carried", "growing", "parameter")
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
    def __init__(self, number: _Optional[int] = ..., actions: _Optional[_Iterable[str]] = ..., timeout_s: _Optional[float] = ..., step: _Optional[int] = ..., transfers: _Optional[_Iterable[_Union[Transfer, _Mapping]]] = ..., private: _Optional[_Iterable[_Union[PrivateTransfer, _Mapping]]] = ..., savers: _Optional[_Iterable[_Union[Savers, _Mapping]]] = ..., checkpoints: _Optional[str] = ..., inexact: _Optional[str] = ..., failure: _Optional[str] = ..., signal: _Optional[int] = ..., keep: _Optional[int] = ..., checksum_every: _Optional[int] = ..., checksum_until: _Optional[int] = ..., skip: bool = ..., check_gradients: bool = ..., movable: bool = ..., carried: _Optional[_Iterable[_Union[Carry, _Mapping]]] = ..., growing: bool = ..., parameter: _Optional[str] = ...) -> None: ...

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
    __slots__ = ("world_size", "ranks", "spares")
    WORLD_SIZE_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    SPARES_FIELD_NUMBER: _ClassVar[int]
    world_size: int
    ranks: _containers.RepeatedScalarFieldContainer[int]
    spares: int
    def __init__(self, world_size: _Optional[int] = ..., ranks: _Optional[_Iterable[int]] = ..., spares: _Optional[int] = ...) -> None: ...

class Lost(_message.Message):
    __slots__ = ("rank", "incarnation", "cause", "exit_code", "stack")
    RANK_FIELD_NUMBER: _ClassVar[int]
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    CAUSE_FIELD_NUMBER: _ClassVar[int]
    EXIT_CODE_FIELD_NUMBER: _ClassVar[int]
    STACK_FIELD_NUMBER: _ClassVar[int]
    rank: int
    incarnation: int
    cause: str
    exit_code: int
    stack: str
    def __init__(self, rank: _Optional[int] = ..., incarnation: _Optional[int] = ..., cause: _Optional[str] = ..., exit_code: _Optional[int] = ..., stack: _Optional[str] = ...) -> None: ...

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
    __slots__ = ("rank", "incarnation", "beside")
    RANK_FIELD_NUMBER: _ClassVar[int]
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    BESIDE_FIELD_NUMBER: _ClassVar[int]
    rank: int
    incarnation: int
    beside: bool
    def __init__(self, rank: _Optional[int] = ..., incarnation: _Optional[int] = ..., beside: bool = ...) -> None: ...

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
    __slots__ = ("text", "details")
    TEXT_FIELD_NUMBER: _ClassVar[int]
    DETAILS_FIELD_NUMBER: _ClassVar[int]
    text: str
    details: str
    def __init__(self, text: _Optional[str] = ..., details: _Optional[str] = ...) -> None: ...

class Outcome(_message.Message):
    __slots__ = ("failure", "traceback", "saved_step", "requeue", "stopped")
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    TRACEBACK_FIELD_NUMBER: _ClassVar[int]
    SAVED_STEP_FIELD_NUMBER: _ClassVar[int]
    REQUEUE_FIELD_NUMBER: _ClassVar[int]
    STOPPED_FIELD_NUMBER: _ClassVar[int]
    failure: str
    traceback: str
    saved_step: int
    requeue: bool
    stopped: bool
    def __init__(self, failure: _Optional[str] = ..., traceback: _Optional[str] = ..., saved_step: _Optional[int] = ..., requeue: bool = ..., stopped: bool = ...) -> None: ...
