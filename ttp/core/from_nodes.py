"""Takes what the launchers say, and their silence, to the part whose business it is."""

from ttp.core.course import Course
from ttp.core.events import Dropped
from ttp.core.messages import (
    Lost,
    NodeMessage,
    NodeReady,
    StopRequest,
    Traced,
)


def on_dropped(course: Course, event: Dropped) -> None:
    if name := course.launchers.on_dropped(event.token):
        _on_node_away(course, name, for_good=event.for_good)


def on_tick(course: Course) -> None:
    for name in course.launchers.newly_lost(course.watch.silence.woke_s):
        _on_node_away(course, name, for_good=True)
    _rehouse(course)
    if course.training and not course.recovery:
        course.steering.departures.tidy()


def on_message(course: Course, name: str, message: NodeMessage) -> None:
    if name not in course.state.nodes.all:
        return
    course.launchers.hear(name)
    match message:
        case NodeReady():
            course.launchers.on_ready(name)
            _rehouse(course)
        case Lost():
            course.on_lost(message)
        case Traced(ranks, True):
            course.state.traced.update(rank for rank in ranks if 0 <= rank < len(course.state.members))
        case Traced(ranks, False):
            course.state.traced.difference_update(ranks)
        case StopRequest():
            course.steering.departures.on_notice(name, message)


def _on_node_away(course: Course, name: str, *, for_good: bool) -> None:
    """Its ranks may live on, and are judged by themselves. Those that it was to start go elsewhere."""
    state, recovery = course.state, course.recovery
    state.traced.difference_update(state.nodes.hosted(name, state.members))
    for lost in () if state.saving_only else course.launchers.unborn(name):
        if course.is_understudy(lost.rank, lost.incarnation) or (course.startup and for_good):
            course.act_on([lost])
        elif not course.startup:
            state.renew(lost.rank)
            if recovery and not state.is_newcomer(lost.rank):
                recovery.incident.lost_nodes.add(name)
    if recovery and not course.startup:
        recovery.reconsider()


def _rehouse(course: Course) -> None:
    if course.state.nodes.stranded and not course.state.saving_only and course.launchers.rehouse() and course.recovery:
        course.recovery.reconsider()
