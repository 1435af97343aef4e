"""Process groups that keep their identity while the communicator inside is cut and rebuilt."""

import contextlib
from collections.abc import Callable
from datetime import timedelta
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from ttp.errors import Interrupted
from ttp.torch import devices, nccl
from ttp.torch.gloo import Communicator
from ttp.torch.work import POINT_TO_POINT, Call, StableWork

if TYPE_CHECKING:
    from ttp.torch.plane import DataPlane

BACKEND = "ttp"
# The names of torch 2.11 and of later versions; each takes its outputs as the first argument.
_OPERATIONS = """
    allreduce allreduce_coalesced broadcast reduce gather gather_single scatter barrier send recv recv_anysource
    allgather allgather_coalesced _allgather_base all_gather_single
    allgather_into_tensor_coalesced all_gather_single_coalesced
    reduce_scatter _reduce_scatter_base reduce_scatter_single
    reduce_scatter_tensor_coalesced reduce_scatter_single_coalesced
    alltoall alltoall_base all_to_all_single
""".split()  # noqa: SIM905


class StableGroup(dist.ProcessGroup):
    def __init__(self, plane: "DataPlane", ranks: tuple[int, ...], rank: int, timeout: timedelta) -> None:
        super().__init__(rank, len(ranks))  # type: ignore[call-arg]
        self.ranks, self.timeout = ranks, timeout
        self.spans_all = ranks == tuple(range(plane.world_size))
        self.communicator: Communicator | None = None
        self.on_nccl, self.options = False, None  # for its CUDA tensors
        self.channel: nccl.Channel | None = None
        self.device_in_setup: torch.device | None = None  # of a collective that NCCL had then
        self.met_in_setup = False  # at a barrier
        self._plane = plane
        self._name = self._description = ""

    def getBackendName(self) -> str:
        return BACKEND

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu"), torch.device("cuda")]

    def _get_backend(self, device: torch.device) -> Any:
        """torch asks it for abilities. The real one would escape recoveries."""
        return SimpleNamespace(supports_coalescing=False, supports_splitting=False, supports_time_estimate=False)

    def set_timeout(self, timeout: timedelta) -> None:
        self.timeout = timeout
        if self.communicator:
            self.communicator.waits.limit_s, gloo_timeout = self._plane.limits(self)
            self.communicator.timeout = gloo_timeout
            self.communicator.issue("set_timeout", gloo_timeout)
            if self.channel:
                self.channel.set_timeout(gloo_timeout)

    def shutdown(self) -> None:
        self._plane.forget(self)

    def monitored_barrier(self, timeout: timedelta | None = None, wait_all_ranks: bool = False) -> None:
        self.barrier().wait(timeout or self.timeout)

    def _call(self, operation: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> StableWork:
        call, plane = Call(operation, args, self.ranks), self._plane
        plane.on_call(call, self.spans_all)
        tensor = call.first_tensor() if self.on_nccl else None
        device = tensor.device if tensor is not None and nccl.carries(tensor) else None
        if device and plane.in_setup:
            self._note_in_setup(operation, device)
        elif operation == "barrier" and self.on_nccl:
            self._meet_on_device()

        def issue(call: Call) -> StableWork:
            communicator = plane.communicator_of(self)
            adapted, finish = plane.adapt(call, self) if plane.carriers else (call, None)
            if device and self.channel:
                work = plane.traffic.issue(self.channel, call, adapted, device, **kwargs)
            else:
                work = StableWork.of(communicator, call, communicator.issue(adapted.operation, *adapted.args, **kwargs))
            work.on_success = finish
            return work

        def perform() -> StableWork:
            return plane.rerun.collective(call, issue) if plane.rerun else issue(call)

        interceptor = plane.interceptor
        return interceptor(call, perform) if interceptor else perform()

    def _meet_on_device(self) -> None:
        """As NCCL's own barrier does. Scripts count on it to connect the group, for messages among some of it."""
        devices.finish_stream()
        self.met_in_setup |= self._plane.in_setup
        if self.channel and not self._plane.in_setup and (device := devices.of_model()):
            with contextlib.suppress(Interrupted):  # The barrier itself says so.
                self.channel.connect(device)

    def _note_in_setup(self, operation: str, device: torch.device) -> None:
        if operation not in POINT_TO_POINT:
            self.device_in_setup = device
        elif self._plane.rerun:
            self._plane.rerun.give_up("its set-up sends CUDA tensors from rank to rank")


def _forward(operation: str) -> Callable[..., StableWork]:
    # A script may compile code that makes collective calls.
    return torch.compiler.disable(lambda self, *args, **kwargs: self._call(operation, args, kwargs))  # type: ignore[no-any-return]


for _operation in _OPERATIONS:
    setattr(StableGroup, _operation, _forward(_operation))
