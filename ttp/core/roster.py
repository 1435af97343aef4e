"""Which process holds each rank."""

from dataclasses import dataclass
from enum import Enum, auto

from ttp.core.messages import Ready

MAX_WORLD_SIZE = 131_072


class Status(Enum):
    EXPECTED = auto()  # a process may take the rank
    JOINED = auto()  # in its set-up code
    READY = auto()
    FINISHED = auto()  # its script has ended
    GONE = auto()  # and no replacement was asked for


@dataclass
class Member:
    incarnation: int = 0
    status: Status = Status.EXPECTED
    host: str = ""
    pid: int = 0
    declared: Ready | None = None  # by the first incarnation
    launched: bool = False  # so another process will come when one is asked for
    done: bool = False  # it has reached the end of training
    finished: bool = False  # its script has ended, whether or not the process lives
    traced: bool = False
    barred: str = ""  # why no process is to be started for it, unless somebody asks
    false_starts: int = 0  # processes lost in a row before they had joined the shrunk job

    @property
    def present(self) -> bool:
        return self.status in (Status.READY, Status.FINISHED)

    @property
    def connected(self) -> bool:
        return self.present or self.status is Status.JOINED

    @property
    def on_its_way(self) -> bool:
        return self.connected or (self.launched and self.status is Status.EXPECTED)
