"""The points and the effects that fault injection needs from PyTorch. With no fault asked for, it adds no hook."""

import math
import random
from collections.abc import Callable

import torch
from torch.nn.modules.module import register_module_forward_pre_hook

from ttp.faults.injector import Injector
from ttp.torch.dtensors import local
from ttp.torch.packing import raw_bytes
from ttp.torch.plane import DataPlane
from ttp.torch.protected import Protected


class Points:
    def __init__(self, injector: Injector, plane: DataPlane, protected: Protected, step: Callable[[], int]) -> None:
        self._injector, self._protected, self._step = injector, protected, step
        self._ahead: set[str] = set()  # points that this block has yet to pass
        self._poisoning = False
        self._hooks = []
        if injector.injections:
            self._hooks = [parameter.register_hook(self._in_backward) for parameter in self._trained()]
            # FSDP's gradients are those of other tensors, so the hooks above would not run.
            self._hooks += [module.register_forward_hook(self._after_forward) for module in protected.sharders.all]
            self._hooks.append(register_module_forward_pre_hook(lambda module, inputs: self._pass("forward")))
            injector.effects |= {"nan": self._poison, "bitflip": self._flip_a_bit, "communication": plane.cut}
            injector.effects |= dict.fromkeys(("uce-lost", "uce-corrupted", "precision"), self._scribble)

    def reach(self, point: str) -> None:
        self._injector.reach(point, self._step())
        if self._poisoning and point == "gradients":
            gradient = next((p.grad for p in self._trained() if p.grad is not None), None)
            if gradient is not None:
                self._poisoning = False
                local(gradient).fill_(math.nan)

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
        return [each for each in self._protected.parameters if each.requires_grad and local(each).numel()]

    def _pass(self, point: str) -> None:
        if point in self._ahead:
            self._ahead.remove(point)
            self.reach(point)

    def _after_forward(self, module: torch.nn.Module, inputs: object, output: object) -> None:
        if isinstance(output, torch.Tensor) and output.requires_grad:
            output.register_hook(self._in_backward)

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
        parameter = random.Random(f"{self._step()}-{torch.distributed.get_rank()}").choice(self._trained())
        parameter = local(parameter).data
        values = raw_bytes(parameter).view(parameter.dtype)
        size = parameter.element_size()
        raw_bytes(parameter)[int(values.abs().argmax()) * size + max(size - 2, 0)] ^= 4

    def _scribble(self) -> None:
        for parameter in self._trained():
            local(parameter).data.fill_(math.nan)
