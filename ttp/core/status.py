"""The job as an operator sees it."""

from collections.abc import Iterator, Set

from ttp.core.recovery import Recovery
from ttp.core.requests import JobStatus, NodeStatus, RankStatus
from ttp.core.roster import Status
from ttp.core.state import JobState
from ttp.core.steering import Steering
from ttp.core.strategies import REPLACE

_STATES = {
    Status.EXPECTED: "awaited",
    Status.JOINED: "in set-up",
    Status.READY: "ready",
    Status.FINISHED: "finished",
    Status.GONE: "gone",
}
RANK_STATES = ("training", "paused", *_STATES.values())
NODE_STATES = ("left", "lost", "leaving", "set aside", "joining", "spare", "active")


def describe(
    state: JobState, stage: str, incidents: int, recovery: Recovery | None, steering: Steering, *, ranks: bool
) -> JobStatus:
    return JobStatus(
        stage=str(stage),
        step=state.step,
        world_size=len(state.members),
        training_ranks=sum(state.members[rank].present for rank in state.active()),
        strategies=state.policy.strategies,
        incidents=incidents,
        checkpoint=max(state.saved, default=None),
        detail=_detail(state, recovery, steering),
        offer=recovery.open_offer() if recovery else None,
        ranks=tuple(_ranks(state, str(stage), steering.drains.ranks())) if ranks else (),
        nodes=tuple(_node(state, name) for name in state.nodes.all),
    )


def _detail(state: JobState, recovery: Recovery | None, steering: Steering) -> str:
    if state.outcome:
        return state.outcome.failure
    if recovery and recovery.phase:
        return f"incident {recovery.incident.number} is in its {recovery.phase.name} phase: {recovery.incident.cause()}"
    if (target := steering.halt.target) is not None:
        return (
            f"{'stopping' if state.stopping else 'pausing' if steering.pauses.pausing else 'halting'} at step {target}"
        )
    if state.nodes.all and not state.nodes.launched:
        return f"{len(state.nodes.owners)} of {len(state.members) // state.nodes.ranks_each} nodes are ready"
    if state.stopping:
        return "saving, to stop"
    if steering.pauses.until_s is not None:
        return f"continues in {max(0, steering.pauses.until_s - state.now_s):.0f} s"
    return "pausing" * (steering.pauses.pausing and not steering.paused)


def rank_facts(state: JobState, stage: str, draining: Set[int]) -> Iterator[tuple[str, str, int | None, str]]:
    """Each rank's state, node, carrier and note."""
    at_work = stage in ("training", "paused")
    wants_standbys = at_work and state.policy.standby and REPLACE.name in state.policy.strategies
    for rank, member in enumerate(state.members):
        carrier = state.carriers.get(rank)
        note = member.barred or "no node can take it" * member.stranded
        understudy = state.understudies.get(rank)
        if wants_standbys and not (note or (understudy and understudy.present)):
            note = f"its standby is {_STATES[understudy.status]}" if understudy else "it has no standby"
        if rank in draining:
            note = "being drained" + (f"; its new process is {_STATES[understudy.status]}" if understudy else "")
        word = stage if at_work and member.status is Status.READY and carrier is None else _STATES[member.status]
        yield word, member.node or member.host, carrier, note


def _ranks(state: JobState, stage: str, draining: Set[int]) -> Iterator[RankStatus]:
    for rank, (word, node, carrier, note) in enumerate(rank_facts(state, stage, draining)):
        member = state.members[rank]
        yield RankStatus(rank, word, node, member.pid * member.connected, member.incarnation, carrier, note)


def _node(state: JobState, name: str) -> NodeStatus:
    node = state.nodes.all[name]
    away, leaving = name in state.nodes.away, node.leaving is not None
    conditions = {
        "left": away and (leaving or not node.ready),
        "lost": away,
        "leaving": leaving,
        "set aside": bool(node.aside),
        "joining": not node.ready,
        "spare": node.slot is None,
    }
    return NodeStatus(name, next(word for word in NODE_STATES if conditions.get(word, True)), node.slot)
