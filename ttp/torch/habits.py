"""Finds what, in a script, would make a shrunk job train differently.

It watches the first steps, so that such a job is not shrunk, and every step of a shrunk one, which it then cuts short
before the update.
"""

from typing import Any

import torch

from ttp.errors import Interrupted
from ttp.processor import Processor
from ttp.torch import absentees, ddp, parts
from ttp.torch.groups import DataPlane
from ttp.torch.protected import Protected
from ttp.torch.work import Call

_FIRST_STEPS = 2
_LOOP = "the loop over step.batches"


class Habits:
    def __init__(self, processor: Processor, plane: DataPlane, protected: Protected) -> None:
        self.obstacle = protected.feed.obstacle or protected.wrappers.obstacle() or _per_rank_training(protected)
        self.watching = False
        self.differentiated = False  # in the pass over the batches that is under way
        self._processor, self._protected = processor, protected
        self._steps = self._passes = self._training_passes = 0
        self.inside = self._unfinished = False  # a pass
        self._hooks: list[Any] = []
        self._gradients: dict[torch.Tensor, tuple[torch.Tensor, int]] = {}  # by parameter, with their versions
        plane.on_call, plane.on_subgroup = self._on_call, lambda: self.object("it makes a subgroup while it trains")

    def object(self, reason: str = "") -> None:
        """Raises if the job is shrunk and there is any reason why it should not be."""
        self.obstacle = self.obstacle or reason
        if self.obstacle and self._processor.carriers:
            raise Interrupted(f"the job cannot stay shrunk, as {self.obstacle}")

    def begin_step(self) -> None:
        self._steps += 1
        self._unfinished, self._passes, self._training_passes = False, 0, 0
        self.watching = bool(self._processor.carriers) or (self._steps <= _FIRST_STEPS and not self.obstacle)
        if not self.watching:
            self.close()
        elif not self._hooks:
            trained = (parameter for parameter in self._protected.parameters if parameter.requires_grad)
            self._hooks = [
                each.register_post_accumulate_grad_hook(self._on_gradient) for each in trained if each.is_leaf
            ]

    def begin_pass(self) -> None:
        self.object(f"it leaves {_LOOP} early" * self._unfinished or self._leftovers() * (not self._passes))
        self.inside, self._unfinished, self.differentiated, self._gradients = True, True, False, {}

    def end_pass(self) -> None:
        self.inside = self._unfinished = False
        self._passes += 1
        self._training_passes += self.differentiated
        gradients, self._gradients = self._gradients, {}
        if any(p.grad is not gradient or gradient._version != was for p, (gradient, was) in gradients.items()):
            self.object(f"it changes the gradients inside {_LOOP}, before they are complete")
        self.object("it trains in more than one pass over step.batches" * (self._training_passes > 1))

    def before_update(self, *, updating: bool) -> None:
        """Or at the end of a block that makes none."""
        if not self.watching:
            return
        if self._unfinished:
            self.object(f"it updates the weights before {_LOOP} has ended, or leaves that loop early")
        elif updating:
            self.object("it does not train in a loop over step.batches" * (not self._passes))
        else:
            self.object(self._leftovers(carried=True))

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _leftovers(self, *, carried: bool = False) -> str:
        if not (carried or self._protected.gradients_carried):
            return ""
        gradients = [p.grad for p in self._protected.parameters if p.grad is not None and not p.grad.is_sparse]
        # Those that a GradScaler has rejected are about to be dropped.
        kept = any(each.any() for each in gradients) and all(each.isfinite().all() for each in gradients)
        return "it sums gradients over several steps (use accumulate= to sum within one)" * kept

    def _on_gradient(self, parameter: torch.Tensor) -> None:
        self.differentiated = True
        if not self.inside:
            self.obstacle = self.obstacle or f"it runs a backward pass outside {_LOOP}"
        elif self._processor.carriers and (gradient := parameter.grad) is not None:  # Otherwise DDP writes to it too.
            known, version = self._gradients.get(parameter, (gradient, gradient._version - 1))
            if known is not gradient or gradient._version != version + 1:
                self.obstacle = self.obstacle or f"it changes the gradients inside {_LOOP}, before they are complete"
            self._gradients[parameter] = gradient, gradient._version

    def _on_call(self, call: Call, spans_all: bool) -> None:
        if self.inside and not (ddp.is_calling() and (call.operation == "broadcast" or not self._processor.carriers)):
            self.object(f"its forward or backward pass makes a collective call of its own ({call.operation})")
        if reason := absentees.objection(call, spans_all=spans_all):
            self.object(reason)


def _per_rank_training(protected: Protected) -> str:
    own = (part for name, part in protected.named.items() if name not in protected.replicated)
    return "it has an optimizer for each rank" * any(isinstance(part, parts.Optimizer) for part in own)
