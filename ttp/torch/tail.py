"""Collectives after the gate. One that fails must not tear a rank whose update has already been applied."""

import math
import sys
from collections.abc import Callable

import torch

from ttp.errors import Interrupted
from ttp.torch.work import Call, StableWork, finished

_MAX_LOGGED_ELEMENTS = 1024


class Tail:
    """Intercepts from the gate until the next step begins."""

    def __init__(self, rank: int, on_loss: Callable[[Exception], bool]) -> None:
        """`on_loss` says whether to carry on without the result."""
        self.has_results = False
        self.only_logging = True
        self.lost_results: list[torch.Tensor] = []
        self._rank, self._on_loss = rank, on_loss

    def __call__(self, call: Call, perform: Callable[[], StableWork]) -> StableWork:
        outputs = call.outputs()
        self.has_results |= bool(outputs)
        self.only_logging &= all(map(_is_statistic, outputs))
        try:
            work = perform()
        except Interrupted as error:
            work = finished(call, error)
        work.excuse = lambda error: self._excuse(call, outputs, error)
        return work

    def _excuse(self, call: Call, outputs: list[torch.Tensor], error: Exception) -> bool:
        if not self._on_loss(error):
            return False
        if outputs and not self.lost_results:
            print(f"ttp: rank {self._rank}: a fault cut {call.operation}; its result is NaN or -1", file=sys.stderr)
        for tensor in outputs:
            tensor.detach().fill_(math.nan if tensor.is_floating_point() or tensor.is_complex() else -1)
        self.lost_results += outputs
        return True


def _is_statistic(tensor: torch.Tensor) -> bool:
    """Such as a loss. NaN can stand in for it, and cannot be taken for a true value."""
    return tensor.is_floating_point() and tensor.numel() <= _MAX_LOGGED_ELEMENTS
