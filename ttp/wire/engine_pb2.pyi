from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class StatusRequest(_message.Message):
    __slots__ = ("without_ranks",)
    WITHOUT_RANKS_FIELD_NUMBER: _ClassVar[int]
    without_ranks: bool
    def __init__(self, without_ranks: bool = ...) -> None: ...

class IncidentsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class WatchRequest(_message.Message):
    __slots__ = ("manage",)
    MANAGE_FIELD_NUMBER: _ClassVar[int]
    manage: bool
    def __init__(self, manage: bool = ...) -> None: ...

class PauseRequest(_message.Message):
    __slots__ = ("limit_s",)
    LIMIT_S_FIELD_NUMBER: _ClassVar[int]
    limit_s: float
    def __init__(self, limit_s: _Optional[float] = ...) -> None: ...

class ContinueRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class SaveRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class SaveAndStopRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class DrainRequest(_message.Message):
    __slots__ = ("ranks", "node", "shrink")
    RANKS_FIELD_NUMBER: _ClassVar[int]
    NODE_FIELD_NUMBER: _ClassVar[int]
    SHRINK_FIELD_NUMBER: _ClassVar[int]
    ranks: _containers.RepeatedScalarFieldContainer[int]
    node: str
    shrink: bool
    def __init__(self, ranks: _Optional[_Iterable[int]] = ..., node: _Optional[str] = ..., shrink: bool = ...) -> None: ...

class CancelDrainRequest(_message.Message):
    __slots__ = ("ranks", "node")
    RANKS_FIELD_NUMBER: _ClassVar[int]
    NODE_FIELD_NUMBER: _ClassVar[int]
    ranks: _containers.RepeatedScalarFieldContainer[int]
    node: str
    def __init__(self, ranks: _Optional[_Iterable[int]] = ..., node: _Optional[str] = ...) -> None: ...

class GrowRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class AllowRequest(_message.Message):
    __slots__ = ("strategies", "parameter")
    STRATEGIES_FIELD_NUMBER: _ClassVar[int]
    PARAMETER_FIELD_NUMBER: _ClassVar[int]
    strategies: _containers.RepeatedScalarFieldContainer[str]
    parameter: str
    def __init__(self, strategies: _Optional[_Iterable[str]] = ..., parameter: _Optional[str] = ...) -> None: ...

class StopTrainingRequest(_message.Message):
    __slots__ = ("faults",)
    FAULTS_FIELD_NUMBER: _ClassVar[int]
    faults: _containers.RepeatedCompositeFieldContainer[RankFault]
    def __init__(self, faults: _Optional[_Iterable[_Union[RankFault, _Mapping]]] = ...) -> None: ...

class ChooseRequest(_message.Message):
    __slots__ = ("offer", "strategy", "parameter")
    OFFER_FIELD_NUMBER: _ClassVar[int]
    STRATEGY_FIELD_NUMBER: _ClassVar[int]
    PARAMETER_FIELD_NUMBER: _ClassVar[int]
    offer: int
    strategy: str
    parameter: str
    def __init__(self, offer: _Optional[int] = ..., strategy: _Optional[str] = ..., parameter: _Optional[str] = ...) -> None: ...

class Result(_message.Message):
    __slots__ = ("text", "step")
    TEXT_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    text: str
    step: int
    def __init__(self, text: _Optional[str] = ..., step: _Optional[int] = ...) -> None: ...

class Report(_message.Message):
    __slots__ = ("registered", "fault", "stop_complete", "offer", "result", "notice")
    REGISTERED_FIELD_NUMBER: _ClassVar[int]
    FAULT_FIELD_NUMBER: _ClassVar[int]
    STOP_COMPLETE_FIELD_NUMBER: _ClassVar[int]
    OFFER_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    NOTICE_FIELD_NUMBER: _ClassVar[int]
    registered: Registered
    fault: RankFault
    stop_complete: StopComplete
    offer: Offer
    result: IncidentReport
    notice: Notice
    def __init__(self, registered: _Optional[_Union[Registered, _Mapping]] = ..., fault: _Optional[_Union[RankFault, _Mapping]] = ..., stop_complete: _Optional[_Union[StopComplete, _Mapping]] = ..., offer: _Optional[_Union[Offer, _Mapping]] = ..., result: _Optional[_Union[IncidentReport, _Mapping]] = ..., notice: _Optional[_Union[Notice, _Mapping]] = ...) -> None: ...

class Registered(_message.Message):
    __slots__ = ("rank", "host", "pid", "incarnation")
    RANK_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    rank: int
    host: str
    pid: int
    incarnation: int
    def __init__(self, rank: _Optional[int] = ..., host: _Optional[str] = ..., pid: _Optional[int] = ..., incarnation: _Optional[int] = ...) -> None: ...

class RankFault(_message.Message):
    __slots__ = ("rank", "kind", "cause", "incident")
    RANK_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    CAUSE_FIELD_NUMBER: _ClassVar[int]
    INCIDENT_FIELD_NUMBER: _ClassVar[int]
    rank: int
    kind: str
    cause: str
    incident: int
    def __init__(self, rank: _Optional[int] = ..., kind: _Optional[str] = ..., cause: _Optional[str] = ..., incident: _Optional[int] = ...) -> None: ...

class StopComplete(_message.Message):
    __slots__ = ("incident", "step")
    INCIDENT_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    incident: int
    step: int
    def __init__(self, incident: _Optional[int] = ..., step: _Optional[int] = ...) -> None: ...

class Offer(_message.Message):
    __slots__ = ("number", "incident", "strategies", "seconds")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    INCIDENT_FIELD_NUMBER: _ClassVar[int]
    STRATEGIES_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    number: int
    incident: int
    strategies: _containers.RepeatedScalarFieldContainer[str]
    seconds: float
    def __init__(self, number: _Optional[int] = ..., incident: _Optional[int] = ..., strategies: _Optional[_Iterable[str]] = ..., seconds: _Optional[float] = ...) -> None: ...

class IncidentReport(_message.Message):
    __slots__ = ("number", "ranks", "cause", "strategy", "recovered", "step", "steps_redone", "duration_s", "phases_s", "inexact", "traceback", "kind", "skipped", "redone_at_least", "training_ranks", "world_size", "time", "transferred", "transfer_rate", "route", "category", "undetected_s", "lost_s", "at_s")
    class PhasesSEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    CAUSE_FIELD_NUMBER: _ClassVar[int]
    STRATEGY_FIELD_NUMBER: _ClassVar[int]
    RECOVERED_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    STEPS_REDONE_FIELD_NUMBER: _ClassVar[int]
    DURATION_S_FIELD_NUMBER: _ClassVar[int]
    PHASES_S_FIELD_NUMBER: _ClassVar[int]
    INEXACT_FIELD_NUMBER: _ClassVar[int]
    TRACEBACK_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    SKIPPED_FIELD_NUMBER: _ClassVar[int]
    REDONE_AT_LEAST_FIELD_NUMBER: _ClassVar[int]
    TRAINING_RANKS_FIELD_NUMBER: _ClassVar[int]
    WORLD_SIZE_FIELD_NUMBER: _ClassVar[int]
    TIME_FIELD_NUMBER: _ClassVar[int]
    TRANSFERRED_FIELD_NUMBER: _ClassVar[int]
    TRANSFER_RATE_FIELD_NUMBER: _ClassVar[int]
    ROUTE_FIELD_NUMBER: _ClassVar[int]
    CATEGORY_FIELD_NUMBER: _ClassVar[int]
    UNDETECTED_S_FIELD_NUMBER: _ClassVar[int]
    LOST_S_FIELD_NUMBER: _ClassVar[int]
    AT_S_FIELD_NUMBER: _ClassVar[int]
    number: int
    ranks: _containers.RepeatedScalarFieldContainer[int]
    cause: str
    strategy: str
    recovered: bool
    step: int
    steps_redone: int
    duration_s: float
    phases_s: _containers.ScalarMap[str, float]
    inexact: str
    traceback: str
    kind: str
    skipped: bool
    redone_at_least: bool
    training_ranks: int
    world_size: int
    time: float
    transferred: int
    transfer_rate: float
    route: str
    category: str
    undetected_s: float
    lost_s: float
    at_s: float
    def __init__(self, number: _Optional[int] = ..., ranks: _Optional[_Iterable[int]] = ..., cause: _Optional[str] = ..., strategy: _Optional[str] = ..., recovered: bool = ..., step: _Optional[int] = ..., steps_redone: _Optional[int] = ..., duration_s: _Optional[float] = ..., phases_s: _Optional[_Mapping[str, float]] = ..., inexact: _Optional[str] = ..., traceback: _Optional[str] = ..., kind: _Optional[str] = ..., skipped: bool = ..., redone_at_least: bool = ..., training_ranks: _Optional[int] = ..., world_size: _Optional[int] = ..., time: _Optional[float] = ..., transferred: _Optional[int] = ..., transfer_rate: _Optional[float] = ..., route: _Optional[str] = ..., category: _Optional[str] = ..., undetected_s: _Optional[float] = ..., lost_s: _Optional[float] = ..., at_s: _Optional[float] = ...) -> None: ...

class Notice(_message.Message):
    __slots__ = ("text", "details", "data")
    TEXT_FIELD_NUMBER: _ClassVar[int]
    DETAILS_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    text: str
    details: str
    data: str
    def __init__(self, text: _Optional[str] = ..., details: _Optional[str] = ..., data: _Optional[str] = ...) -> None: ...

class Incidents(_message.Message):
    __slots__ = ("incidents",)
    INCIDENTS_FIELD_NUMBER: _ClassVar[int]
    incidents: _containers.RepeatedCompositeFieldContainer[IncidentReport]
    def __init__(self, incidents: _Optional[_Iterable[_Union[IncidentReport, _Mapping]]] = ...) -> None: ...

class RankStatus(_message.Message):
    __slots__ = ("rank", "state", "host", "pid", "incarnation", "carrier", "note")
    RANK_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    CARRIER_FIELD_NUMBER: _ClassVar[int]
    NOTE_FIELD_NUMBER: _ClassVar[int]
    rank: int
    state: str
    host: str
    pid: int
    incarnation: int
    carrier: int
    note: str
    def __init__(self, rank: _Optional[int] = ..., state: _Optional[str] = ..., host: _Optional[str] = ..., pid: _Optional[int] = ..., incarnation: _Optional[int] = ..., carrier: _Optional[int] = ..., note: _Optional[str] = ...) -> None: ...

class JobStatus(_message.Message):
    __slots__ = ("stage", "step", "world_size", "training_ranks", "strategies", "incidents", "checkpoint", "detail", "offer", "ranks", "nodes", "controllers", "term")
    STAGE_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    WORLD_SIZE_FIELD_NUMBER: _ClassVar[int]
    TRAINING_RANKS_FIELD_NUMBER: _ClassVar[int]
    STRATEGIES_FIELD_NUMBER: _ClassVar[int]
    INCIDENTS_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
    DETAIL_FIELD_NUMBER: _ClassVar[int]
    OFFER_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    NODES_FIELD_NUMBER: _ClassVar[int]
    CONTROLLERS_FIELD_NUMBER: _ClassVar[int]
    TERM_FIELD_NUMBER: _ClassVar[int]
    stage: str
    step: int
    world_size: int
    training_ranks: int
    strategies: _containers.RepeatedScalarFieldContainer[str]
    incidents: int
    checkpoint: int
    detail: str
    offer: Offer
    ranks: _containers.RepeatedCompositeFieldContainer[RankStatus]
    nodes: _containers.RepeatedCompositeFieldContainer[NodeStatus]
    controllers: _containers.RepeatedScalarFieldContainer[str]
    term: int
    def __init__(self, stage: _Optional[str] = ..., step: _Optional[int] = ..., world_size: _Optional[int] = ..., training_ranks: _Optional[int] = ..., strategies: _Optional[_Iterable[str]] = ..., incidents: _Optional[int] = ..., checkpoint: _Optional[int] = ..., detail: _Optional[str] = ..., offer: _Optional[_Union[Offer, _Mapping]] = ..., ranks: _Optional[_Iterable[_Union[RankStatus, _Mapping]]] = ..., nodes: _Optional[_Iterable[_Union[NodeStatus, _Mapping]]] = ..., controllers: _Optional[_Iterable[str]] = ..., term: _Optional[int] = ...) -> None: ...

class NodeStatus(_message.Message):
    __slots__ = ("name", "state", "node_rank")
    NAME_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    NODE_RANK_FIELD_NUMBER: _ClassVar[int]
    name: str
    state: str
    node_rank: int
    def __init__(self, name: _Optional[str] = ..., state: _Optional[str] = ..., node_rank: _Optional[int] = ...) -> None: ...
