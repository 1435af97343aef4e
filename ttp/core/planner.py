"""Picks the step to recover to, the donors and the savers."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Set
from dataclasses import dataclass, field, replace

from ttp.core.checksums import ballots_at, vote
from ttp.core.donors import choose_donors, split_transfers
from ttp.core.messages import Checksums, Holdings, PrivateTransfer, Savers, Transfer
from ttp.core.replicas import Layout, Shards


@dataclass(frozen=True)
class Survey:
    """What the stopped job still has."""

    layout: Layout
    hosts: Mapping[int, str]  # of every rank, lost ones included
    holdings: Mapping[int, Holdings]
    private_owners: Collection[int] = ()
    # By rank. They stand though the rank has since been lost, or is about to be replaced.
    ballots: Mapping[int, tuple[Checksums, ...]] = field(default_factory=dict)
    donors: Mapping[int, int] = field(default_factory=dict)  # by rank: from how many it can take one kind at once


@dataclass(frozen=True)
class Plan:
    step: int
    transfers: tuple[Transfer, ...] = ()
    savers: tuple[Savers, ...] = ()
    private: tuple[PrivateTransfer, ...] = ()
    finishers: tuple[int, ...] = ()  # wait at the gate, and must finish their step before the plan holds
    inexact: str = ""
    outvoted: tuple[int, ...] = ()  # their checksums differ from those of most replicas
    carriers: Mapping[int, int] = field(default_factory=dict)  # by rank that the job goes without
    recalled: int | None = None  # the generation of the snapshot in memory that it uses in place of live state


@dataclass(frozen=True)
class NoPlan:
    reason: str
    disputed: bool = False  # replicas differ, and no majority says which is right


def plan_repair(survey: Survey, carriers: Mapping[int, int] | None = None) -> Plan | NoPlan:
    """Brings every rank that is not to be carried to one step."""
    carried = carriers or {}

    def at(step: int, holders: set[int]) -> Plan | None:
        transfers = choose_donors(survey.layout, survey.hosts, holders, carried.keys())
        if transfers is None:
            return None
        checksums = {rank: values for rank, values in ballots_at(survey.ballots, step).items() if rank in holders}
        transfers = split_transfers(transfers, survey.layout, survey.hosts, survey.donors, checksums)
        return Plan(step, transfers=transfers, carriers=carried)

    return _best(survey, at)


def plan_save(survey: Survey) -> Plan | NoPlan:
    """Writes one complete copy of the state."""

    def at(step: int, holders: set[int]) -> Plan | None:
        savers = [_choose_savers(shards, holders) for shards in survey.layout]
        return Plan(step, savers=tuple(savers)) if all(group.ranks for group in savers) else None

    plan = _best(survey, at)
    salvaged = {
        rank: replace(held, steps=(held.salvage,), inexact="an error cut the last step short after its update")
        for rank, held in survey.holdings.items()
        if held.salvage is not None
    }
    if isinstance(plan, NoPlan) and salvaged and not plan.disputed:
        return _best(replace(survey, holdings={**survey.holdings, **salvaged}), at)
    return plan


def first_savers(layout: Layout, absent: Collection[int]) -> tuple[Savers, ...]:
    """Those of a job that is training."""
    return tuple(
        Savers(shards.kind, tuple(next(rank for rank in ranks if rank not in absent) for ranks in shards.holders))
        for shards in layout
    )


def choose_carriers(layout: Layout, absent: Set[int]) -> dict[int, int] | None:
    """A replica for each absent rank: the lowest for rank 0, and for the others the highest, in turn.

    None if the ranks that are left would not make a whole copy.
    """
    carriers: dict[int, int] = {}
    for shards in layout if absent else ():
        for replicas in shards.holders:
            live = [rank for rank in replicas if rank not in absent]
            if not live or not absent.isdisjoint(shards.leftover):
                return None
            for turn, rank in enumerate(rank for rank in replicas if rank and rank in absent):
                carriers.setdefault(rank, live[-1 - turn % len(live)])
            if replicas[0] == 0 and 0 in absent:
                carriers.setdefault(0, live[0])
    return carriers


def heaviest_load(carriers: Mapping[int, int]) -> int:
    """The ranks whose batches the busiest one works through. The others wait for it."""
    return 1 + max(Counter(carriers.values()).values(), default=0)


def _best(survey: Survey, at: Callable[[int, set[int]], Plan | None]) -> Plan | NoPlan:
    """The newest step that can be had exactly, or else the newest that can be had at all."""
    plans, disputed = [], False
    for step in sorted({step for held in survey.holdings.values() for step in held.steps}, reverse=True):
        holders = {rank for rank, held in survey.holdings.items() if step in held.steps}
        # Somebody holds the step, so somebody passed its gate and those who wait there may follow.
        finishers = {rank for rank, held in survey.holdings.items() if held.after_gate == step}
        # Finishers will have a vote too, so it waits for them.
        outvoted = set() if finishers else vote(survey.layout, ballots_at(survey.ballots, step))
        if outvoted is None:
            disputed = True
            continue
        holders -= outvoted
        if plan := at(step, holders | finishers):
            private, inexact = _choose_private(survey, plan)
            for rank in sorted(holders):
                if step == max(survey.holdings[rank].steps):
                    inexact = inexact or survey.holdings[rank].inexact
            plan = replace(plan, finishers=tuple(sorted(finishers)), outvoted=tuple(sorted(outvoted)))
            plans.append(replace(plan, private=private, inexact=inexact))
    if disputed and not plans:
        return NoPlan("replicas differ, with no majority", disputed=True)
    if not plans:
        return NoPlan("some of the state has no intact holder")
    return next((plan for plan in plans if not plan.inexact), plans[0])


def _choose_savers(shards: Shards, holders: set[int]) -> Savers:
    """Has no ranks if the group has no complete copy."""
    intact = [[rank for rank in replicas if rank in holders] for replicas in shards.holders]
    if all(intact):
        return Savers(shards.kind, tuple(ranks[0] for ranks in intact))
    return Savers(shards.kind, shards.leftover if holders.issuperset(shards.leftover) else ())


def _choose_private(survey: Survey, plan: Plan) -> tuple[tuple[PrivateTransfer, ...], str]:
    """A save needs a source for each copy, and a repair only for those that are not where they belong."""
    step, carriers = plan.step, plan.carriers
    best: dict[int, tuple[bool, bool, int]] = {}
    for rank, held in survey.holdings.items():
        for copy in held.private:
            if copy.step == step:
                owner = copy.owner
                offer = (copy.exact, rank == carriers.get(owner, owner), rank)
                if owner not in best or offer > best[owner]:
                    best[owner] = offer
    inexact = ""
    for owner in sorted(survey.private_owners, reverse=True):
        if owner not in best:
            inexact = f"every copy of rank {owner}'s private state was lost"
        elif not best[owner][0]:
            inexact = f"what rank {owner} did to its private state after the last update was lost"
    owners = sorted(owner for owner, (_, in_place, _) in best.items() if plan.savers or not in_place)
    return tuple(PrivateTransfer(owner, best[owner][2], carriers.get(owner, owner)) for owner in owners), inexact
