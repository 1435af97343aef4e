"""Takes what the ranks' processes say to the part whose business it is."""

from ttp.core.admission import admit, recognise, welcome
from ttp.core.course import Course
from ttp.core.events import Dropped, FromRank
from ttp.core.incident import Error
from ttp.core.messages import (
    DISCONNECTED,
    Committed,
    Differing,
    Done,
    Fault,
    Goodbye,
    Heartbeat,
    Hello,
    Inexact,
    Lost,
    Ready,
    Reply,
    StopRequest,
)
from ttp.core.newcomers import set_up_result
from ttp.core.roster import Status
from ttp.core.startup import Startup
from ttp.errors import FaultKind


def on_message(course: Course, event: FromRank) -> None:
    if isinstance(event.message, Fault) and event.message.kind is FaultKind.DEVICE_UNFIT:
        _on_unfit_device(course, event)
    if course.is_current(event.rank, event.incarnation):
        course.watch.silence.hear(event.rank)
        if course.state.is_newcomer(event.rank):
            _on_newcomers_message(course, event)
        else:
            _on_members_message(course, event)
    elif course.is_understudy(event.rank, event.incarnation):
        _on_understudys_message(course, event)


def on_dropped(course: Course, rank: int, event: Dropped) -> None:
    if member := recognise(course.state, rank, event.token):
        if member is course.state.members[rank] and not (event.for_good or member.finished):
            course.presence.on_dropped(rank)
        else:
            course.on_lost(Lost(rank, member.incarnation, DISCONNECTED))


def on_hello(course: Course, hello: Hello) -> None:
    state, starting = course.state, course.startup is not None
    if known := recognise(state, hello.rank, hello.token):
        welcome(state, hello, known, starting=starting)
        if state.ended:
            state.send_exit([hello.rank])
        elif known is state.members[hello.rank]:
            course.watch.silence.hear(hello.rank)
            course.presence.on_return(hello.rank)
        return
    if not hello.run and hello.incarnation is None:  # Whoever started it knows that the last one has ended.
        course.act_on(course.presence.give_up_on(hello.rank))
    member = admit(state, hello, starting=starting)
    if member and member is course.state.members[hello.rank]:
        course.watch.silence.hear(hello.rank)
    if member and course.startup:
        course.startup.on_hello()


def _on_members_message(course: Course, event: FromRank) -> None:
    state, rank, member = course.state, event.rank, course.state.members[event.rank]
    fresh = event.generation == state.generation
    match event.message:
        case Heartbeat() as beat:
            if beat.received and course.recovery:
                course.recovery.on_transfer(rank, beat.received)
            if fresh and course.training:
                state.step = max(state.step, beat.step)
                if course.recovery:
                    course.recovery.on_progress(rank, beat.step)
            course.act_on(
                course.watch.on_heartbeat(rank, beat, running=fresh and course.running, repairing=course.repairing)
            )
        case StopRequest() as request if member.node and len(state.nodes.all) > 1:
            course.steering.departures.on_notice(member.node, request)
        case StopRequest() as request:
            course.on_request(request)
        case Goodbye() | Ready() | Fault() if member.status is Status.JOINED and not course.startup:
            _on_replacements_message(course, event)
        case Goodbye(step) if not member.finished:
            member.status, member.finished, state.step = Status.FINISHED, True, max(state.step, step)
            course.steering.on_end_of_training()
            if course.startup:
                course.startup.on_goodbye()
            elif fresh and course.recovery:
                course.recovery.on_committed(rank, Committed(step))
        case _ if course.startup:
            _on_set_up_message(course, course.startup, event)
        case Fault() as fault:
            _on_fault(course, event, fault)
        case Reply() as reply:
            if course.steering.halt.on_reply(rank, reply):
                if course.recovery:  # A paused job commits no step, and this is all the proof that it can give.
                    course.recovery.on_committed(rank, Committed(state.step))
            elif differing := course.schedule.on_reply(rank, reply):
                course.recover().on_error(Error(None, differing))
            elif course.recovery:
                course.recovery.on_reply(rank, reply)
        case Committed() as committed if fresh and course.recovery:
            course.recovery.on_committed(rank, committed)
        case Inexact(reason) if reason not in state.inexact_while_shrunk:
            state.inexact_while_shrunk.append(reason)
            state.notify(f"NOT EXACT: {reason}")
        case Differing():
            state.stop_comparing()
        case Done(step) if fresh:
            member.done, state.step = True, step
            course.steering.on_end_of_training()
            course.schedule.on_done(rank, step)


def _on_set_up_message(course: Course, startup: Startup, event: FromRank) -> None:
    joining = course.state.members[event.rank].status is Status.JOINED
    match event.message:
        case Ready() as ready if joining and event.generation == course.state.generation:
            startup.on_ready(event.rank, ready)
        case Fault() as fault:
            startup.on_fault(event.rank, fault)
        case Reply() as reply:
            startup.on_reply(event.rank, reply)


def _on_replacements_message(course: Course, event: FromRank) -> None:
    match set_up_result(course.state.members[event.rank], event):
        case Lost() as lost:
            course.on_lost(lost)
        case Fault() as fault:
            course.recover().on_unfit(event.rank, fault)
        case Ready():
            course.recover().on_arrival(event.rank)


def _on_newcomers_message(course: Course, event: FromRank) -> None:
    state, rank = course.state, event.rank
    match set_up_result(state.members[rank], event):
        case Lost() as lost:
            course.on_lost(lost)
        case Fault() as fault:
            state.bar(rank, f"its new process raised {fault.summary}")
            state.notify(f"rank {rank} cannot come back, as {state.members[rank].barred}", fault.traceback)
            if course.recovery:
                course.recovery.reconsider()
        case Ready() if course.recovery:
            course.recovery.on_arrival(rank)


def _on_understudys_message(course: Course, event: FromRank) -> None:
    course.steering.standbys.hear(event.rank)
    match set_up_result(course.state.understudies[event.rank], event):
        case Lost() as lost:
            course.on_lost(lost)
        case Fault() as fault:
            course.steering.on_understudy_lost(event.rank, f"raised {fault.summary}", fault.traceback, unfit=True)


def _on_unfit_device(course: Course, event: FromRank) -> None:
    """Before the loss itself, which places the next process."""
    for member in (course.state.members[event.rank], course.state.understudies.get(event.rank)):
        if member and member.incarnation == event.incarnation and member.node:
            course.launchers.condemn(member.node, event.rank)
            course.steering.departures.watch(member.node)


def _on_fault(course: Course, event: FromRank, fault: Fault) -> None:
    rank, behind = event.rank, course.state.generation - event.generation
    if fault.kind in (FaultKind.DEVICE_LOST, FaultKind.DEVICE_UNFIT):
        course.on_lost(Lost(rank, event.incarnation, f"raised {fault.summary}", stack=fault.traceback))
    elif behind == 0 or (behind == 1 and not course.training):
        course.recover().on_error(Error(rank, fault))
