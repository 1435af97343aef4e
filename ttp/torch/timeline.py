"""The steps that this rank can go back to, and going back."""

import functools
import math
from dataclasses import dataclass, field
from typing import Any

import torch

from ttp.torch import devices
from ttp.torch.buffers import versions
from ttp.torch.dtensors import local
from ttp.torch.packing import unpack
from ttp.torch.protected import Protected, Snapshot


@dataclass(frozen=True)
class Copies:
    limit: int  # bytes
    always: bool  # at every step, whatever the size


@dataclass
class Point:
    """The replicated state at the start of a step."""

    light: Snapshot
    bulk: list[torch.Tensor]
    versions: int
    inexact: str
    copy: Snapshot | None = field(default=None, repr=False)
    updated: bool = False  # or about to be

    @property
    def bulk_changed(self) -> bool:
        return self.updated or versions(self.bulk) != self.versions

    @property
    def reachable(self) -> bool:
        return self.copy is not None or not self.bulk_changed

    def has_state_of(self, other: "Point") -> bool:
        same_light = all(packed.blob == other.light[name].blob for name, packed in self.light.items())
        return same_light and self.versions == other.versions


class Timeline:
    def __init__(self, protected: Protected, copies: Copies) -> None:
        self.points: dict[int, Point] = {}
        self.may_use_device = True  # for copies
        self._on_device = False
        self._protected, self.copy_limit = protected, math.inf if copies.always else copies.limit

    def take_point(self, inexact: str = "") -> Point:
        light = self._protected.light()
        bulk = self._protected.bulk(light)
        return Point(light, bulk, versions(bulk), inexact)

    def mark(self, step: int, inexact: str = "") -> None:
        self.points[step] = self.take_point(inexact or self._protected.inexact())

    def accept_bulk(self, step: int, inexact: str) -> None:
        point = self.points[step]
        point.versions, point.inexact = versions(point.bulk), inexact

    def give_up_live_state(self) -> None:
        for point in self.points.values():
            point.updated = True

    def _keep_only(self, step: int) -> None:
        self.points = {step: self.points[step]}

    def begin(self, step: int, *, with_copy: bool, routine: bool) -> None:
        """Gives up earlier steps. The copy is taken only if it is within the limit, and the host does not wait for it.

        It is in host memory, unless it is `routine`: the script's own need is known by then, so the GPU may have room.
        """
        spent = next((point.copy for point in self.points.values() if point.copy), {})
        self._keep_only(step)
        if not with_copy or sum(local(tensor).nbytes for tensor in self.points[step].bulk) > self.copy_limit:
            return
        full = self._protected.full()
        size = sum(len(packed.blob) + sum(t.nbytes for t in packed.large) for packed in full.values())
        if size > self.copy_limit:
            return
        was, self._on_device = self._on_device, self._wants_device(size, routine=routine, kept=bool(spent))
        room = functools.partial(devices.room_for_copy, on_device=self._on_device)
        spent = spent if was == self._on_device else {}
        self.points[step].copy = {name: packed.cloned(spent.get(name), room) for name, packed in full.items()}

    def _wants_device(self, size: int, *, routine: bool, kept: bool) -> bool:
        return self.may_use_device and ((kept and self._on_device) or (routine and devices.has_room_for(size)))

    def reachable(self) -> tuple[int, ...]:
        return tuple(step for step, point in self.points.items() if point.reachable)

    def go_back(self, step: int) -> None:
        point = self.points[step]
        self._keep_only(step)
        if point.bulk_changed and point.copy:
            # All but models may adopt the tensors that they load, and the copy must outlast a failure here.
            protected = self._protected
            protected.make_room()
            protected.load_full(
                {name: each if name in protected.models else each.at_home() for name, each in point.copy.items()}
            )
        else:
            self._protected.load_light(point.light)
        self.mark(step, point.inexact)

    def copied_states(self, step: int) -> dict[str, Any] | None:
        """None if going back to the step would keep the live weights."""
        point = self.points.get(step)
        if point and point.bulk_changed and point.copy:
            return {name: unpack(packed) for name, packed in point.copy.items()}
        return None

    def states_at(self, step: int) -> dict[str, Any]:
        """Without going back, so that an object that cannot load its state does not cost the checkpoint."""
        light, parts = self.points[step].light, self._protected.replicated
        return self.copied_states(step) or {name: parts[name].state_with(unpack(each)) for name, each in light.items()}
