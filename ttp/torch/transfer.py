"""Moves state from rank to rank over the training's own connections."""

import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ttp.core.messages import Received
from ttp.processor.activity import Activity
from ttp.torch.gloo import Communicator
from ttp.torch.packing import Packed, allocate, dumps, is_dense, loads, raw_bytes, spec_of
from ttp.torch.protected import Snapshot

_TAG = 0x7470_0002
_WINDOW_BYTES = 64 << 20  # in flight at once, which bounds the staging of tensors that are not in host memory


def send_bytes(world: Communicator, peer: int, data: bytes) -> None:
    size = torch.tensor([len(data)], device="cpu")
    world.exchange([(size, peer), (torch.frombuffer(bytearray(data), dtype=torch.uint8), peer)], [], _TAG)


def receive_bytes(world: Communicator, peer: int) -> bytes:
    size = torch.empty(1, dtype=torch.int64, device="cpu")
    world.exchange([], [(size, peer)], _TAG)
    data = torch.empty(int(size), dtype=torch.uint8, device="cpu")
    world.exchange([], [(data, peer)], _TAG)
    return data.numpy().tobytes()


def send_snapshot(world: Communicator, peer: int, snapshot: Snapshot) -> None:
    contents = {name: (packed.blob, list(map(spec_of, packed.large))) for name, packed in snapshot.items()}
    send_bytes(world, peer, dumps((world.host, contents)))
    for window in _windows(snapshot):
        world.exchange([(raw_bytes(tensor).cpu(), peer) for tensor in window], [], _TAG)


def receive_snapshot(world: Communicator, peer: int, own: Snapshot, activity: Activity) -> Snapshot:
    began_s, activity.receiving = time.monotonic(), world.received
    try:
        header = receive_bytes(world, peer)
        host, contents = loads(header)
        snapshot = _receive_tensors(world, peer, own, contents)
    finally:
        activity.receiving = None
    size = len(header) + sum(tensor.nbytes for packed in snapshot.values() for tensor in packed.large)
    activity.received = Received(size, time.monotonic() - began_s, f"from {host} to {world.host}")
    return snapshot


def _receive_tensors(world: Communicator, peer: int, own: Snapshot, contents: dict[str, Any]) -> Snapshot:
    """Straight into this rank's own tensors, for each object whose tensors match the peer's."""
    snapshot = {}
    for name, (blob, specs) in contents.items():
        mine = own[name].large
        in_place = list(map(spec_of, mine)) == specs and all(map(is_dense, mine))
        snapshot[name] = Packed(blob, mine if in_place else list(map(allocate, specs)))
    for window in _windows(snapshot):
        targets = list(map(raw_bytes, window))
        landings = [target if target.is_cpu else torch.empty_like(target, device="cpu") for target in targets]
        world.exchange([], [(landing, peer) for landing in landings], _TAG)
        for target, landing in zip(targets, landings, strict=True):
            if landing is not target:
                target.copy_(landing)
    return snapshot


def _windows(snapshot: Snapshot) -> Iterator[Sequence[torch.Tensor]]:
    window, size = [], 0
    for tensor in (tensor for packed in snapshot.values() for tensor in packed.large):
        window.append(tensor)
        size += tensor.nbytes
        if size >= _WINDOW_BYTES:
            yield window
            window, size = [], 0
    yield window
