"""Who may join, and what a process is told when it does."""

from dataclasses import replace

from ttp.core.events import Answer
from ttp.core.messages import PROTOCOL_VERSION, Hello, Refusal, Welcome
from ttp.core.requests import Registered
from ttp.core.roster import Member, Status
from ttp.core.state import JobState
from ttp.core.words import GIVEN_UP


def admit(state: JobState, hello: Hello, *, starting: bool) -> Member | None:
    """Answers the process, and returns its place unless it is refused."""
    seat = state.understudies.get(hello.rank)
    if hello.run:
        state.commands.append(Answer(hello.token, Refusal(GIVEN_UP.format(hello.rank))))
        return None
    returning = hello.rank in state.carriers and state.members[hello.rank].status is Status.GONE
    if returning and hello.incarnation is None:
        seat = state.successor(hello.rank)
    reason = "the job has ended. Start it again to resume." if state.ended else _refusal(hello, state.members, seat)
    if reason:
        state.commands.append(Answer(hello.token, Refusal(reason)))
        return None
    member = seat or state.members[hello.rank]
    if returning:
        state.promote(hello.rank, member)
    member.status, member.host, member.pid, member.token = Status.JOINED, hello.host, hello.pid, hello.token
    member.launched = hello.incarnation is not None
    welcome(state, hello, member, starting=starting)
    state.commands.append(Registered(hello.rank, hello.host, hello.pid, member.incarnation))
    return member


def recognise(state: JobState, rank: int, token: int) -> Member | None:
    """The place of a process that has joined, and that the job has not given up on."""
    own = state.members[rank] if 0 <= rank < len(state.members) else None
    places = (own, state.understudies.get(rank), state.retiring.get(rank))
    return next((each for each in places if token and each and each.token == token and each.connected), None)


def welcome(state: JobState, hello: Hello, member: Member, *, starting: bool) -> None:
    message = replace(plain_welcome(state), incarnation=member.incarnation)
    if not hello.run:
        message = replace(
            message,
            replacement=member.declared is not None,
            step=state.step,
            checkpoint=state.checkpoints if starting and state.saved else "",
            setup_record=member.declared.setup_record if member.declared else b"",
        )
    state.commands.append(Answer(hello.token, message, state.generation))


def plain_welcome(state: JobState) -> Welcome:
    policy = state.policy
    return Welcome(
        0,
        # A wait must be heard of before it is due a warning.
        min(policy.heartbeat_s, policy.hang_warning_s, (policy.hang_timeout_s or float("inf")) / 2),
        saving=state.saving_only,
        quorum_timeout_s=policy.quorum_timeout_s,
        controller_timeout_s=policy.controller_timeout_s,
        world_size=len(state.members),
    )


def protocol_problem(who: str, protocol: int) -> str:
    return (
        f"{who} speaks protocol {protocol} and the controller speaks {PROTOCOL_VERSION}. "
        "Install the same version of ttp everywhere."
    ) * (protocol != PROTOCOL_VERSION)


def _refusal(hello: Hello, members: list[Member], seat: Member | None) -> str:
    """Why this process may not join; empty if it may. `seat` is its place, if that is not the rank's own."""
    if problem := protocol_problem(f"rank {hello.rank}", hello.protocol):
        return problem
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
