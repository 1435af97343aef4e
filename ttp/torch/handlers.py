"""What a PyTorch rank does in each phase of a recovery."""

from dataclasses import replace

from ttp.errors import StateLost
from ttp.processor import (
    CleanContext,
    Context,
    Holdings,
    Processor,
    ReloadContext,
    RepairContext,
    SaveContext,
    Snapshot,
)
from ttp.torch import checkpoint, transfer
from ttp.torch.groups import DataPlane
from ttp.torch.guard import Guard
from ttp.torch.mirror import Note
from ttp.torch.packing import unpack
from ttp.torch.protected import Protected
from ttp.torch.set_aside import SetAside
from ttp.torch.updates import Updates


class Handlers:
    def __init__(
        self, processor: Processor, plane: DataPlane, protected: Protected, guard: Guard, updates: Updates
    ) -> None:
        self.leaving = ""
        self.at_end = False  # so the state will stay as it is while it is written
        self._rank, self._plane, self._protected = processor.rank, plane, protected
        self._guard, self._updates, self._activity = guard, updates, processor.activity
        self._peer_note = b""  # for a rank whose own is lost
        self._new = processor.replacement
        self._reloaded = False
        self._set_aside = SetAside(protected)
        processor.register(
            clean=self._clean,
            rebuild=lambda context: plane.rebuild(),
            downgrade_rebuild=lambda context: plane.rebuild(),
            repair=self._repair,
            reload=self._reload,
            rollback=self._rollback,
            checksum=lambda context: guard.comparison.checksums(guard.timeline.copied_states(context.step)),
            prepare=self._prepare,
            snapshot=self._snapshot,
            save=self._save,
        )

    def _clean(self, context: CleanContext) -> Holdings:
        self._plane.release()
        holdings = self._guard.holdings(context.holdings)
        return replace(holdings, salvage=self._salvage(), leaving=self.leaving)

    def _salvage(self) -> int | None:
        return self._guard.step + 1 if self._guard.salvageable and self._updates.all_done else None

    def _repair(self, context: RepairContext) -> None:
        timeline, notes, world = self._guard.timeline, self._guard.mirror.notes, self._plane.world
        if any(move.destination == self._rank for move in context.transfers):
            timeline.points.clear()
        else:
            timeline.go_back(context.step)
        state = self._protected.full() if context.transfers else {}
        for move in context.transfers:
            if move.source == self._rank:
                transfer.send_snapshot(world, move.destination, state)
                own = notes.get((self._rank, context.step))
                transfer.send_bytes(world, move.destination, own.blob if own else self._protected.note())
            else:
                snapshot = transfer.receive_snapshot(world, move.source, state, self._activity)
                self._peer_note = transfer.receive_bytes(world, move.source)
                self._protected.load_full(snapshot)
        for copy in context.private:
            if copy.source == self._rank:
                transfer.send_bytes(world, copy.destination, notes[copy.owner, context.step].blob)
            else:
                notes[copy.owner, context.step] = Note(transfer.receive_bytes(world, copy.source), exact=True)

    def _reload(self, context: ReloadContext) -> None:
        self._guard.timeline.points.clear()
        checkpoint.load_replicated(context.directory, self._protected)
        notes, self._peer_note = checkpoint.read_private(context.directory, self._guard.cast.ranks)
        self._guard.mirror.notes = {(rank, context.step): Note(note, exact=True) for rank, note in notes.items()}
        self._reloaded = True

    def _rollback(self, context: Context) -> str:
        cast, held = self._guard.cast, self._guard.mirror.notes
        notes = {rank: held[rank, context.step].blob for rank in cast.ranks if (rank, context.step) in held}
        inexact = cast.take_up(notes, notes.get(self._rank) or self._peer_note)
        self._guard.start_at(context.step, afresh=self._reloaded)
        new, self._new, self._reloaded = self._new, False, False
        return inexact or (self._protected.wrappers.inexact_when_new() if new else "")

    def _save(self, context: SaveContext) -> None:
        for owner in context.private:
            checkpoint.save_private(context.directory, owner, self._guard.mirror.notes[owner, context.step].blob)
        if self._rank in context.savers[0].ranks:
            if context.step in self._guard.timeline.reachable():
                states = self._guard.timeline.states_at(context.step)
            elif context.step != self._salvage():  # `clean` failed, and the processor offered what it could see.
                raise StateLost(f"rank {self._rank} no longer holds step {context.step}")
            else:
                self._updates.catch_up_schedulers()
                states = {name: part.state() for name, part in self._protected.replicated.items()}
            checkpoint.save(context.directory, states, self._protected, context.step)

    def _prepare(self, context: SaveContext) -> bool:
        if self.at_end or self._rank not in context.savers[0].ranks:
            return True
        # An optimizer makes its state in its first update, and a recovery needs the processor more.
        return self._updates.blocks_done > 1 and self._set_aside.prepare()

    def _snapshot(self, context: SaveContext) -> Snapshot:
        """Training stalls for one pass over the state: the writer's copy, or any other rank's checksum."""
        guard, protected = self._guard, self._protected
        notes = {rank: guard.mirror.notes[rank, context.step].blob for rank in context.private}
        writer = self._rank in context.savers[0].ranks
        checksums = () if writer else guard.comparison.checksums()
        packs = (self._set_aside.view() if self.at_end else self._set_aside.copy()) if writer else {}

        def write() -> tuple[int, ...]:
            for rank, note in notes.items():
                checkpoint.save_private(context.directory, rank, note)
            if not writer:
                return checksums
            states = {name: unpack(packed) for name, packed in packs.items()}
            checkpoint.save(context.directory, states, protected, context.step)
            return guard.comparison.checksums(states)

        return Snapshot(write, guard.timeline.points[context.step].inexact)
