"""Reads what a process says while it runs its set-up alone: a replacement, a returning rank or an understudy."""

from ttp.core.events import FromRank
from ttp.core.messages import Fault, Goodbye, Lost, Ready
from ttp.core.roster import Member, Status
from ttp.errors import FaultKind


def set_up_result(member: Member, event: FromRank) -> Ready | Lost | Fault | None:
    """`Lost` if another process may do better, and `Fault` if it would run the same code and fail again."""
    match event.message:
        case Ready() as ready if member.status is Status.JOINED:
            if not (member.declared and ready.groups == member.declared.groups):
                return Fault(
                    0, "UsageError: its replacement declared other replica groups. Declare the same ones each time."
                )
            member.status = Status.READY
            return ready
        case Goodbye():
            return Fault(0, "SystemExit before its replacement had begun to train")
        case Fault() as fault if fault.kind is FaultKind.OTHER:
            return fault
        case Fault() as fault:
            return Lost(event.rank, event.incarnation, f"raised {fault.summary}", stack=fault.traceback)
    return None
