"""Finds what, in a script, would make a shrunk job train differently.

It watches the first steps, so that such a job is not shrunk, and every step of a shrunk one, which it then cuts short
before the update.
"""

import functools
from typing import Any

import torch
from torch.optim import Optimizer

from ttp.errors import Interrupted
from ttp.processor import Processor
from ttp.torch import absentees, ddp, fsdp, parts
from ttp.torch.division import Division
from ttp.torch.dtensors import local
from ttp.torch.gradients import differ, differ_between_ranks, norms
from ttp.torch.plane import DataPlane
from ttp.torch.protected import Protected
from ttp.torch.work import Call

_FIRST_STEPS = 2
_ROUNDING = 0.01  # DDP divides a team's gradients, and ttp multiplies them again
_LOOP = "the loop over step.batches"
_CHANGES_GRADIENTS = f"it changes the gradients inside {_LOOP}, before they are complete"
_OWN_WEIGHTS = "its gradients then differ between ranks, as they do if it divides them by its own count of batches"


class Habits:
    def __init__(self, processor: Processor, plane: DataPlane, protected: Protected, division: Division) -> None:
        self.obstacle = protected.feed.obstacle or protected.wrappers.obstacle() or _of_state(protected, division)
        self.watching = False
        self.differentiated = False  # in the pass over the batches that is under way
        self._processor, self._plane, self._protected, self._division = processor, plane, protected, division
        self._steps = _FIRST_STEPS * processor.replacement  # The others have watched, and a recovery is in a hurry.
        self._passes = self._training_passes = 0
        self.inside = self._unfinished = False  # a pass
        self._hooks: list[Any] = []
        self._counted = False  # something over the batches, and has not summed it over the ranks
        self._last_norms: dict[torch.Tensor, list[torch.Tensor]] = {}  # of each parameter's gradient
        self._norm_pairs: tuple[list[torch.Tensor], list[torch.Tensor]] = [], []  # that must prove equal
        self._hooked_shrunk = self._fresh = self._compared = False
        protected.pipelines.after_step = self._accept_gradients
        plane.on_call, plane.on_subgroup = self._on_call, lambda: self.oppose("it makes a subgroup while it trains")

    def oppose(self, reason: str = "") -> None:
        """Raises if the job is shrunk and there is any reason why it should not be."""
        self.obstacle = self.obstacle or reason
        if self.obstacle and self._processor.carriers:
            raise Interrupted(f"the job cannot stay shrunk, as {self.obstacle}")

    def begin_step(self) -> None:
        self._steps, self._fresh, self._compared = self._steps + 1, True, False
        self._unfinished, self._counted, self._passes, self._training_passes = False, False, 0, 0
        shrunk = bool(self._processor.carriers)
        self.watching = shrunk or (self._steps <= _FIRST_STEPS and not self.obstacle)
        if not self.watching or shrunk != self._hooked_shrunk:
            self.close()
        if self.watching and not self._hooks:
            trained = [each for each in self._protected.parameters if each.requires_grad and each.is_leaf]
            self._hooks = [each.register_post_accumulate_grad_hook(self._on_gradient) for each in trained]
            if shrunk:  # Otherwise DDP writes to the gradients too.
                self._hooks += [each.register_hook(functools.partial(self._note_unchanged, each)) for each in trained]
            self._hooked_shrunk = shrunk

    def check_leftovers(self) -> None:
        """At the start of any pass."""
        first, self._fresh = self._fresh, False
        if first and self._protected.gradients_carried and not self.obstacle:
            gradients = [p.grad for p in self._protected.parameters if p.grad is not None and not p.grad.is_sparse]
            if any(local(each).any() for each in gradients):
                self.oppose("it sums gradients over several steps (use accumulate= to sum within one)")

    def begin_pass(self) -> None:
        self.oppose(f"it leaves {_LOOP} early" * self._unfinished)
        self.inside, self._unfinished, self.differentiated = True, True, False
        self._last_norms, self._norm_pairs = {}, ([], [])

    def end_turn(self) -> None:
        """In a shrunk job. A team's gradients are set aside after each."""
        for parameter in list(self._last_norms) if self._division.is_sharded else ():
            self._note_unchanged(parameter)

    def end_pass(self) -> None:
        self.inside = self._unfinished = False
        self._passes += 1
        self._training_passes += self.differentiated
        for parameter in list(self._last_norms):
            self._note_unchanged(parameter)
        if differ(*self._norm_pairs, _ROUNDING * self._division.is_sharded):
            self.oppose(_CHANGES_GRADIENTS)
        if self._counted and self.differentiated:
            self.oppose("it goes through step.batches before it trains on them, with no all-reduce in between")
        self._counted = not self.differentiated
        self.oppose("it trains in more than one pass over step.batches" * (self._training_passes > 1))

    def before_update(self, optimizer: Optimizer | None) -> None:
        """Or at the end of a block that makes none."""
        if not self.watching:
            return
        if self._unfinished:
            self.oppose(f"it updates the weights before {_LOOP} has ended, or leaves that loop early")
        elif optimizer:
            self.oppose("it does not train in a loop over step.batches" * (not self._passes))
            if self._processor.carriers and not self._compared:
                self._compared = True
                self.oppose(_OWN_WEIGHTS * differ_between_ranks(optimizer, self._plane.world, self._peer_places()))

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _peer_places(self) -> list[int] | None:
        """Among the live ranks; None if all are this one's peers."""
        if not self._division.is_sharded:
            return None
        peers, absent = self._division.peers(), self._processor.carriers
        live = (rank for rank in range(self._processor.world_size) if rank not in absent)
        return [place for place, rank in enumerate(live) if rank in peers]

    def _accept_gradients(self) -> None:
        """A pipeline scales them, and may make them without autograd's hooks."""
        if self.watching and self.inside:
            gradients = {each: each.grad for each in self._protected.parameters if each.grad is not None}
            self.differentiated |= bool(gradients)
            self._last_norms = {each: norms([value]) for each, value in gradients.items() if self._hooked_shrunk}

    def _on_gradient(self, parameter: torch.Tensor) -> None:
        self.differentiated = True
        if not self.inside:
            self.obstacle = self.obstacle or f"it runs a backward pass outside {_LOOP}"
        elif self._hooked_shrunk and parameter.grad is not None:
            self._last_norms[parameter] = norms([parameter.grad])

    def _note_unchanged(self, parameter: torch.Tensor, incoming: object = None) -> None:
        if last := self._last_norms.pop(parameter, None):
            if parameter.grad is None:
                self.obstacle = self.obstacle or _CHANGES_GRADIENTS
            else:
                self._norm_pairs[0].extend(last)
                self._norm_pairs[1].extend(norms([parameter.grad]))

    def _on_call(self, call: Call, spans_all: bool) -> None:
        self._counted &= self.inside or call.operation != "allreduce"
        sharded = self._division.is_sharded
        if sharded and self._division.model_ranks.issuperset(call.ranks):
            return
        reason = absentees.objection(call, spans_all=spans_all)
        if self.inside:
            reason = f"its forward or backward pass makes a collective call of its own ({call.operation})"
        # Without teams, DDP does not average while the job is shrunk.
        averaging = call.operation == "allreduce" and (sharded or not self._processor.carriers)
        if reason and not ((averaging or call.operation == "broadcast") and (ddp.is_calling() or fsdp.is_reducing())):
            self.oppose(reason)


def _of_state(protected: Protected, division: Division) -> str:
    if division.is_sharded and division.findings.assumed:
        return "its model is sharded, and neither DDP nor HSDP keeps all of its copies equal"
    own = (part for name, part in protected.named.items() if name not in protected.replicated)
    return "it has an optimizer for each rank" * any(isinstance(part, parts.Optimizer) for part in own)
