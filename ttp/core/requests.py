"""What operators and cluster managers ask of the controller, and what it tells them.

proto/ttp/wire/engine.proto mirrors these by name.
"""

from dataclasses import dataclass

from ttp.core.incident import IncidentReport
from ttp.core.messages import Notice

PROCESS = "process"  # the class of a fault that costs a rank its process; the others are values of `FaultKind`


@dataclass(frozen=True)
class Registered:
    rank: int
    host: str
    pid: int
    incarnation: int


@dataclass(frozen=True)
class RankFault:
    rank: int
    kind: str = PROCESS
    cause: str = ""
    incident: int = 0


@dataclass(frozen=True)
class StopComplete:
    """Every live rank has stopped, and has said what it holds."""

    incident: int
    step: int


@dataclass(frozen=True)
class Offer:
    """The strategies that can work, the controller's own choice first. It waits `seconds` for the manager's."""

    number: int
    incident: int
    strategies: tuple[str, ...]
    seconds: float


@dataclass(frozen=True)
class Report:
    """Has one of these."""

    registered: Registered | None = None
    fault: RankFault | None = None
    stop_complete: StopComplete | None = None
    offer: Offer | None = None
    result: IncidentReport | None = None
    notice: Notice | None = None


@dataclass(frozen=True)
class RankStatus:
    rank: int
    state: str
    host: str
    pid: int
    incarnation: int
    carrier: int | None = None  # the rank that trains on its batches, while the job goes without it
    note: str = ""


@dataclass(frozen=True)
class NodeStatus:
    name: str
    state: str
    node_rank: int | None = None


@dataclass(frozen=True)
class JobStatus:
    stage: str
    step: int
    world_size: int
    training_ranks: int
    strategies: tuple[str, ...]
    incidents: int  # in this run
    checkpoint: int | None
    detail: str
    offer: Offer | None
    ranks: tuple[RankStatus, ...]
    nodes: tuple[NodeStatus, ...] = ()
    controllers: tuple[str, ...] = ()  # the leader first
    term: int = 0  # goes up with each new leader


@dataclass(frozen=True)
class Incidents:
    incidents: tuple[IncidentReport, ...]


@dataclass(frozen=True)
class Result:
    text: str
    step: int


@dataclass(frozen=True)
class StatusRequest:
    without_ranks: bool = False


@dataclass(frozen=True)
class IncidentsRequest:
    pass


@dataclass(frozen=True)
class WatchRequest:
    manage: bool = False  # so the controller asks before it takes a strategy


@dataclass(frozen=True)
class PauseRequest:
    limit_s: float = 0  # 0 for none


@dataclass(frozen=True)
class ContinueRequest:
    pass


@dataclass(frozen=True)
class SaveRequest:
    pass


@dataclass(frozen=True)
class SaveAndStopRequest:
    pass


@dataclass(frozen=True)
class DrainRequest:
    ranks: tuple[int, ...] = ()
    node: str = ""
    shrink: bool = False  # go on without them


@dataclass(frozen=True)
class CancelDrainRequest:
    """With no rank and no node, it cancels every drain."""

    ranks: tuple[int, ...] = ()
    node: str = ""


@dataclass(frozen=True)
class GrowRequest:
    pass


@dataclass(frozen=True)
class AllowRequest:
    strategies: tuple[str, ...]
    parameter: str = ""


@dataclass(frozen=True)
class StopTrainingRequest:
    faults: tuple[RankFault, ...] = ()


@dataclass(frozen=True)
class ChooseRequest:
    offer: int
    strategy: str
    parameter: str = ""


Request = (
    PauseRequest
    | ContinueRequest
    | SaveRequest
    | SaveAndStopRequest
    | DrainRequest
    | CancelDrainRequest
    | GrowRequest
    | AllowRequest
    | StopTrainingRequest
    | ChooseRequest
)
News = Registered | RankFault | StopComplete | Offer | IncidentReport | Notice
