"""All of a rank's protected state, in its two kinds: replicated and private."""

import math
import zlib
from collections.abc import Mapping
from typing import Any

import torch

from ttp.torch import parts
from ttp.torch.buffers import Buffers
from ttp.torch.ddp import Wrappers
from ttp.torch.feeds import Feed
from ttp.torch.generators import Generators
from ttp.torch.packing import Packed, dumps, loads, pack, unpack
from ttp.torch.parts import Part

Snapshot = dict[str, Packed]

_MAX_CARRIED_GRADIENT_BYTES = 64 << 20


class Protected:
    def __init__(
        self,
        replicated: Mapping[str, Part],
        per_rank: Mapping[str, Part],
        wrappers: Wrappers,
        generators: Generators,
        feed: Feed,
    ) -> None:
        self.named = {**replicated, **per_rank}
        self.models = {name: part.target for name, part in self.named.items() if isinstance(part, parts.Module)}
        self.optimizers = [part for part in self.named.values() if isinstance(part, parts.Optimizer)]
        self.parameter_names = {id(p): name for model in self.models.values() for name, p in model.named_parameters()}
        self.trained_names = {
            name: {key for key, p in model.named_parameters() if p.requires_grad} for name, model in self.models.items()
        }
        self.scaled = any(isinstance(part, parts.Scaler) and part.target.is_enabled() for part in self.named.values())
        self.open_ended = any(part.open_ended for part in self.named.values())
        self.gradients_carried = False  # the last step made no update, so the next may add to its gradients
        owned = [model.parameters() for model in self.models.values()] + [o.parameters() for o in self.optimizers]
        self.parameters = list({id(parameter): parameter for some in owned for parameter in some}.values())
        self._weights = [p for name, model in self.models.items() if name in replicated for p in model.parameters()]
        # Loaded in this order: optimizers need their groups, and DDP makes the gradients that it finds into views.
        # The added names are no identifiers, so they cannot be the script's.
        self.replicated = {
            "ttp-parameters": parts.Parameters(self.parameters, self.optimizers),
            **replicated,
            "ttp-ddp": parts.Closed(wrappers),
        }
        self.per_rank, self._private_names = frozenset(per_rank), set(per_rank)
        self._may_diverge = [
            name for name, part in replicated.items() if part.open_ended and not pack(part.state()).large
        ]
        self._buffers = Buffers(self.models)
        self._generators, self.feed, self.wrappers = generators, feed, wrappers
        self.note_is_complete = True

    def light(self) -> Snapshot:
        return {name: pack(part.light_state()) for name, part in self.replicated.items()}

    def small_replicated(self) -> Snapshot:
        """The light state of the script's own objects that all ranks have alike."""
        names = [name for name in self.named if name not in self._private_names]
        return {name: pack(self.named[name].light_state()) for name in names}

    def full(self) -> Snapshot:
        return {name: pack(part.state()) for name, part in self.replicated.items()}

    def load_light(self, snapshot: Snapshot) -> None:
        for name, packed in snapshot.items():
            self.replicated[name].load_light(unpack(packed))

    def load_full(self, snapshot: Snapshot) -> None:
        self.load_states({name: unpack(packed) for name, packed in snapshot.items()})

    def load_states(self, states: Mapping[str, Any]) -> None:
        for name, state in states.items():
            self.replicated[name].load(state)
        self._buffers.accept_constants()

    def bulk(self, light: Snapshot) -> list[torch.Tensor]:
        """The tensors that a light snapshot relies on not to change."""
        return [*self._weights, *self._buffers.constants(), *(t for packed in light.values() for t in packed.large)]

    def digest(self) -> int:
        """Of the dicts and the like that are taken for replicated."""
        shared = [self.named[name].state() for name in self._may_diverge if name not in self._private_names]
        return zlib.crc32(dumps(shared)) if shared else 0

    def diverge(self) -> None:
        """The ranks' digests differ, so each rank's values are its own from now on."""
        self._private_names.update(self._may_diverge)

    def note(self, *, with_gradients: bool = True) -> bytes:
        """The private state."""
        carried = with_gradients and self.gradients_carried and self._gradient_bytes() <= _MAX_CARRIED_GRADIENT_BYTES
        packed = pack(
            {
                "generators": self._generators.note(),
                "buffers": self._buffers.note(),
                "data": self.feed.position(),
                "recipe": self.feed.recipe,
                "objects": {name: self.named[name].state() for name in sorted(self._private_names)},
                "gradients": [parameter.grad for parameter in self.parameters] if carried else None,
            },
            small_bytes=math.inf,
        )
        self.note_is_complete = packed.complete
        return packed.blob

    def restore_note(self, blob: bytes) -> None:
        note = loads(blob)
        self._restore(note)
        self.gradients_carried = note["gradients"] is not None
        for parameter, gradient in zip(self.parameters, note["gradients"] or (), strict=False):
            if parameter.grad is None or gradient is None or gradient.is_sparse:
                parameter.grad = gradient
            else:
                parameter.grad.detach().copy_(gradient)

    def swap_in(self, blob: bytes) -> None:
        """Another rank's private state, in the middle of a step."""
        note = loads(blob)
        self._restore(note | {"buffers": self._in_present_modes(note["buffers"])})

    def restore_buffers(self, blob: bytes) -> None:
        self._buffers.restore(self._in_present_modes(loads(blob)["buffers"]))

    def has_same_loader(self, blob: bytes) -> bool:
        return bool(loads(blob)["recipe"] == self.feed.recipe)

    def follow_data_position(self, peer_note: bytes) -> None:
        """For a rank whose own note is lost: it should at least not start its data again."""
        self.feed.seek(loads(peer_note)["data"])

    def inexact(self) -> str:
        """Why going back to the present moment would not be exact."""
        if self.gradients_carried and self._gradient_bytes() > _MAX_CARRIED_GRADIENT_BYTES:
            gradients = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
            if all(gradient.isfinite().all() for gradient in gradients):  # or a GradScaler has rejected them
                return "gradients summed over several steps were lost (use accumulate= to sum within one)"
        return ""

    def _restore(self, note: dict[str, Any]) -> None:
        self._generators.restore(note["generators"])
        self._buffers.restore(note["buffers"])
        self.feed.seek(note["data"])
        self._private_names.update(note["objects"])
        for name, state in note["objects"].items():
            self.named[name].load(state)

    def _in_present_modes(self, buffers: dict[str, Any]) -> dict[str, Any]:
        return buffers | {"training": self._buffers.note()["training"]}

    def _gradient_bytes(self) -> int:
        return sum(parameter.nbytes for parameter in self.parameters if parameter.grad is not None)


def with_buffers_of(note: bytes, earlier: bytes) -> bytes:
    return dumps(loads(note) | {"buffers": loads(earlier)["buffers"]})
