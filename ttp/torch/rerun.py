"""Lets the ranks outlive a peer that is lost during set-up.

Its replacement runs the script from the top, while each survivor repeats its own part in the collectives so far.
If that gives other results than the script has already seen, the controller starts all ranks again.
"""

import contextlib
import pickle
import pickletools
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
from torch.utils import _pytree as pytree

from ttp.errors import FaultKind, TtpError
from ttp.processor import Processor, RebuildContext
from ttp.torch.packing import checksum, host_bytes
from ttp.torch.pending import Pending
from ttp.torch.work import Call, StableWork

_MAX_HELD_BYTES = 256 << 20
_PADDED = ("allgather", "gather", "scatter")  # as they carry objects


class Rerun:
    def __init__(self, processor: Processor, start_over: Callable[[], None]) -> None:
        self._processor, self._start_over = processor, start_over
        self._log: list[Callable[[], object]] = []
        self._obstacle = ""
        self._held = 0
        processor.register(rejoin=self._repeat)

    def run(self, action: Callable[[], object]) -> None:
        """Runs it now, and again whenever the set-up is repeated."""
        if not self._obstacle:
            self._log.append(action)
        try:
            action()
        except Exception as error:
            broken = self._processor.classify(error) is FaultKind.COMMUNICATION
            if not (broken and self._processor.wait_to_rejoin()):
                self.give_up("a collective in its set-up has failed")
                raise

    def collective(self, call: Call, issue: Callable[[Call], StableWork]) -> StableWork:
        tensors = _tensors(call.args)
        self._held += sum(tensor.nbytes for tensor in tensors if not tensor.is_sparse)
        if self._held > _MAX_HELD_BYTES or any(tensor.is_sparse for tensor in tensors):
            self.give_up(f"its set-up's collectives are sparse, or carry over {_MAX_HELD_BYTES >> 20} MiB")
        if self._obstacle:
            return issue(call)
        work = _Repeatable(self, call, issue)
        self.run(work.issue)
        return work

    def give_up(self, obstacle: str) -> None:
        self._obstacle, self._log = self._obstacle or obstacle, []

    def _repeat(self, context: RebuildContext) -> None:
        if self._obstacle:
            raise TtpError(self._obstacle)
        self._start_over()
        for action in self._log:
            action()


class _Repeatable(StableWork):
    def __init__(self, rerun: Rerun, call: Call, issue: Callable[[Call], StableWork]) -> None:
        super().__init__(call, Pending)
        self._rerun, self._issue = rerun, issue
        self._inputs = _clone(call.args)
        self._work: StableWork | None = None
        self._seen: int | None = None  # the checksum of the results that the script was given
        self._issued = False

    def issue(self) -> None:
        call = self._call if self._seen is None else Call(self._call.operation, _clone(self._inputs))
        if self._issued and self._seen is None:  # The broken attempt may have left anything in them.
            for tensor, original in zip(_tensors(call.args), _tensors(self._inputs), strict=True):
                tensor.data.copy_(original)
        self._issued = True
        self._work = self._issue(call)
        self._inner = self._work._inner

    def wait(self, timeout: timedelta | None = None) -> bool:
        def finish() -> None:
            assert self._work
            self._work.wait(timeout)
            call = self._work._call
            seen = checksum(map(_unpadded, call.outputs()) if call.operation in _PADDED else call.outputs())
            if self._seen not in (None, seen):
                raise TtpError(f"{call.operation} gave another result when its set-up was repeated")
            self._seen = seen

        if self._seen is None:
            self._rerun.run(finish)
        self._succeed()
        return True

    def _outcome(self) -> Pending:
        assert self._work
        if self._seen is None:
            self._rerun.give_up("its set-up follows a collective through a future")
        return self._work._outcome()


def _tensors(args: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(args) if isinstance(leaf, torch.Tensor)]


def _clone(args: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), args))


def _unpadded(tensor: torch.Tensor) -> torch.Tensor:
    """An object travels as a pickle, padded with whatever was in memory. This finds its end without loading it."""
    if tensor.dtype is torch.uint8 and tensor.dim() == 1 and tensor[:1].tolist() == [pickle.PROTO[0]]:
        with contextlib.suppress(ValueError):
            return tensor[: max(position or 0 for _, _, position in pickletools.genops(bytes(host_bytes(tensor))))]
    return tensor
