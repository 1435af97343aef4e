"""The situations that MindIO TFT's tests check, through a real controller and real processors over gRPC.

Each rank has applied step 2 when the faults come. docs/mindio.md explains the outcomes that differ.
"""

import asyncio
import contextlib
import json
import queue
import threading
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

import pytest
from processes import ROOT, wait_until

import ttp
from ttp.controller.server import serve
from ttp.controller.settings import load_settings
from ttp.core.events import FromRank, Tick
from ttp.core.messages import Action, Fault, Order, Reply
from ttp.core.replicas import resolve
from ttp.storage import checkpoints

FOUR = (0, 1, 2, 3)
KINDS = {
    "process": ttp.FaultKind.DEVICE_LOST,
    "uce": ttp.FaultKind.STATE_LOST,
    "uce-low": ttp.FaultKind.STATE_INTACT,
    "corrupted": ttp.FaultKind.STATE_CORRUPTED,
    "precision": ttp.FaultKind.PRECISION,
    "communication": ttp.FaultKind.COMMUNICATION,
}


@dataclass(frozen=True)
class Scenario:
    faults: dict  # by rank: a key of KINDS, or "dead"
    result: str
    calls: dict = field(default_factory=dict)  # summed over the ranks
    kinds: tuple = (((FOUR,), 2, None),)  # for each optimizer: its groups, count and shift
    strategies: str = "retry"
    updating: tuple = ()
    failing: str = ""  # a handler, on all ranks


def layout(count, shift=None):
    return (((FOUR,), count, shift),)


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
    "dump-chosen-by-engine": replace(DUMP, strategies="save"),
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
WAITING = ("engine-", "downgrade", "pause-", "hot-switch-", "backup-")  # for the engine, draining and backups


class Rank:
    """Its state names the shards that it holds and their step, so that a wrong donor or saver would show."""

    def __init__(self, job, rank):
        self.job, self.rank = job, rank
        self.processor = processor = ttp.Processor(rank, job.size, run_dir=job.directory)
        self.groups = [
            ttp.ReplicaGroup(ranks, count, shift)
            for groups, count, shift in job.scenario.kinds
            for ranks in groups
            if rank in ranks
        ]
        self.state = [None] * len(self.groups) if processor.replacement else self.state_at(processor.step)
        processor.add_classifier(lambda error: KINDS.get(str(error)))
        names = ("stop", "clean", "rebuild", "repair", "reload", "rollback", "save", "rename", "exit")
        processor.register(**{name: self.handler(name) for name in names})

    def state_at(self, step):
        places = [resolve(kind, group).holders for kind, group in enumerate(self.groups)]
        return [(step, next((ranks for ranks in holders if self.rank in ranks), "leftover")) for holders in places]

    def handler(self, name):
        def handle(context):
            if name == self.job.scenario.failing and self.job.begun:
                raise OSError("the handler failed")
            self.job.count(name)
            return getattr(self, name, lambda context: None)(context)

        return handle

    def repair(self, context):
        for move in context.transfers:
            wire = self.job.wires[context.generation, move]
            self.job.count("send" if move.source == self.rank else "receive")
            if move.source == self.rank:
                wire.put(self.state[move.kind])
            else:
                self.state[move.kind] = wire.get(timeout=60)

    def reload(self, context):
        self.job.count("load-damaged" if context.damaged else "load")
        self.state = self.state_at(int((context.directory / "step").read_text()))

    def save(self, context):
        (context.directory / f"rank-{self.rank}").write_text(json.dumps(self.state))

    def rename(self, context):
        context.source.rename(context.destination)

    def update(self):
        self.processor.begin_update()
        self.state = self.state_at(self.processor.step + 1)
        self.processor.finish_update(self.processor.step + 1)

    def die(self):
        self.processor._orders.close()


class Job:
    def __init__(self, directory, scenario):
        self.directory, self.scenario = directory, scenario
        self.size = sum(map(len, scenario.kinds[0][0]))
        self.calls, self.wires, self.begun = Counter(), defaultdict(queue.Queue), False
        self._lock, self._threads = threading.Lock(), ThreadPoolExecutor(self.size + 1)
        staging = checkpoints.staging_path(directory / "checkpoints", 1, 0)
        staging.mkdir(parents=True)
        (staging / "step").write_text("1")
        checkpoints.seal(staging, 1, self.size, "")
        checkpoints.publish(staging, checkpoints.final_path(staging.parent, 1))

    def count(self, name):
        with self._lock:
            self.calls[name] += 1

    async def on(self, ranks, function):
        def guarded(rank):
            with contextlib.suppress(SystemExit):
                return function(rank) or "returned"
            return "exited"

        return await asyncio.gather(*(asyncio.wrap_future(self._threads.submit(guarded, rank)) for rank in ranks))

    @contextlib.asynccontextmanager
    async def running(self):
        settings = {"world_size": self.size, "strategies": self.scenario.strategies, "checkpoint_every": 0}
        async with serve(load_settings(run_dir=self.directory, **settings)) as controller:
            self.dispatcher = controller.dispatcher
            self.ranks = await self.on(range(self.size), lambda rank: Rank(self, rank))
            try:
                await self.on(self.ranks, lambda rank: rank.processor.start(rank.groups))
                for rank in self.ranks:
                    rank.processor.begin_update() if rank.rank in self.scenario.updating else rank.update()
                self.begun = True
                yield self
            finally:
                await self.on(self.ranks, Rank.die)
                self._threads.shutdown(wait=False)

    async def until(self, condition):
        await asyncio.to_thread(wait_until, condition, "the scenario to move on")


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
        replies, peer, rank = [], job.dispatcher._ranks[0], job.ranks[0]
        handle = job.dispatcher.job.handle

        def tap(event, now_s):
            if isinstance(message := getattr(event, "message", None), Reply):
                replies.append(message.order)
            return handle(event, now_s)

        monkeypatch.setattr(job.dispatcher.job, "handle", tap)
        waiting = asyncio.ensure_future(job.on([rank], lambda rank: rank.processor.wait_for_verdict()))
        peer.send(Order(10, (Action.REBUILD,), 60))
        await job.until(lambda: replies)
        for order in (
            Order(9, (Action.REBUILD,), 60),
            Order(10, (Action.REBUILD,), 60),
            Order(11, (Action.RESUME,), 60),
        ):
            peer.send(order)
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


def test_every_situation_of_the_reference_is_here_or_waits_for_a_feature():
    path = ROOT.parent / "shared" / "reference" / "mindio-scenarios.json"
    if not path.exists():
        pytest.skip("the reference's list is not beside the checkout")
    names = {scenario["id"] for scenario in json.loads(path.read_text())["scenarios"]}
    assert {name for name in names if not name.startswith(WAITING)} <= SCENARIOS.keys() | UNIT_TESTS
