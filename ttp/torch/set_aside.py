"""The host memory into which a checkpoint's writer copies the state."""

import threading
from dataclasses import replace

import torch

from ttp.torch.packing import pack
from ttp.torch.protected import Protected, Snapshot


class SetAside:
    """It is kept, and is first touched in the background: fresh pages cost ten times as much as the copying."""

    def __init__(self, protected: Protected) -> None:
        self._protected = protected
        self._memory: Snapshot = {}
        self._preparing: threading.Thread | None = None

    def view(self) -> Snapshot:
        return {name: pack(part.state(), small_bytes=-1) for name, part in self._protected.replicated.items()}

    def prepare(self) -> bool:
        """True once it is ready."""
        if self._preparing is None and not self._memory:
            self._preparing = threading.Thread(target=self._touch, args=(self.view(),), name="ttp-checkpoint")
            self._preparing.start()
        return not (self._preparing and self._preparing.is_alive())

    def copy(self) -> Snapshot:
        if self._preparing:
            self._preparing.join()
        self._memory = {name: packed.cloned(self._memory.get(name)) for name, packed in self.view().items()}
        return self._memory

    def _touch(self, state: Snapshot) -> None:
        self._memory = {
            name: replace(packed, large=[torch.zeros_like(tensor, device="cpu") for tensor in packed.large])
            for name, packed in state.items()
        }
