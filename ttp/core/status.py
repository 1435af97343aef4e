"""The job as an operator sees it."""

from collections.abc import Set

from ttp.core.recovery import Recovery
from ttp.core.requests import JobStatus, NodeStatus, RankStatus
from ttp.core.roster import Status
from ttp.core.state import JobState
from ttp.core.steering import Steering

_STATES = {
    Status.EXPECTED: "awaited",
    Status.JOINED: "in set-up",
    Status.READY: "ready",
    Status.FINISHED: "finished",
    Status.GONE: "gone",
}


def describe(state: JobState, stage: str, incidents: int, recovery: Recovery | None, steering: Steering) -> JobStatus:
    draining = steering.drains.ranks()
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
        ranks=tuple(_rank(state, rank, str(stage), draining) for rank in range(len(state.members))),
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


def _rank(state: JobState, rank: int, stage: str, draining: Set[int]) -> RankStatus:
    member, carrier = state.members[rank], state.carriers.get(rank)
    at_work = member.status is Status.READY and carrier is None and stage in ("training", "paused")
    note = member.barred or "no node can take it" * member.stranded
    if rank in draining:
        understudy = state.understudies.get(rank)
        note = "being drained" + (f"; its new process is {_STATES[understudy.status]}" if understudy else "")
    pid = member.pid if member.connected else 0
    return RankStatus(
        rank,
        stage if at_work else _STATES[member.status],
        member.node or member.host,
        pid,
        member.incarnation,
        carrier,
        note,
    )


def _node(state: JobState, name: str) -> NodeStatus:
    node = state.nodes.all[name]
    conditions = {
        "left": name in state.nodes.away and (node.leaving is not None or not node.ready),
        "lost": name in state.nodes.away,
        "leaving": node.leaving is not None,
        "set aside": bool(node.aside),
        "joining": not node.ready,
        "spare": node.slot is None,
    }
    return NodeStatus(name, next((word for word, holds in conditions.items() if holds), "active"), node.slot)
