"""Snapshots in host memory, for state that has no replica.

All ranks take one at the start of the same step. Each keeps all of its state on its own node, and lodges the part that
would go with that node with a rank on the next one. The last snapshot that all ranks completed is never written over.
"""

import math
import sys
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import msgspec
import torch
import xxhash

from ttp.core.messages import MemoryCopy
from ttp.core.policy import SNAPSHOT_SHARE
from ttp.core.words import name_size
from ttp.errors import DamagedCheckpoint
from ttp.processor import Processor
from ttp.storage import shelves
from ttp.storage.shelves import Label, Region, Slot
from ttp.torch import regions, transfer
from ttp.torch.division import Division
from ttp.torch.dtensors import local
from ttp.torch.gloo import Communicator
from ttp.torch.mirror import Flag
from ttp.torch.packing import aligned
from ttp.torch.protected import Protected
from ttp.torch.shares import Legend, Share

_NOTE = -1  # in place of a kind
_SHARE_OF_MEMORY = 0.5  # of what is free before the first step, which has yet to make activations and optimizer state
_WHAT = "a snapshot"

Stamp = tuple[int, int]  # step and generation


@dataclass(frozen=True)
class SnapshotSettings:
    every: int | None  # steps; 0 for never, and None for as often as is cheap if some state has no replica
    limit: int | None  # bytes for each rank


class Snapshots:
    def __init__(self, processor: Processor, protected: Protected, division: Division, settings: SnapshotSettings):
        self.short_of_memory = False
        self.every = settings.every
        self.needed = 0  # bytes, on the rank that needs most
        self._processor, self._protected, self._division = processor, protected, division
        self.limit = settings.limit
        self._shelf: shelves.Shelf | None = None
        self._complete: Stamp | None = None
        self._latest: Stamp | None = None  # complete once all ranks have been heard from again
        self._affordable_s = 0.0

    @property
    def wanted(self) -> bool:
        division = self._division
        return bool(self.every) or (self.every is None and (division.findings.any_exposed or division.unshared))

    @property
    def possible(self) -> bool:
        return self.wanted or (self.every is None and bool(self._division.findings.assumed))

    @property
    def on(self) -> bool:
        """A shrunk job could not go back to one."""
        return self.wanted and not self.short_of_memory and not self._processor.carriers

    @property
    def shelf(self) -> shelves.Shelf:
        self._shelf = self._shelf or shelves.find()
        return self._shelf

    @property
    def off_node(self) -> bool:
        return self._division.findings.node_size < self._processor.world_size

    @property
    def distance(self) -> int:
        """To the rank that this one lodges a copy with; 0 if that would be no safer."""
        if self.off_node:
            return self._division.findings.node_size
        return int(not self.shelf.lasting) % self._processor.world_size

    def budget(self, world: Communicator) -> None:
        """At the start of the job. It counts on two values in the optimizer for each parameter, as Adam has."""
        self.discard()
        division, ranks = self._division, self._division.findings.node_size
        if self.limit is None and self.possible:
            held = sum(slot.size for slot in self.shelf.on_node)
            self.limit = int((shelves.free_bytes(ranks) + held) * _SHARE_OF_MEMORY / ranks)
        if not self.wanted:
            return
        shares = division.shares(division.kinds)
        sizes = {kind: sum(each.nbytes for each in share.tensors()) for kind, share in shares.items()}
        for optimizer in self._protected.optimizers:
            for parameter in optimizer.own_parameters():
                if (kind := division.kind_of(parameter)) is not None and not optimizer.inner.state.get(parameter):
                    sizes[kind] += 2 * local(parameter).nbytes
        self._check_memory(world, sizes)

    def flags(self) -> Flag:
        too_soon = self.on and time.monotonic() < self._affordable_s
        return Flag(Flag.SNAPSHOT_TOO_SOON * too_soon | Flag.SHORT_OF_MEMORY * self.short_of_memory)

    def is_due(self, step: int, heard: Flag) -> bool:
        """The same on all ranks."""
        if not self.on or self._latest is None:
            return self.on
        due = step % self.every == 0 if self.every else Flag.SNAPSHOT_TOO_SOON not in heard
        return due and step > self._latest[0]

    def hear(self, heard: Flag) -> None:
        """All ranks have come as far as this exchange."""
        self._complete = self._latest or self._complete
        self.short_of_memory |= Flag.SHORT_OF_MEMORY in heard

    def take(self, world: Communicator, step: int, note: bytes, inexact: str) -> None:
        began_s, division, shelf = time.monotonic(), self._division, self.shelf
        shares = division.shares(division.kinds)
        flats = {kind: regions.Flat(share, division.legend(kind)) for kind, share in shares.items()}
        sizes = {_NOTE: len(note)} | {kind: flat.size for kind, flat in flats.items()}
        own = Label(self._processor.rank, step, self._processor.store.generation, inexact, _lay_out(sizes))
        self._check_memory(world, sizes)
        if self.short_of_memory:
            if self._processor.rank == 0:
                print(f"ttp: {shortage(self.needed)}", file=sys.stderr)
            return
        slot = self._spare(shelf.own)
        memory = slot.open(own.end)
        for kind, region in own.regions.items():
            part = _within(memory, region)
            if kind == _NOTE:
                part[:] = note
            else:
                flats[kind].write(part)
            own.regions[kind] = replace(region, checksum=xxhash.xxh3_64_intdigest(part))
        self._processor.reach("snapshot")
        if self.distance:
            self._lodge(world, own, memory)
        slot.seal(own)  # last, so that a rank which has its own copy has its lodger's too
        self._latest = step, own.generation
        self._affordable_s = began_s + (time.monotonic() - began_s) / SNAPSHOT_SHARE

    def copies(self) -> tuple[MemoryCopy, ...]:
        labels = filter(None, (slot.label() for slot in self.shelf.on_node)) if self.possible else ()
        return tuple(
            MemoryCopy(each.owner, each.step, each.generation, tuple(each.regions.keys() - {_NOTE}), each.inexact)
            for each in labels
        )

    def share(self, owner: int, stamp: Stamp, kind: int) -> tuple[Share, Legend]:
        return regions.read(self._region(owner, stamp, kind))

    def note(self, owner: int, stamp: Stamp) -> bytes:
        return bytes(self._region(owner, stamp, _NOTE))

    def discard(self, after: float = -math.inf) -> None:
        """Those of later steps belong to a course that the job has left."""
        for slot in (*self.shelf.own, *self.shelf.lodged) if self.possible else ():
            if (label := slot.label()) and label.step > after:
                slot.clear()

    def settle(self, world: Communicator, step: int) -> None:
        """After a recovery, all ranks find the newest one that they all completed."""
        self.discard(after=step)
        self._complete = self._latest = None
        if self.on:
            own = {_stamp(label) for slot in self.shelf.own if (label := slot.label())}
            newest = torch.tensor(max(own, default=(sys.maxsize, 0)), device="cpu")
            stamps = {(each[0], each[1]) for each in world.gather(newest, _WHAT)}
            self._complete = min(stamps)
            self._latest = self._complete if len(stamps) == 1 and own else None

    def _exposed(self) -> Collection[int]:
        division = self._division
        return sorted({*division.findings.exposed, *division.unshared_kinds})

    def _check_memory(self, world: Communicator, sizes: Mapping[int, int]) -> None:
        needed = 2 * (sum(sizes.values()) + bool(self.distance) * sum(sizes[kind] for kind in self._exposed()))
        self.needed, short = world.maxima(torch.tensor([needed, needed > (self.limit or 0)], device="cpu"), _WHAT)
        if short:
            self.short_of_memory = True
            for slot in (*self.shelf.own, *self.shelf.lodged):
                slot.release()

    def _spare(self, slots: Sequence[Slot]) -> Slot:
        label = slots[0].label()
        return slots[1] if label and _stamp(label) == self._complete else slots[0]

    def _lodge(self, world: Communicator, own: Label, memory: memoryview) -> None:
        rank, size = self._processor.rank, self._processor.world_size
        host, lodger = (rank + self.distance) % size, (rank - self.distance) % size
        sent = {kind: own.regions[kind] for kind in (_NOTE, *self._exposed())}
        places = _lay_out({kind: region.size for kind, region in sent.items()})
        label = replace(own, regions={kind: replace(sent[kind], start=each.start) for kind, each in places.items()})
        swap = [transfer.send_bytes(host, msgspec.msgpack.encode(label)), transfer.receive_bytes(lodger)]
        theirs = msgspec.msgpack.decode(transfer.run(world, swap)[1], type=Label)
        slot = self._spare(self.shelf.lodged)
        room = slot.open(theirs.end)
        transfer.swap(world, _messages(memory, sent.values(), host), _messages(room, theirs.regions.values(), lodger))
        slot.seal(theirs)

    def _region(self, owner: int, stamp: Stamp, kind: int) -> memoryview:
        for slot in (*self.shelf.own, *self.shelf.on_node):
            label = slot.label()
            if label and (label.owner, _stamp(label)) == (owner, stamp) and kind in label.regions:
                memory = _within(slot.view(label.end), label.regions[kind])
                if xxhash.xxh3_64_intdigest(memory) == label.regions[kind].checksum:
                    return memory
        raise DamagedCheckpoint(f"rank {owner}'s snapshot of step {stamp[0]} is damaged")


def shortage(needed: int) -> str:
    return (
        f"snapshots would take {name_size(needed)} of host memory for each rank, which is too much, so state with no "
        "replica relies on checkpoints. Raise snapshot_limit in ttp.torch.init, or lower --checkpoint-every"
    )


def _stamp(label: Label) -> Stamp:
    return label.step, label.generation


def _lay_out(sizes: dict[int, int]) -> dict[int, Region]:
    laid_out, start = {}, shelves.START
    for kind, size in sizes.items():
        laid_out[kind] = Region(start, size, 0)
        start += aligned(size)
    return laid_out


def _within(memory: memoryview, region: Region) -> memoryview:
    return memory[region.start : region.start + region.size]


def _messages(memory: memoryview, parts: Iterable[Region], peer: int) -> transfer.Messages:
    return [(torch.frombuffer(_within(memory, region), dtype=torch.uint8), peer) for region in parts]
