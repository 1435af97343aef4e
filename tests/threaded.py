"""A real controller and real processors over gRPC, with each rank on a thread. They start at step 2."""

import asyncio
import contextlib
import json
import queue
import threading
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from processes import wait_until

import ttp
from ttp.controller.server import serve
from ttp.controller.settings import load_settings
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


class Rank:
    """Its state names the shards that it holds and their step, so that a wrong donor or saver would show."""

    def __init__(self, job, rank):
        self.job, self.rank = job, rank
        self.contexts = defaultdict(list)  # by handler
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
        names += ("pause", "resume", "downgrade_rebuild", "upgrade_rebuild", "upgrade_repair", "upgrade_rollback")
        processor.register(**{name: self.handler(name) for name in names})

    def state_at(self, step):
        places = [resolve(kind, group).holders for kind, group in enumerate(self.groups)]
        return [(step, next((ranks for ranks in holders if self.rank in ranks), "leftover")) for holders in places]

    def handler(self, name):
        def handle(context):
            if name == self.job.scenario.failing and self.job.begun:
                raise OSError("the handler failed")
            self.job.count(name)
            self.contexts[name].append(context)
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

    upgrade_repair = repair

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
        self._lock, self._threads = threading.Lock(), ThreadPoolExecutor(self.size + 3)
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
    async def running(self, **settings):
        settings |= {"world_size": self.size, "strategies": self.scenario.strategies, "checkpoint_every": 0}
        async with serve(load_settings(run_dir=self.directory, **settings)) as controller:
            self.dispatcher, self.address = controller.dispatcher, controller.address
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
