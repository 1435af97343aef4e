"""What a PyTorch rank does in each phase of a recovery."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from ttp.core.messages import Transfer
from ttp.processor import CleanContext, Context, Holdings, Processor, RecallContext, ReloadContext, RepairContext
from ttp.torch import checkpoint, devices, transfer
from ttp.torch.division import Division, join
from ttp.torch.guard import Guard
from ttp.torch.mirror import Note
from ttp.torch.plane import DataPlane
from ttp.torch.protected import Protected
from ttp.torch.shares import Share
from ttp.torch.updates import Updates


class Handlers:
    def __init__(
        self, processor: Processor, plane: DataPlane, protected: Protected, guard: Guard, updates: Updates
    ) -> None:
        self.leaving = ""
        self._rank, self._plane, self._protected = processor.rank, plane, protected
        self._guard, self._updates, self._activity = guard, updates, processor.activity
        self._division: Division = guard.division
        self._peer_note = b""  # for a rank whose own is lost
        self._new = processor.replacement
        self._reloaded = False
        processor.register(
            clean=self._clean,
            rebuild=lambda context: plane.rebuild(),
            downgrade_rebuild=lambda context: plane.rebuild(),
            repair=self._repair,
            reload=self._reload,
            rollback=self._rollback,
            checksum=lambda context: guard.comparison.checksums(guard.timeline.copied_states(context.step)),
        )
        if guard.snapshots.possible:
            processor.register(recall=self._recall)

    def _clean(self, context: CleanContext) -> Holdings:
        self._plane.release()
        devices.finish_all()
        holdings = self._guard.holdings(context.holdings)
        return replace(holdings, salvage=self._updates.salvage, leaving=self.leaving)

    def _repair(self, context: RepairContext) -> None:
        timeline, notes, division = self._guard.timeline, self._guard.mirror.notes, self._division
        if any(move.destination == self._rank for move in context.transfers):
            timeline.points.clear()
        else:
            timeline.go_back(context.step)
        states = self._protected.states() if context.transfers else {}

        def share(move: Transfer) -> Share:
            return division.share(states, move.kind, move.part, move.parts)

        beside = self._note_moves(context, lambda owner: notes[owner, context.step].blob)
        beside += [
            self._pass_on_note(move, notes.get((self._rank, context.step)))
            for move in context.transfers
            if (move.kind, move.part) == (division.settings_kind, 0)
        ]
        if received := self._move(context.transfers, share, states, beside):
            self._protected.load_states(join(received, self._protected))

    def _recall(self, context: RecallContext) -> None:
        snapshots, stamp, rank = self._guard.snapshots, (context.step, context.taken_in), self._rank
        self._guard.timeline.points.clear()

        def share(move: Transfer) -> Share:
            return snapshots.share(move.source if move.owner is None else move.owner, stamp, move.kind)[0]

        states = self._protected.states()
        afar = [move for move in context.transfers if move.source != move.destination]
        brought = {move.kind for move in context.transfers if move.destination == rank}
        at_hand = [move for move in context.transfers if move.source == move.destination]
        at_hand += [Transfer(kind, rank, rank) for kind in self._division.kinds if kind not in brought]
        # Loading adopts an optimizer's tensors, so they must not be the snapshot's own.
        shares = [self._division.share(states, move.kind).filled_from(share(move)) for move in at_hand]
        self._guard.mirror.notes = {}
        shares += self._move(afar, share, states, self._note_moves(context, lambda owner: snapshots.note(owner, stamp)))
        self._protected.load_states(join(shares, self._protected))
        if (rank, context.step) not in self._guard.mirror.notes:
            self._guard.mirror.notes[rank, context.step] = Note(snapshots.note(rank, stamp), exact=True)
        self._reloaded = True

    def _move(
        self,
        moves: Iterable[Transfer],
        share: Callable[[Transfer], Share],
        states: Mapping[str, Any],
        beside: list[transfer.Rounds[None]],
    ) -> list[Share]:
        """Returns the shares that this rank has received, which are in its own tensors where they fit."""
        world, division = self._plane.world, self._division
        with self._plane.direct_line() as line:
            reception = transfer.Reception(world, self._activity, line)
            transfers = [
                transfer.send_share(move.destination, share(move), world.host, direct=bool(line))
                if move.source == self._rank
                else reception.receive_share(move.source, division.share(states, move.kind, move.part, move.parts))
                for move in moves
            ]
            return list(filter(None, reception.run([*transfers, *beside])))

    def _note_moves(self, context: RepairContext, note_of: Callable[[int], bytes]) -> list[transfer.Rounds[None]]:
        def receive(source: int, owner: int) -> transfer.Rounds[None]:
            blob = yield from transfer.receive_bytes(source)
            self._guard.mirror.notes[owner, context.step] = Note(blob, exact=True)

        return [
            transfer.send_bytes(copy.destination, note_of(copy.owner))
            if copy.source == self._rank
            else receive(copy.source, copy.owner)
            for copy in context.private
            if copy.source != copy.destination
        ]

    def _pass_on_note(self, move: Transfer, own: Note | None) -> transfer.Rounds[None]:
        if move.source == self._rank:
            yield from transfer.send_bytes(move.destination, own.blob if own else self._protected.note())
        else:
            self._peer_note = yield from transfer.receive_bytes(move.source)

    def _reload(self, context: ReloadContext) -> None:
        self._guard.timeline.points.clear()
        self._guard.snapshots.discard()
        self._protected.make_room()
        notes, self._peer_note, _ = checkpoint.load(context.directory, self._protected, self._guard.cast.ranks)
        self._guard.mirror.notes = {(rank, context.step): Note(note, exact=True) for rank, note in notes.items()}
        self._reloaded = True

    def _rollback(self, context: Context) -> str:
        cast, held = self._guard.cast, self._guard.mirror.notes
        notes = {rank: held[rank, context.step].blob for rank in cast.ranks if (rank, context.step) in held}
        inexact = cast.take_up(notes, notes.get(self._rank) or self._peer_note)
        self._guard.start_at(context.step, afresh=self._reloaded)
        new, self._new, self._reloaded = self._new, False, False
        return inexact or (self._protected.wrappers.inexact_when_new() if new else "")
