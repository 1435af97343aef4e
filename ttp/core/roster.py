"""Which process holds each rank, and who may join."""

from dataclasses import dataclass
from enum import Enum, auto

from ttp.core.messages import PROTOCOL_VERSION, Hello, Ready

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


def refusal(hello: Hello, members: list[Member], seat: Member | None) -> str:
    """Why this process may not join; empty if it may. `seat` is its place, if that is not the rank's own."""
    if hello.protocol != PROTOCOL_VERSION:
        return (
            f"rank {hello.rank} speaks protocol {hello.protocol} and the controller speaks {PROTOCOL_VERSION}. "
            "Install the same version of ttp everywhere."
        )
    if hello.world_size != len(members):
        return (
            f"rank {hello.rank} has world size {hello.world_size}, but the job's is {len(members)}. "
            "Give every rank and the controller the same world size."
        )
    if not 0 <= hello.rank < len(members):
        return f"rank {hello.rank} is out of range. Set RANK to a number from 0 to {len(members) - 1}."
    member = seat or members[hello.rank]
    if member.connected:
        return (
            f"rank {hello.rank} is already held by process {member.pid} on {member.host}. "
            "Give each process its own RANK."
        )
    if member.status is Status.GONE or hello.incarnation not in (None, member.incarnation):
        return f"rank {hello.rank} is not waiting for this process, which the job has given up on. Let it exit."
    return ""
