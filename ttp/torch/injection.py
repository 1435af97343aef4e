"""The points and the effects that fault injection needs from PyTorch. With no fault asked for, it adds no hook."""

import math
import random
from collections.abc import Callable

import torch
from torch.nn.modules.module import register_module_forward_pre_hook

from ttp.faults.injector import Injector
from ttp.torch.groups import DataPlane
from ttp.torch.packing import raw_bytes
from ttp.torch.protected import Protected


class Points:
    def __init__(self, injector: Injector, plane: DataPlane, protected: Protected, step: Callable[[], int]) -> None:
        self._injector, self._protected, self._step = injector, protected, step
        self._ahead: set[str] = set()  # points that this block has yet to pass
        self._poisoning = False
        self._hooks = []
        if injector.injections:
            self._hooks = [parameter.register_hook(self._in_backward) for parameter in self._trained()]
            self._hooks.append(register_module_forward_pre_hook(lambda module, inputs: self._pass("forward")))
            injector.effects |= {"nan": self._poison, "bitflip": self._flip_a_bit, "communication": plane.cut}
            injector.effects |= dict.fromkeys(("uce-lost", "uce-corrupted", "precision"), self._scribble)

    def reach(self, point: str) -> None:
        self._injector.reach(point, self._step())
        if self._poisoning and point == "gradients":
            gradient = next((p.grad for p in self._trained() if p.grad is not None), None)
            if gradient is not None:
                self._poisoning = False
                gradient.fill_(math.nan)

    def enter_block(self) -> None:
        self._ahead = {"forward", "backward"}

    def leave_block(self) -> None:
        self._ahead = set()

    def after_fetch(self) -> None:
        position = self._protected.feed.position() if self._hooks else None
        if position is None:
            return
        # A loader shows that its epoch is over only when it is asked for more.
        if position["offset"] == 1 and position["epoch"]:
            self._injector.epoch = position["epoch"] - 1
            self.reach("epoch-end")
        self._injector.epoch = position["epoch"]
        if position["offset"] == 1:
            self.reach("epoch-start")

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _trained(self) -> list[torch.Tensor]:
        return [parameter for parameter in self._protected.parameters if parameter.requires_grad and parameter.numel()]

    def _pass(self, point: str) -> None:
        if point in self._ahead:
            self._ahead.remove(point)
            self.reach(point)

    def _in_backward(self, gradient: torch.Tensor) -> torch.Tensor | None:
        self._pass("backward")
        if not self._poisoning or gradient is None:
            return None
        self._poisoning = False
        return gradient * math.nan

    def _poison(self) -> None:
        self._poisoning = True

    def _flip_a_bit(self) -> None:
        """One that changes a weight by a few percent: too little to show in the loss, too much to round away."""
        parameter = random.Random(f"{self._step()}-{torch.distributed.get_rank()}").choice(self._trained()).data
        values = raw_bytes(parameter).view(parameter.dtype)
        size = parameter.element_size()
        raw_bytes(parameter)[int(values.abs().argmax()) * size + max(size - 2, 0)] ^= 4

    def _scribble(self) -> None:
        for parameter in self._trained():
            parameter.data.fill_(math.nan)
