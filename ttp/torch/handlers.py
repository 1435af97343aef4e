"""What a PyTorch rank does in each phase of a recovery."""

from dataclasses import replace

from ttp.processor import CleanContext, Context, Holdings, Processor, RepairContext, SaveContext
from ttp.torch import checkpoint, transfer
from ttp.torch.groups import DataPlane
from ttp.torch.guard import Guard
from ttp.torch.mirror import Note
from ttp.torch.protected import Protected
from ttp.torch.updates import Updates


class Handlers:
    def __init__(
        self, processor: Processor, plane: DataPlane, protected: Protected, guard: Guard, updates: Updates
    ) -> None:
        self.leaving = ""
        self._rank, self._plane, self._protected = processor.rank, plane, protected
        self._guard, self._updates = guard, updates
        self._donor_note = b""
        self._new = processor.replacement
        processor.register(
            clean=self._clean,
            rebuild=lambda context: plane.rebuild(),
            repair=self._repair,
            rollback=self._rollback,
            save=self._save,
        )

    def _clean(self, context: CleanContext) -> Holdings:
        self._plane.release()
        holdings = self._guard.holdings(context.holdings)
        salvage = self._guard.step + 1 if self._guard.salvageable and self._updates.all_done else None
        return replace(holdings, salvage=salvage, leaving=self.leaving)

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
                snapshot = transfer.receive_snapshot(world, move.source, state)
                self._donor_note = transfer.receive_bytes(world, move.source)
                self._protected.load_full(snapshot)
        for copy in context.private:
            if copy.source == self._rank:
                transfer.send_bytes(world, copy.owner, notes[copy.owner, context.step].blob)
            else:
                notes[self._rank, context.step] = Note(transfer.receive_bytes(world, copy.source), exact=True)

    def _rollback(self, context: Context) -> str:
        if note := self._guard.mirror.notes.get((self._rank, context.step)):
            self._protected.restore_note(note.blob)
        else:
            self._protected.follow_data_position(self._donor_note)
        self._guard.resume_at(context.step)
        new, self._new = self._new, False
        return self._protected.feed.inexact() or (self._protected.wrappers.inexact_when_new() if new else "")

    def _save(self, context: SaveContext) -> None:
        for owner in context.private:
            path = checkpoint.private_path(context.directory, owner)
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(self._guard.mirror.notes[owner, context.step].blob)
        if self._rank in context.savers[0].ranks:
            if context.step in self._guard.timeline.reachable():
                states = self._guard.timeline.states_at(context.step)
            else:
                self._updates.catch_up_schedulers()
                states = {name: part.state() for name, part in self._protected.replicated.items()}
            checkpoint.save(context.directory, states, self._protected, context.step)
