"""Which process holds each rank."""

import functools
from collections.abc import Callable, Iterable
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


class Row:
    """Says when it changes, so that backups are sent only that."""

    def follow(self, on_change: Callable[[], object]) -> None:
        vars(self)["_on_change"] = on_change
        on_change()

    def __setattr__(self, name: str, value: object) -> None:
        fields = vars(self)
        fields[name] = value
        if "_on_change" in fields:
            fields["_on_change"]()


@dataclass
class Member(Row):
    incarnation: int = 0
    status: Status = Status.EXPECTED
    host: str = ""
    pid: int = 0
    declared: Ready | None = None  # by the first incarnation
    launched: bool = False  # so another process will come when one is asked for
    done: bool = False  # it has reached the end of training
    finished: bool = False  # its script has ended, whether or not the process lives
    barred: str = ""  # why no process is to be started for it, unless somebody asks
    false_starts: int = 0  # processes lost in a row before they had joined the shrunk job
    token: int = 0
    node: str = ""
    stranded: bool = False  # no node can take it

    @property
    def setting_up(self) -> bool:
        return self.launched and self.status in (Status.EXPECTED, Status.JOINED)

    @property
    def present(self) -> bool:
        return self.status in (Status.READY, Status.FINISHED)

    @property
    def connected(self) -> bool:
        return self.present or self.status is Status.JOINED

    @property
    def on_its_way(self) -> bool:
        return self.connected or (self.launched and self.status is Status.EXPECTED and not self.stranded)


class Roster(list[Member]):
    def __init__(self, members: Iterable[Member]) -> None:
        super().__init__(members)
        self.changed: set[int] = set()
        self.connected: set[int] = set()
        self.edits = 0
        for rank, member in enumerate(self):
            self.seat(rank, member)

    def seat(self, rank: int, member: Member) -> None:
        self[rank] = member
        member.follow(functools.partial(self._on_change, rank))

    def _on_change(self, rank: int) -> None:
        self.changed.add(rank)
        self.edits += 1
        self.connected.add(rank) if self[rank].connected else self.connected.discard(rank)
