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

    @property
    def present(self) -> bool:
        return self.status in (Status.READY, Status.FINISHED)

    @property
    def connected(self) -> bool:
        return self.present or self.status is Status.JOINED


def refusal(hello: Hello, members: list[Member]) -> str:
    """Why this process may not join; empty if it may."""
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
    member = members[hello.rank]
    if member.connected:
        return (
            f"rank {hello.rank} is already held by process {member.pid} on {member.host}. "
            "Give each process its own RANK."
        )
    if member.status is Status.GONE or hello.incarnation not in (None, member.incarnation):
        return f"rank {hello.rank} is not waiting for this process, which the job has given up on. Let it exit."
    return ""
