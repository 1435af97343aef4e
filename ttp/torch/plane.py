"""All of this process's groups, which are cut and rebuilt together."""

import contextlib
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from ttp.errors import Interrupted, TtpError
from ttp.processor import Processor
from ttp.torch import absentees, backends, devices, gloo, nccl
from ttp.torch.device_work import Traffic
from ttp.torch.gloo import Communicator
from ttp.torch.groups import BACKEND, StableGroup
from ttp.torch.pending import Pending
from ttp.torch.rerun import Rerun
from ttp.torch.waits import Waits
from ttp.torch.work import Call, StableWork, finished

_DIAGNOSIS = timedelta(seconds=5)  # for the controller to name the culprit before gloo gives up
_ABORT_S = 30  # if no order has set a deadline


class Interceptor(Protocol):
    def __call__(self, call: Call, perform: Callable[[], StableWork]) -> StableWork: ...


class _Places(dict[int, int]):
    """torch's table of a group's ranks, which also answers for the one that this process plays."""

    def __init__(self, places: dict[int, int], plane: "DataPlane", own: int) -> None:
        super().__init__(places)
        self._plane, self._own = plane, own

    def __contains__(self, rank: object) -> bool:
        return rank == self._plane.acting or super().__contains__(rank)

    def __missing__(self, rank: int) -> int:
        return {self._plane.acting: self[self._own]}[rank]


class DataPlane:
    def __init__(self, processor: Processor) -> None:
        self.interceptor: Interceptor | None = None
        self.on_call: Callable[[Call, bool], None] = lambda call, spans_all: None
        self.on_subgroup: Callable[[], None] = lambda: None
        self.acting, self.world_size = processor.rank, processor.world_size  # the rank that the script takes itself for
        self.carriers: Mapping[int, int] = {}
        self.in_steps = True  # and not in a `job.every` function, or after the loop
        self.traffic = Traffic(self.cut)
        self._processor = processor
        self._backend = backends.GLOO  # of the group that is being made
        self._lock = threading.Lock()
        self._groups: list[StableGroup] = []
        self._world: StableGroup | None = None
        self._from_setup: list[StableGroup] | None = None
        self._communicators: list[Communicator] = []
        self._formed: Counter[tuple[int, ...]] = Counter()
        self._disposals: list[Pending] = []
        self._offline = processor.replacement
        self.rerun = None if processor.replacement else Rerun(processor, self._start_over)

    def install(self, default: str, timeout: timedelta | None) -> None:
        """Makes the default group, and all later groups, stable ones."""
        dist.Backend.register_backend(BACKEND, self._create, extended_api=True, devices=["cpu", "cuda"])
        stock_helper = distributed_c10d._new_process_group_helper

        def helper(size: int, rank: int, ranks: list[int], backend: str, *args: Any, **kwargs: Any) -> Any:
            if ranks and not isinstance(dist.group.WORLD, StableGroup):
                return stock_helper(size, rank, ranks, backend, *args, **kwargs)
            if not ranks and backend != BACKEND:  # A new default group, after ours was destroyed.
                return stock_helper(size, rank, ranks, backend, *args, **kwargs)
            self._backend = default if backend == BACKEND else backends.for_gpus(backend)
            if ranks and list(ranks) != list(range(self.world_size)):
                self.on_subgroup()
            group, store = stock_helper(size, rank, ranks, dist.Backend(BACKEND), *args, **kwargs)
            if isinstance(group, StableGroup):
                # So that `get_backend` tells scripts what carries their tensors.
                distributed_c10d._world.pg_map[group] = (dist.Backend(self._backend), store)
            return group, store

        distributed_c10d._new_process_group_helper = helper  # type: ignore[assignment]
        rank, size = self._processor.rank, self._processor.world_size
        dist.init_process_group(BACKEND, store=dist.HashStore(), rank=rank, world_size=size, timeout=timeout)

    @property
    def world(self) -> Communicator:
        assert self._world
        return self.communicator_of(self._world)

    @property
    def in_setup(self) -> bool:
        return self._from_setup is None

    @contextlib.contextmanager
    def direct_line(self) -> Iterator[nccl.Channel | None]:
        """For moving state from GPU to GPU. It is apart from the script's, so that its memory can be given back."""
        assert self._world
        if not self._world.on_nccl:
            yield None
            return
        channel = nccl.Channel(self.world, "state")
        self.traffic.channels.append(channel)
        yield channel
        nccl.abort([channel], time.monotonic() + _ABORT_S)
        self.traffic.channels.remove(channel)
        channel.dispose()

    def act_as(self, rank: int) -> None:
        """For `dist.get_rank`. In a group that it is not in, that rank has this one's place."""
        self.acting, own, tables = rank, self._processor.rank, distributed_c10d._world.pg_group_ranks
        for group in self._groups:
            vars(group).pop("rank", None)
            if group.spans_all and rank != own:
                vars(group)["rank"] = lambda: rank
            elif rank != own and type(tables.get(group)) is dict:
                tables[group] = _Places(tables[group], self, own)

    def adapt(self, call: Call, group: StableGroup) -> tuple[Call, Callable[[], None] | None]:
        if self.carriers.keys().isdisjoint(group.ranks):
            return call, None
        if not self.in_steps and absentees.is_sum(call):
            self._processor.report_inexact(
                "a sum over the ranks outside a step has a carrier's value for each missing rank"
            )
        return absentees.adapt(call, group.ranks, self.carriers, None if self.in_steps else self._processor.rank)

    def end_setup(self) -> None:
        self._from_setup = list(self._groups)

    @contextlib.contextmanager
    def intercepted(self, interceptor: Interceptor | None) -> Iterator[None]:
        previous, self.interceptor = self.interceptor, interceptor
        try:
            yield
        finally:
            self.interceptor = previous

    @contextlib.contextmanager
    def unlogged(self) -> Iterator[None]:
        """For a part of the set-up that is repeated as a whole."""
        rerun, self.rerun = self.rerun, None
        try:
            yield
        finally:
            self.rerun = rerun

    def answering(self, answers: list[torch.Tensor]) -> contextlib.AbstractContextManager[None]:
        """Gives the next broadcasts these results, with no communication."""

        def answer(call: Call, perform: Callable[[], StableWork]) -> StableWork:
            call.outputs()[0].copy_(answers.pop(0))
            return finished(call)

        return self.intercepted(answer)

    def communicator_of(self, group: StableGroup) -> Communicator:
        """Connects the group if it is not connected in this generation."""
        if group.communicator:
            return group.communicator
        with self._lock:
            if self._offline or self._processor.store.closed:
                raise Interrupted("communication was cut for a recovery")
            # Named by order of connection, which unlike order of creation is the same on a replacement.
            self._formed[group.ranks] += 1
            name = f"{hash(group.ranks)}-{self._formed[group.ranks]}"
            limit_s, timeout = self.limits(group)
            live = tuple(rank for rank in group.ranks if rank not in self.carriers)
            waits = Waits(self._processor, live, self._formed[group.ranks], limit_s)
            communicator = Communicator(self._processor.store, name, self._processor.rank, live, timeout, waits)
            self._communicators.append(communicator)
            if group.on_nccl:
                group.channel = nccl.Channel(communicator, "nccl", group.options)
                self.traffic.channels.append(group.channel)
        communicator.connect()
        group.communicator = communicator
        return communicator

    def limits(self, group: StableGroup) -> tuple[float, timedelta]:
        """The default hang timeout, and gloo's own. A subgroup's short one raises its error as under torchrun."""
        world = self._world or group
        if group.timeout < world.timeout:
            return world.timeout.total_seconds(), group.timeout
        return group.timeout.total_seconds(), group.timeout + _DIAGNOSIS

    def cut(self, deadline: float | None = None) -> None:
        """May be called from any thread."""
        with self._lock:
            self._offline = True
            gloo.cut([communicator for communicator in self._communicators if not communicator.is_cut])
            nccl.abort(self.traffic.channels, deadline or time.monotonic() + _ABORT_S)

    def release(self) -> None:
        with self._lock:
            self._disposals = [communicator.dispose() for communicator in self._communicators] or self._disposals
            self._communicators = []
            self.traffic.release()
        for group in self._groups:
            group.communicator = group.channel = None

    def close(self) -> None:
        """gloo's threads call into Python, so they must be gone before the interpreter is."""
        with contextlib.suppress(TtpError):
            self.cut()
            self.release()
        for disposal in self._disposals:
            disposal.done.wait(timeout=1)

    def rebuild(self) -> None:
        """Groups made after set-up connect on their next use, as a replacement has yet to make them."""
        self._start_over()
        self.carriers = self._processor.carriers
        self.connect()

    def connect(self) -> None:
        """The set-up's groups. Later, a batch of messages among some ranks could not bring in the others."""
        for group in self._from_setup or ():
            if group in self._groups:
                self.communicator_of(group)
                device = group.device_in_setup or (devices.of_model() if group.met_in_setup else None)
                if group.channel and device:
                    group.channel.connect(device)

    def _start_over(self) -> None:
        self.release()
        with self._lock:
            self._offline = False
            self._formed.clear()

    def forget(self, group: StableGroup) -> None:
        if self.rerun:
            self.rerun.give_up("its set-up has destroyed a group")
        if group in self._groups:
            self._groups.remove(group)
        communicator, group.communicator = group.communicator, None
        channel, group.channel = group.channel, None
        if channel and channel in self.traffic.channels and not channel.host.is_cut:
            channel.close()
            self.traffic.channels.remove(channel)
        with self._lock:
            if communicator in self._communicators:
                self._communicators.remove(communicator)
                communicator.dispose().done.wait(timeout=1)

    def _create(self, options: Any, backend_options: Any) -> StableGroup:
        ranks = tuple(options.global_ranks_in_group or range(options.group_size))
        group = StableGroup(self, ranks, ranks.index(self._processor.rank), options.timeout)
        group.on_nccl, group.options = self._backend == backends.NCCL, backend_options
        self._groups.append(group)
        self.act_as(self.acting)
        self._world = self._world or group
        with contextlib.suppress(Interrupted):  # Its first use will say so, where that can be handled.
            self.rerun.run(lambda: self.communicator_of(group)) if self.rerun else self.communicator_of(group)
        return group
