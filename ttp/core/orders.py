"""Who takes part in a phase, and what each is told."""

from collections import defaultdict
from dataclasses import replace

from ttp.core.messages import Action, Carry, Order, PrivateTransfer, Transfer
from ttp.core.planner import Plan
from ttp.core.state import JobState
from ttp.core.strategies import Audience

MANAGER = -1  # in place of a rank


def writers(plan: Plan) -> set[int]:
    return {rank for group in plan.savers for rank in group.ranks} | {move.source for move in plan.private}


def audience(who: Audience, state: JobState, plan: Plan) -> set[int]:
    match who:
        case Audience.TRAINING:
            return {rank for rank, member in enumerate(state.members) if member.present and not state.is_newcomer(rank)}
        case Audience.PRESENT:
            return {rank for rank, member in enumerate(state.members) if member.present} - plan.carriers.keys()
        case Audience.ABSENT:
            return {rank for rank, member in enumerate(state.members) if not member.present} - plan.carriers.keys()
        case Audience.MANAGER:
            return {MANAGER}
        case Audience.FINISHERS:
            return set(plan.finishers)
        case Audience.SAVERS:
            return writers(plan)
        case Audience.RENAMER:
            return {plan.savers[0].ranks[0]}


def send(state: JobState, order: Order, ranks: set[int], plan: Plan) -> None:
    """Each rank is told only its own part of the plan."""
    transfers: defaultdict[int, list[Transfer]] = defaultdict(list)
    private: defaultdict[int, list[PrivateTransfer]] = defaultdict(list)
    if Action.REBUILD in order.actions:
        carried = tuple(Carry(*pair) for pair in sorted(plan.carriers.items()))
        order = replace(order, carried=carried, growing=bool(state.carriers.keys() - plan.carriers.keys()))
    if Action.REPAIR in order.actions:
        for transfer in plan.transfers:
            transfers[transfer.source].append(transfer)
            transfers[transfer.destination].append(transfer)
        for move in plan.private:
            private[move.source].append(move)
            private[move.destination].append(move)
    elif Action.SAVE in order.actions or Action.RENAME in order.actions:
        order = replace(order, savers=plan.savers, inexact=plan.inexact or state.differing)
        for move in plan.private:
            private[move.source].append(move)
    involved = ranks & (transfers.keys() | private.keys())
    for rank in sorted(involved):
        state.send([rank], replace(order, transfers=tuple(transfers[rank]), private=tuple(private[rank])))
    if others := sorted(ranks - involved):
        state.send(others, order)
