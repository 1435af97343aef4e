from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ttp.core.messages import Holdings, PrivateCopy, PrivateTransfer, ReplicaGroup, Savers, Transfer
from ttp.core.planner import NoPlan, Survey, plan_repair, plan_save
from ttp.core.replicas import build_layout, check_groups, resolve
from ttp.errors import UsageError

FOUR = (0, 1, 2, 3)
AT_5 = Holdings(steps=(5,))


def survey(holdings, groups=None, world_size=4, hosts=None, private=()):
    groups = groups or (lambda rank: [ReplicaGroup(tuple(range(world_size)), world_size)])
    layout = build_layout({rank: groups(rank) for rank in range(world_size)})
    return Survey(layout, dict(enumerate(hosts or "a" * world_size)), holdings, private)


@pytest.mark.parametrize(
    ("group", "holders", "leftover"),
    [
        (ReplicaGroup(FOUR, 2), ((0, 2), (1, 3)), ()),
        (ReplicaGroup(FOUR, 4), (FOUR,), ()),
        (ReplicaGroup(FOUR, 1), ((0,), (1,), (2,), (3,)), ()),
        (ReplicaGroup((1, 3, 5, 7), 2), ((1, 5), (3, 7)), ()),
        (ReplicaGroup(FOUR, 2, 1), ((0, 1),), (2, 3)),
        (ReplicaGroup(FOUR, 1, 3), ((0,), (1,), (2,)), (3,)),
    ],
)
def test_layouts_are_those_of_mindio(group, holders, leftover):
    shards = resolve(0, group)
    assert (shards.holders, shards.leftover) == (holders, leftover)


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ([], "declared 0 replica groups"),
        ([ReplicaGroup((1, 2), 2)], "which it is not in"),
        ([ReplicaGroup((0, 4), 2)], "out of range"),
        ([ReplicaGroup((0, 0), 2)], "repeats a rank"),
        ([ReplicaGroup(FOUR, 0)], "count from 1 to 4"),
        ([ReplicaGroup(FOUR, 3)], "does not divide"),
        ([ReplicaGroup(FOUR, 2, 3)], "does not fit"),
    ],
)
def test_bad_declarations_are_refused(groups, message):
    with pytest.raises(UsageError, match=message):
        check_groups(0, 4, groups)


def dense_and_expert(rank):
    first = rank // 4 * 4
    return [ReplicaGroup(tuple(range(8)), 2), ReplicaGroup(tuple(range(first, first + 4)), 2)]


def test_each_kind_of_state_has_its_own_donor_and_savers():
    left = survey({rank: AT_5 for rank in range(8) if rank != 1}, dense_and_expert, 8)
    assert plan_repair(left).transfers == (Transfer(0, 5, 1), Transfer(1, 3, 1))
    assert plan_save(left).savers == (Savers(0, (0, 5, 2, 3)), Savers(1, (0, 3)), Savers(1, (4, 5)))


def test_a_shard_with_no_holder_rules_out_repair_and_save():
    left = survey({rank: AT_5 for rank in range(8) if rank not in (1, 3)}, dense_and_expert, 8)
    assert isinstance(plan_repair(left), NoPlan)
    assert isinstance(plan_save(left), NoPlan)


def test_leftover_ranks_can_save_but_not_donate():
    left = survey({2: AT_5, 3: AT_5}, lambda rank: [ReplicaGroup(FOUR, 2, 1)])
    assert isinstance(plan_repair(left), NoPlan)
    assert plan_save(left).savers == (Savers(0, (2, 3)),)


def test_a_donor_on_the_same_host_is_preferred():
    assert plan_repair(survey({0: AT_5, 1: AT_5, 2: AT_5}, hosts="aabb")).transfers == (Transfer(0, 2, 3),)


def test_those_at_the_gate_follow_one_that_passed_it():
    waiting = Holdings(steps=(5,), after_gate=6)
    plan = plan_repair(survey({0: waiting, 1: Holdings(steps=(6,)), 2: waiting}))
    assert (plan.step, plan.finishers) == (6, (0, 2))
    plan = plan_repair(survey({0: waiting, 1: waiting, 2: waiting}))
    assert (plan.step, plan.finishers) == (5, ())


def test_an_exact_step_beats_a_newer_inexact_one():
    notes = (*(PrivateCopy(owner, 5) for owner in range(2)), PrivateCopy(0, 6), PrivateCopy(1, 6, exact=False))
    plan = plan_repair(survey({0: Holdings(steps=(5, 6), private=notes)}, world_size=2, private=[0, 1]))
    assert (plan.step, plan.inexact, plan.private) == (5, "", (PrivateTransfer(1, 0, 1),))
    plan = plan_repair(survey({0: Holdings(steps=(6,), private=notes)}, world_size=2, private=[0, 1]))
    assert plan.step == 6
    assert "rank 1" in plan.inexact


def test_salvage_is_a_last_resort_for_saving_only():
    cut_short = Holdings(salvage=6)
    assert plan_save(survey({0: cut_short, 1: AT_5})).step == 5
    assert isinstance(plan_repair(survey({0: cut_short})), NoPlan)
    plan = plan_save(survey({0: cut_short}))
    assert plan.step == 6
    assert plan.inexact


@given(shards=st.integers(1, 4), count=st.integers(1, 5), data=st.data())
def test_every_plan_takes_the_newest_complete_step_from_true_holders(shards, count, data):
    size = shards * count
    steps = data.draw(st.lists(st.sampled_from([(), (4,), (5,), (4, 5)]), min_size=size, max_size=size))
    holdings = {rank: Holdings(steps=held) for rank, held in enumerate(steps)}
    plan = plan_repair(survey(holdings, lambda rank: [ReplicaGroup(tuple(range(size)), count)], size))
    complete = [s for s in (5, 4) if all(any(s in held for held in steps[i::shards]) for i in range(shards))]
    if not complete:
        assert isinstance(plan, NoPlan)
        return
    assert plan.step == complete[0]
    assert sorted(move.destination for move in plan.transfers) == [r for r in range(size) if plan.step not in steps[r]]
    assert all(plan.step in steps[m.source] and m.source % shards == m.destination % shards for m in plan.transfers)
    load = Counter(move.source for move in plan.transfers)
    for shard in range(shards):
        loads = [load[rank] for rank in range(shard, size, shards) if plan.step in steps[rank]]
        assert max(loads) - min(loads) <= 1
