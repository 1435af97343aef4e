"""The situations that MindIO TFT's tests check, through a real controller and real processors over gRPC.

Each rank has applied step 2 when the faults come. docs/mindio.md explains the outcomes that differ.
"""

import asyncio
import json
from dataclasses import replace

import pytest
from processes import ROOT
from threaded import FOUR, Job, Rank, Scenario, layout

import ttp
from ttp.core.events import FromRank, Tick
from ttp.core.messages import Action, Fault, Order, Reply
from ttp.storage import checkpoints

DUMP = Scenario({3: "dead"}, "saved", {"stop": 6, "clean": 3, "save": 2, "rename": 1, "exit": 3})
UCE = Scenario({0: "uce", 3: "uce"}, "resumed", {"stop": 4, "clean": 4, "send": 2, "receive": 2, "rollback": 4})
INTACT = {"stop": 4, "clean": 4, "send": 0, "receive": 0, "rollback": 4}
RELOADING = {"strategies": "retry,reload", "result": "reloaded"}
RECOVER = Scenario(
    {3: "dead"}, "resumed", {"clean": 3, "rebuild": 4, "send": 1, "receive": 1, "rollback": 4}, strategies="replace"
)
SAVED = {"save": 2, "rename": 1, "rollback": 0}

SCENARIOS = {
    "dump-rank0-fails": Scenario({0: "process"}, "saved", {"save": 2, "rename": 1, "exit": 4}),
    "dump-standalone": DUMP,
    "dump-stop-clean-first": DUMP,
    "dump-alt-layout": replace(DUMP, kinds=layout(2, 2)),
    "dump-alt-leftover-copy": Scenario({0: "dead", 1: "dead"}, "saved", {"save": 1, "rename": 1}, layout(1, 3)),
    "dump-heartbeat-lost": Scenario({1: "dead"}, "saved", {"save": 2, "rename": 1}, ((((0, 2), (1, 3)), 2, None),)),
    "dump-no-saver-found": Scenario({1: "process"}, "saved", {"save": 1, "rename": 1, "exit": 4}, layout(4)),
    "retry-uce-high": UCE,
    "retry-uce-high-alt-shift1": Scenario(
        {0: "uce"}, "resumed", {"send": 1, "receive": 1, "rollback": 4}, layout(2, 1)
    ),
    "retry-uce-low": Scenario({0: "uce-low", 3: "uce-low"}, "resumed", INTACT),
    "retry-communication": Scenario({0: "communication", 3: "communication"}, "resumed", INTACT),
    "retry-no-replica-loads-checkpoint": Scenario(
        {3: "uce"},
        calls={"save": 0, "load": 3, "load-damaged": 1, "rollback": 4},
        kinds=layout(1),
        updating=(3,),
        **RELOADING,
    ),
    "retry-corrupted-loads-checkpoint": Scenario(
        {0: "corrupted", 3: "corrupted"}, calls={"save": 0, "send": 0, "load": 2, "load-damaged": 2}, **RELOADING
    ),
    "retry-all-lost-no-checkpoint-fallback": Scenario(
        dict.fromkeys(FOUR, "uce"), "unsaved", {"save": 0, "send": 0, "exit": 4}, layout(4)
    ),
    "retry-repair-handler-fails": Scenario({3: "uce"}, "saved", SAVED, updating=(3,), failing="repair"),
    "retry-plan-cannot-be-sent": Scenario({3: "uce"}, "saved", SAVED | {"send": 0}, updating=(3,), failing="rebuild"),
    "retry-clean-fails": Scenario({3: "uce"}, "saved", SAVED | {"send": 0}, failing="clean"),
    "recover-one-rank": RECOVER,
    "recover-two-phase-join": replace(RECOVER, faults={3: "dead"}, kinds=((((0, 2), (1, 3)), 2, None),)),
    "recover-stop-fails-then-dump": replace(RECOVER, result="saved", calls=SAVED | {"clean": 0}, failing="stop"),
    "dense-expert-recover": Scenario(
        {1: "dead"},
        "resumed",
        {"send": 2, "receive": 2, "rollback": 8},
        (((tuple(range(8)),), 2, None), ((FOUR, (4, 5, 6, 7)), 2, None)),
        strategies="replace",
    ),
    "dump-refused-when-corrupted": Scenario({2: "corrupted"}, "unsaved", {"save": 0, "send": 0}),
    "precision-error": Scenario({2: "precision"}, calls={"send": 0, "load": 3, "load-damaged": 1}, **RELOADING),
}
UNIT_TESTS = {
    *("false-alarm", "fault-after-a-rank-exited", "step-calls-refused-during-dump", "local-copy-newest-usable-step"),
    *("forced-stop-at-next-update", "stale-and-repeated-commands", "bad-replica-declarations"),
}
IN_TEST_ENGINE = {
    *("dump-chosen-by-engine", "engine-chooses-exit", "engine-rejects-offer", "engine-skips-stop"),
    *("engine-invalid-strategy", "engine-stop-before-any-rank", "downgrade", "downgrade-then-upgrade"),
    *("pause-continue", "hot-switch-waits-for-replacement"),
}
IN_TEST_BACKUPS = {"backup-takes-over"}


@pytest.mark.parametrize("scenario", SCENARIOS.values(), ids=SCENARIOS)
async def test_scenario(tmp_path, scenario):
    async with Job(tmp_path, scenario).running() as job:
        dead = [job.ranks[rank] for rank, fault in scenario.faults.items() if fault == "dead"]
        for rank, fault in scenario.faults.items():
            if fault in ("uce", "corrupted", "process"):
                job.ranks[rank].state = [None] * len(job.ranks[rank].groups)
            if fault != "dead":
                job.ranks[rank].processor.report_fault(RuntimeError(fault))
        await job.on(dead, Rank.die)
        if scenario.strategies == "replace" and scenario.result == "resumed":
            await job.until(lambda: job.dispatcher.job.state.generation)
            lost = dead.pop().rank
            [job.ranks[lost]] = await job.on([lost], lambda rank: Rank(job, rank))
        live = [rank for rank in job.ranks if rank not in dead]
        endings = await job.on(
            live, lambda r: r.processor.start(r.groups) if r.processor.replacement else r.processor.wait_for_verdict()
        )
        assert {name: job.calls[name] for name in scenario.calls} == scenario.calls
        saved = checkpoints.final_path(tmp_path / "checkpoints", 2)
        assert saved.exists() == (scenario.result == "saved")
        if scenario.result in ("resumed", "reloaded"):
            step = 2 if scenario.result == "resumed" else 1
            assert endings == ["returned"] * job.size
            assert [(rank.processor.step, rank.state) for rank in live] == [(step, r.state_at(step)) for r in live]
            return
        assert endings == ["exited"] * len(live)
        if saved.exists():
            written = {json.dumps(state) for path in saved.glob("rank-*") for state in json.loads(path.read_text())}
            whole = {json.dumps(state) for rank in job.ranks for state in rank.state_at(2)}
            leftover = {state for state in whole if "leftover" in state}
            assert written in (whole - leftover, leftover or None)


PLAIN = Scenario({}, "")


async def test_false_alarm(tmp_path):
    async with Job(tmp_path, PLAIN).running() as job:
        job.dispatcher.handle(Tick())
        job.dispatcher.handle(FromRank(0, 7, 0, Fault(2, "from a process that is not the rank's")))
        assert (job.dispatcher.job.stage, job.dispatcher.job.state.generation, job.calls) == ("training", 0, {})


async def test_fault_after_a_rank_exited(tmp_path):
    async with Job(tmp_path, PLAIN).running() as job:
        leaving = asyncio.ensure_future(job.on(job.ranks[:1], lambda rank: rank.processor.finish()))
        await job.until(lambda: job.dispatcher.job.state.members[0].finished)
        job.ranks[3].processor.report_fault(RuntimeError("uce"))
        assert await job.on(job.ranks[1:], lambda rank: rank.processor.wait_for_verdict()) == ["exited"] * 3
        await leaving
        assert (await job.dispatcher.outcome).saved_step == 2


async def test_step_calls_refused_during_dump_and_forced_stop_at_next_update(tmp_path):
    for strategies, ending in (("save", "exited"), ("retry", "returned")):
        async with Job(tmp_path / strategies, replace(PLAIN, strategies=strategies)).running() as job:
            job.ranks[3].processor.report_fault(RuntimeError("uce"))
            await job.until(lambda: all(rank.processor.stopped for rank in job.ranks))

            def try_to_update(rank):
                with pytest.raises(ttp.Interrupted):
                    rank.update()
                rank.processor.wait_for_verdict()

            assert await job.on(job.ranks, try_to_update) == [ending] * 4
            assert [rank.processor.step for rank in job.ranks] == [2] * 4


@pytest.mark.parametrize(("updating", "step"), [((), 2), (FOUR, 1)])
async def test_local_copy_newest_usable_step(tmp_path, updating, step):
    async with Job(tmp_path, replace(PLAIN, kinds=layout(1), updating=updating)).running() as job:
        for rank in job.ranks:  # Each has a copy of step 1.
            rank.processor.register(clean=lambda context: replace(context.holdings, steps=(1, *context.holdings.steps)))
        job.ranks[0].processor.report_fault(RuntimeError("uce-low"))
        await job.on(job.ranks, lambda rank: rank.processor.wait_for_verdict())
        assert [rank.processor.step for rank in job.ranks] == [step] * 4


async def test_stale_and_repeated_commands(tmp_path, monkeypatch):
    async with Job(tmp_path, PLAIN).running() as job:
        replies, peer, rank = [], job.dispatcher.board.holder_of(0), job.ranks[0]
        handle = job.dispatcher.job.handle

        def tap(event, now_s):
            if isinstance(message := getattr(event, "message", None), Reply):
                replies.append(message.order)
            return handle(event, now_s)

        monkeypatch.setattr(job.dispatcher.job, "handle", tap)
        waiting = asyncio.ensure_future(job.on([rank], lambda rank: rank.processor.wait_for_verdict()))
        job.dispatcher.board.tell([peer], Order(10, (Action.REBUILD,), 60))
        await job.until(lambda: replies)
        for order in (
            Order(9, (Action.REBUILD,), 60),
            Order(10, (Action.REBUILD,), 60),
            Order(11, (Action.RESUME,), 60),
        ):
            job.dispatcher.board.tell([peer], order, generation=1)
        await waiting
        await job.until(lambda: len(replies) > 1)
        assert (replies, job.calls["rebuild"]) == ([10, 10], 1)


@pytest.mark.parametrize(
    "groups", [[ttp.ReplicaGroup((0, 2), 2), ttp.ReplicaGroup((1, 3), 2)], [ttp.ReplicaGroup((0, 2), 0)]]
)
async def test_bad_replica_declarations(tmp_path, groups):
    async with Job(tmp_path, PLAIN).running() as job:
        with pytest.raises(ttp.UsageError, match="declared the replica group"):
            job.ranks[0].processor.start(groups)


def test_every_situation_of_the_reference_is_tested():
    path = ROOT.parent / "shared" / "reference" / "mindio-scenarios.json"
    if not path.exists():
        pytest.skip("the reference's list is not beside the checkout")
    names = {scenario["id"] for scenario in json.loads(path.read_text())["scenarios"]}
    assert names <= SCENARIOS.keys() | UNIT_TESTS | IN_TEST_ENGINE | IN_TEST_BACKUPS
