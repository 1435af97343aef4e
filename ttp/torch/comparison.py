"""Checksums of what must be equal on all ranks, and when to take them."""

import time
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ttp.processor import Processor
from ttp.torch import parts
from ttp.torch.packing import checksum
from ttp.torch.protected import Protected

_SHARE_OF_TIME = 0.005


class Comparison:
    """Covers DDP's parameters, or with no DDP the optimizers', and the optimizers' state for them.

    Scripts often let anything else differ, such as an average of the weights that only rank 0 keeps.
    """

    def __init__(self, processor: Processor, protected: Protected) -> None:
        self.verified: int | None = None
        self._standing, self._alone = processor.standing, processor.world_size == 1
        replicated = protected.replicated
        self._optimizers = {name: part for name, part in replicated.items() if isinstance(part, parts.Optimizer)}
        shared = protected.wrappers.parameters() or [p for part in self._optimizers.values() for p in part.parameters()]
        self._shared = set(map(id, shared))
        by_address = {parameter.data_ptr(): parameter for parameter in shared}
        self._weights = {
            name: {
                key: by_address[value.data_ptr()]
                for key, value in part.state().items()
                if type(value) is torch.Tensor
                and value.layout is torch.strided
                and value.numel()
                and value.data_ptr() in by_address
            }
            for name, part in replicated.items()
            if isinstance(part, parts.Module)
        }
        self._affordable_s = time.monotonic() + processor.replacement  # Its state has just been compared.

    @property
    def wanted(self) -> bool:
        return self._standing.checksum_every is not None and not self._alone

    def is_affordable(self) -> bool:
        return self._standing.checksum_every == 0 and not self._alone and time.monotonic() >= self._affordable_s

    def is_due(self, step: int, *, asked: bool, written: bool) -> bool:
        """The same on all ranks. `asked` says that some rank has found it affordable."""
        every = self._standing.checksum_every
        if written:  # If the script's own writes make the ranks differ, that must not be taken for corruption later.
            return self.wanted
        return self.wanted and (0 < step <= self._standing.checksum_until or (step % every == 0 if every else asked))

    def take(self) -> int:
        began_s = time.monotonic()
        [value] = self.checksums()
        self._affordable_s = began_s + (time.monotonic() - began_s) / _SHARE_OF_TIME
        return value

    def checksums(self, states: Mapping[str, Any] | None = None) -> tuple[int, ...]:
        """Of the live state, unless given a copy. There is none if there is no replica to compare with."""
        return () if self._alone else (checksum(self._tensors(states)),)

    def _tensors(self, states: Mapping[str, Any] | None) -> Iterator[Any]:
        for name, weights in self._weights.items():
            yield from map(states[name].get, weights) if states else weights.values()
        for name, optimizer in self._optimizers.items():
            by_index = (states[name] if states else optimizer.state()).get("state", {})
            for index, parameter in enumerate(optimizer.numbered):
                if id(parameter) in self._shared and isinstance(entries := by_index.get(index), dict):
                    yield from (entries[key] for key in sorted(entries, key=str))
