"""The names that a training script uses."""

import atexit
import contextlib
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from ttp.errors import UsageError
from ttp.processor import Processor
from ttp.processor.faults import Classifier
from ttp.torch import backends, checkpoint, devices, parts, shards
from ttp.torch.checks import check_nothing_left_out, check_transferable
from ttp.torch.ddp import Wrappers
from ttp.torch.division import Division
from ttp.torch.errors import classify
from ttp.torch.feeds import feed_for
from ttp.torch.fsdp import Sharders
from ttp.torch.generators import Generators
from ttp.torch.guard import Guard
from ttp.torch.loop import Loop, Periodic
from ttp.torch.lots import Lots
from ttp.torch.packing import dumps, loads
from ttp.torch.pipelines import Pipelines
from ttp.torch.plane import DataPlane
from ttp.torch.protected import Protected
from ttp.torch.setup_record import Recorder, Replayer
from ttp.torch.snapshots import Snapshots, SnapshotSettings
from ttp.torch.step import Step
from ttp.torch.summary import summarize
from ttp.torch.survey import Findings, survey
from ttp.torch.timeline import Copies
from ttp.torch.zero import Zero, is_zero, shard_group

_DEFAULT_COPY_LIMIT = 1 << 30


def init(
    backend: str | None = None,
    *,
    timeout: timedelta | None = None,
    copy_limit: int = _DEFAULT_COPY_LIMIT,
    local_copy: bool = False,
    snapshot_every: int | None = None,
    snapshot_limit: int | None = None,
) -> "Job":
    """Joins the job and makes the default process group, in place of `dist.init_process_group`.

    `timeout` is the group's. `copy_limit` is the largest state, in bytes, of which a rank keeps a copy in host
    memory when the script does things after its update that could not otherwise be undone. `local_copy` takes
    that copy at every step, whatever its size, so that a rank can undo a torn update by itself.

    State with no replica is kept in snapshots in host memory, as often as costs under 3% of the time. `snapshot_every`
    sets that interval in steps, for any job; 0 turns them off. `snapshot_limit` is the most memory, in bytes for each
    rank, that they may take: by default, half of what is free.
    """
    snapshot_limit = int(snapshot_limit) if isinstance(snapshot_limit, float) else snapshot_limit  # as in 8e9
    for name, value in (("snapshot_every", snapshot_every), ("snapshot_limit", snapshot_limit)):
        _require_count(name, value or 0, 0)
    backend = backends.for_gpus(backend or os.environ.get("TTP_BACKEND"))
    if dist.is_initialized():
        raise UsageError(
            "a process group exists already. Call ttp.torch.init once, in place of init_process_group, "
            "and before a framework makes one, as TrainingArguments does."
        )
    copies, snapshots = Copies(copy_limit, local_copy), SnapshotSettings(snapshot_every, snapshot_limit)
    return Job(Processor(), backend, timeout, copies, snapshots)


class Job:
    """This rank's handle on the job. `ttp.torch.init` makes it."""

    def __init__(
        self, processor: Processor, backend: str, timeout: timedelta | None, copies: Copies, snapshots: SnapshotSettings
    ) -> None:
        self.world_size = processor.world_size
        self._processor, self._copies, self._snapshot_settings = processor, copies, snapshots
        self._replicated: dict[str, parts.Part] = {}
        self._per_rank: dict[str, parts.Part] = {}
        self._periodic: list[Periodic] = []
        self._started = False
        self._plane = plane = DataPlane(processor)
        self._wrappers = Wrappers(plane)
        processor.register(stop=lambda context: plane.cut(context.deadline))
        processor.add_classifier(lambda error: classify(error, in_setup=not self._started))
        atexit.register(self._close, os.getpid())
        plane.install(backend, timeout)
        self._findings: Findings | None = None
        if processor.replacement:
            findings, limit, calls = loads(processor.setup_record)
            self._snapshot_settings = SnapshotSettings(snapshots.every, limit)  # Less memory is free by now.
            self._findings, plane.interceptor = Findings(**findings), Replayer(calls)
        else:
            plane.interceptor = Recorder()

    @property
    def rank(self) -> int:
        """In a shrunk job, that of the batch in hand; and outside the loop over them, 0 on rank 0's carrier."""
        return self._plane.acting

    @property
    def missing_ranks(self) -> tuple[int, ...]:
        """Those that the job goes without for now."""
        return tuple(self._processor.carriers)

    @property
    def step(self) -> int:
        """The number of steps committed so far."""
        return self._processor.step

    def protect(self, *, per_rank: bool = False, **objects: object) -> None:
        """Names the state that rolls back, moves to replacements and is saved. May be called several times.

        With `per_rank`, each rank has values of its own, which are copied to other ranks at every step.
        """
        self._require_setup("job.protect")
        for name, target in objects.items():
            if name in self._replicated or name in self._per_rank or name == "ttp" or not name.isidentifier():
                raise UsageError(f"the name {name!r} is taken or is no identifier. Give this object another name.")
            if target is not None:
                part = Zero(target) if is_zero(target) else parts.part_for(name, target)
                check_transferable(name, part)
                (self._per_rank if per_rank or isinstance(part, parts.Generator) else self._replicated)[name] = part

    def shard_group(self, replicas: int) -> dist.ProcessGroup:
        """The `process_group` for a `ZeroRedundancyOptimizer` whose shards are each to live on `replicas` ranks."""
        return shard_group(replicas)

    def every(self, steps: int, function: Callable[[], object]) -> None:
        """Calls `function` on all ranks after every `steps` steps, and again if a fault interrupts it."""
        self._require_setup("job.every")
        _require_count("job.every's interval", steps, 1)
        if not callable(function):
            raise UsageError(f"job.every was given {function!r}. Pass the function itself, without calling it.")
        self._periodic.append((steps, function))

    def add_classifier(self, classifier: Classifier) -> None:
        """`classifier(error)` returns a `ttp.FaultKind`, or None to leave the error to those added before."""
        self._processor.add_classifier(classifier)

    def slow(self, seconds: float) -> contextlib.AbstractContextManager[None]:
        """Declares work that other ranks may have to wait for. The hang timeout starts only after `seconds`."""
        return self._processor.slow(seconds)

    def steps(
        self, total: int, data: Iterable[Any] | Callable[[int, int], Any] | None = None, *, accumulate: int = 1
    ) -> Iterator[Step]:
        """Yields steps from where the job stands until `total` are committed, each with `accumulate` batches."""
        if self._started:
            raise UsageError("job.steps was called twice. Use one loop for the whole job, and branch on step.index.")
        _require_count("job.steps's total", total, 0)
        _require_count("accumulate", accumulate, 1)
        if self.step > total and self.rank == 0:
            print(f"ttp: the checkpoint is at step {self.step}, past job.steps's total of {total}", file=sys.stderr)
        return self._start(data).run(lambda index: index >= total, accumulate=accumulate)

    def _start(self, data: object, *, closure_first: bool = False) -> Loop:
        processor, plane = self._processor, self._plane
        self._wrappers.end_setup({id(part.target) for part in (self._replicated | self._per_rank).values()})
        recorder, plane.interceptor = plane.interceptor, None
        self._started = True
        protected = self._end_setup(data)
        record = b""
        if isinstance(recorder, Recorder):
            calls = recorder.seal(protected.bulk(protected.light()))
            guard = self._start_with_all(protected, data)
            record = dumps((vars(guard.division.findings), guard.snapshots.limit, calls))
        else:
            guard = self._guard_for(protected, Lots(protected))
        loop = Loop(processor, plane, protected, guard, self._periodic, closure_first=closure_first)
        division = guard.division
        processor.start(
            division.groups,
            has_private_state=True,
            setup_record=record,
            donors=division.donors,
            whole_replicas=division.is_sharded,
        )
        if plane.rerun:
            plane.rerun.give_up("training has begun")
            plane.rerun = None
        return loop

    def _end_setup(self, data: object) -> Protected:
        named = self._replicated | self._per_rank
        self._plane.end_setup()
        models = {name: part.target for name, part in named.items() if isinstance(part, parts.Module)}
        devices.adopt(parameter for model in models.values() for parameter in model.parameters())
        devices.check_health()
        sharders = Sharders()
        sharders.reshard()
        if not self._processor.replacement:
            check_nothing_left_out(named, self._wrappers)
        generators = Generators({"data": data, **models})
        feed = feed_for(data, self.rank, generators)
        return Protected(self._replicated, self._per_rank, self._wrappers, sharders, Pipelines(), generators, feed)

    def _start_with_all(self, protected: Protected, data: object) -> Guard:
        """What a replacement leaves out, as it gets the results from the others."""
        processor, plane, rerun = self._processor, self._plane, self._plane.rerun
        assert rerun
        lots = Lots(protected)
        loaded = checkpoint.load(processor.checkpoint, protected, [self.rank]) if processor.checkpoint else None

        def find_replicas() -> None:
            self._findings = survey(plane.world, lots, self.rank, self.world_size)

        def start() -> None:
            with plane.unlogged():
                plane.connect()
                guard.snapshots.budget(plane.world)
                guard.start_at(processor.step, afresh=True)

        rerun.run(find_replicas)
        guard = self._guard_for(protected, lots)
        if loaded and (reason := guard.cast.take_up(*loaded[:2]) or loaded[2] or self._wrappers.inexact_when_new()):
            print(f"ttp: rank {self.rank} resumes; NOT EXACT: {reason}", file=sys.stderr)
        rerun.run(start)
        if self.rank == 0:
            for line in filter(None, (summarize(protected, guard.division, guard.snapshots), shards.unevenness(data))):
                print(f"ttp: {line}", file=sys.stderr)
        return guard

    def _guard_for(self, protected: Protected, lots: Lots) -> Guard:
        assert self._findings
        division = Division(protected, lots, self._findings, self.rank)
        snapshots = Snapshots(self._processor, protected, division, self._snapshot_settings)
        return Guard(self._processor, self._plane, protected, division, snapshots, self._copies)

    def _require_setup(self, call: str) -> None:
        if self._started:
            raise UsageError(f"{call} was called after job.steps. Move it above the training loop.")

    def _close(self, pid: int) -> None:
        if os.getpid() == pid:
            self._processor.finish(getattr(sys, "last_value", None))
            self._plane.close()


def _require_count(what: str, value: int, least: int) -> None:
    if not hasattr(value, "__index__") or value < least:
        raise UsageError(f"{what} is {value!r}. Give a whole number of at least {least}.")
