"""Takes a rank through each step (begin, gate, commit, advance), and knows at every moment what it could recover to.

In the usual step the gate is the only exchange, and the private state noted there is also that of the next step's
start. If a script does more after the gate, each step starts with a copy of the state, so that it can be repeated
whole. If that includes changing private state, the note is exchanged again at the block's end or the next start.
"""

import enum
from collections.abc import Callable
from dataclasses import replace

from torch.optim import Optimizer

from ttp.errors import FaultKind, Interrupted, NonFiniteGradients, ReplicasDiffer
from ttp.processor import Holdings, Processor
from ttp.torch.cast import Cast
from ttp.torch.checks import check_transferable
from ttp.torch.comparison import Comparison
from ttp.torch.division import Division
from ttp.torch.gradients import drop_gradients, first_non_finite
from ttp.torch.mirror import LASTING, Balances, Flag, Mirror, Note
from ttp.torch.packing import checksum
from ttp.torch.parting import Parting
from ttp.torch.plane import DataPlane
from ttp.torch.protected import Protected, with_buffers_of
from ttp.torch.snapshots import Snapshots
from ttp.torch.tail import Tail, Taint
from ttp.torch.timeline import Copies, Point, Timeline

_NO_FLAGS, _NO_BALANCES = Flag(0), Balances()
_LEARNING_STEPS = 2  # What the first step's tail does is known when the second begins.
_LOST_RESULT = "a collective after the update was lost, and protected state may have depended on its result"
_CUT_SHORT = "a collective after the update was lost, and the error that followed cut the step short"
_GAP_SKIPPED = "the script's code after its last step, which changes protected state, was cut short"
_NO_COPY_FOR_FUNCTIONS = "a job.every function wrote to the weights, and they are too large to copy"


class Place(enum.Enum):
    BEFORE_GATE = enum.auto()
    AFTER_GATE = enum.auto()
    COMMITTED = enum.auto()  # in the script's own code between two steps


class Guard:
    def __init__(
        self,
        processor: Processor,
        plane: DataPlane,
        protected: Protected,
        division: Division,
        snapshots: Snapshots,
        copies: Copies,
    ) -> None:
        self.division, self.snapshots = division, snapshots
        self.cast = Cast(processor, plane, protected, division)
        self.timeline = Timeline(protected, copies)
        self.comparison = Comparison(processor, protected, division)
        self.mirror = Mirror(processor.rank, processor.world_size)
        self.place = Place.BEFORE_GATE
        self.step = processor.step  # the one in progress, or just committed
        self.faulted = False
        self._processor, self._plane, self._protected = processor, plane, protected
        self._agreed = Flag(0)  # as last heard by all ranks, so that all make the same exchanges
        self._known = Flag(Flag.NEEDS_COPY * copies.always)  # of the script, from any rank; never forgotten
        self._learning_until = 0
        self._at_commit: Point | None = None
        self._parting: Parting | None = None
        self._working = self._functions_due = self._salvageable = self._skipped = False
        self._tail = Tail(self._rank, protected, [], self._on_lost_collective)

    @property
    def salvageable(self) -> bool:
        """Whether an error cut the block short after the gate, with no harm done to the state."""
        after_gate = self.place is Place.AFTER_GATE and self.step in self.timeline.points
        return after_gate and self._salvageable and not self._tail.lost_a_result

    @property
    def stranded(self) -> bool:
        """Whether a result was lost in this block, which cannot be repeated."""
        return self.place is Place.AFTER_GATE and self._tail.lost_a_result and self.step in self.timeline.points

    @property
    def _rank(self) -> int:
        return self.cast.lead

    @property
    def _point(self) -> Point:
        return self.timeline.points[self.step]

    def start_at(self, step: int, *, afresh: bool = False) -> None:
        """The first exchange, at the end of the set-up or of a recovery. `afresh` if no rank knows the script yet."""
        self.step, self.faulted = step, False
        if afresh:
            self._learning_until = step + _LEARNING_STEPS
        self._plane.interceptor = self._at_commit = self.comparison.verified = None
        self.mirror.keep(range(step, step + 1))
        self.mirror.reset([r for r in range(self._processor.world_size) if r not in self._processor.carriers])
        self._protected.gather_weights()
        self._mark()
        self._exchange(step)
        self.snapshots.settle(self._plane.world, step)

    def begin(self, *, functions_due: bool, last: bool) -> None:
        self._plane.traffic.peers_stay = True
        if functions_due or last:  # ZeRO's last exchange of weights is unconfirmed.
            self._plane.traffic.confirm()
        self._protected.sharders.reshard()
        if last and self.comparison.wanted:
            self._require_agreement(self._exchange(self.step, Balances(self.comparison.take())), self.step - 1)
        elif self._agreed & (Flag.LEARNING | Flag.GAP_DRIFTS):
            self._exchange(self.step)
        functions_due |= last  # An export may change the weights too.
        self._functions_due, self._skipped = functions_due, False
        # Evaluation often swaps weights in and out.
        self.timeline.begin(
            self.step,
            with_copy=functions_due or bool(self._agreed & (Flag.LEARNING | Flag.NEEDS_COPY)),
            routine=not functions_due and Flag.LEARNING not in self._agreed,
        )
        # Weights that they swap through `.data` would look untouched.
        self._point.updated |= functions_due and self._point.copy is not None
        self.mirror.keep(range(self.step, self.step + 2))
        self.cast.commit()
        if not all(packed.complete for packed in self._point.light.values()) or not self._protected.note_is_complete:
            for name, part in self._protected.named.items():
                check_transferable(name, part)
        if not last and self.snapshots.is_due(self.step, self._agreed):
            note = self.mirror.notes[self._rank, self.step].blob
            self.snapshots.take(self._plane.world, self.step, note, self._point.inexact)

    def set_out(self) -> None:
        """From here on, a recovery redoes the step."""
        self._working = self._plane.traffic.gate_follows = True
        self.cast.habits.begin_step()

    def gate(self, optimizer: Optimizer | None, *, has_gradients: bool = False) -> None:
        """Raises unless this step is to be applied. There is no optimizer at the end of a block."""
        if self.place is Place.AFTER_GATE:
            if optimizer:
                self._known |= Flag.NEEDS_COPY
                self.cast.habits.before_update(optimizer)
                if self._tail.lost_a_result:
                    raise Interrupted("a collective before this update was lost")
                if has_gradients:
                    self.check_late_gradients(optimizer)
            return
        if self.faulted:  # The script has swallowed the error.
            raise Interrupted("the step was abandoned")
        self._plane.traffic.confirm()
        if self.step == self._learning_until - _LEARNING_STEPS:
            self._protected.pipelines.check_none_is_new()
        self.cast.habits.before_update(optimizer)
        self._protected.wrappers.settle()
        if not self._functions_due and self._point.bulk_changed:
            self._known |= Flag.NEEDS_COPY | Flag.WRITES_WEIGHTS
        self._protected.gradients_carried = optimizer is None
        spoilt = self._find_spoilt(optimizer) if optimizer and has_gradients else None
        self._note_next(self._protected.note(), unless=Flag.TAIL_DRIFTS | Flag.GAP_DRIFTS)
        written = self._functions_due or Flag.WRITES_WEIGHTS in self._agreed
        comparing = self.comparison.is_due(self.step, asked=Flag.CHECKSUM_DUE in self._agreed, written=written)
        unaveraged = self._protected.wrappers.unaveraged() if self.comparison.wanted and optimizer else []
        state = (self.comparison.take() if comparing else 0) + self.comparison.take_unaveraged(unaveraged)
        by_design = unaveraged or (written and not self._point.copy)  # if they differ: a retry could not tell more
        balances = Balances(state, self.comparison.take_gradients() if optimizer else 0)
        heard = self._try_exchange(balances, Flag(Flag.NOT_FINITE * bool(spoilt)))
        if heard is None:
            self._await_verdict()
        elif Flag.MISMATCH in heard and by_design:
            self._processor.report_differing()
        elif comparing:
            self._require_agreement(heard, self.step)
        if spoilt or Flag.NOT_FINITE in (heard or _NO_FLAGS):
            self._refuse_gradients(optimizer, spoilt)
        self._processor.begin_update(agreed=True)
        self.place, self._point.updated, self._salvageable = Place.AFTER_GATE, True, True
        self._tail = Tail(self._rank, self._protected, self._point.bulk, self._on_lost_collective)
        self._plane.interceptor = self._tail

    def check_late_gradients(self, optimizer: Optimizer) -> None:
        """Those of a second update or of a closure. Only a copy can undo what the step has done so far."""
        if spoilt := self._find_spoilt(optimizer):
            self._refuse_gradients(optimizer, spoilt)

    def commit(self) -> None:
        """At the end of the block. Raises if the step does not count."""
        self.gate(None)
        with self._plane.intercepted(None):
            self._protected.wrappers.settle()
        if self._agreed & (Flag.LEARNING | Flag.TAIL_DRIFTS | Flag.GAP_DRIFTS) and not self._tail.lost_a_result:
            note = self._protected.note()
            self._check_drift(self.step + 1, note, Flag.TAIL_DRIFTS)
            self._note_next(note, unless=Flag.GAP_DRIFTS)
            if self._try_exchange() is None and self._point.copy:
                self._await_verdict()
        self._set_committed()

    def commit_cut_short(self) -> None:
        """The script could not cope with a lost result, but its update is whole, and no rank has anything better."""
        self._known |= Flag.NEEDS_COPY
        self._set_committed(_CUT_SHORT)

    def advance(self, *, leaving: bool = False) -> None:
        """From a committed step to the start of the next, with no communication.

        `leaving` says that the script's code between the two was cut short, so what it did is undone.
        """
        committed, self._at_commit = self._at_commit, None
        if committed is None:
            return
        self._plane.interceptor = None
        self._known |= Flag.NEEDS_COPY * self._tail.has_results
        sent = self.mirror.notes[self._rank, self.step + 1]
        taint = self._tail.contain(sent.blob)
        # Such as an average of the weights, swapped in for an evaluation that then failed.
        swapped = leaving and committed.bulk_changed and Flag.GAP_WORKS not in self._known
        if swapped or taint is Taint.WEIGHTS or (self._tail.lost_a_result and self._point.copy):
            self.place, self._salvageable = Place.AFTER_GATE, False
            return
        self.step += 1
        inexact = _LOST_RESULT if taint is Taint.UNDONE else committed.inexact
        if leaving:
            if taint is Taint.NONE:
                self._protected.load_light(committed.light)
            self._mark(sent, inexact or _GAP_SKIPPED * (Flag.GAP_WORKS in self._known))
            return
        watchful = self._tail.has_results or self._agreed & (Flag.LEARNING | Flag.TAIL_DRIFTS | Flag.GAP_DRIFTS)
        note = self._protected.note(afresh=bool(watchful))
        self._check_drift(self.step, note, Flag.GAP_DRIFTS)
        self.cast.follow_lead()
        self._mark(Note(note, exact=True), inexact)
        if not self._point.has_state_of(committed):
            self._known |= Flag.GAP_WORKS

    def before_functions(self) -> Callable[[], bool]:
        """Returns a test of whether the step's start could be saved if they were cut short now."""
        point = self._point
        before = None if point.copy else checksum(point.bulk)
        return lambda: before is None or (point.reachable and checksum(point.bulk) == before)

    def after_functions(self) -> None:
        """With no copy, weights that they have written to must be taken as they are now."""
        if not self._point.reachable:
            self.timeline.accept_bulk(self.step, _NO_COPY_FOR_FUNCTIONS)

    def finish(self) -> None:
        """No rank leaves the loop until all have nothing left to repeat."""
        self._exchange(self.step)
        self._processor.finish_update(self.step)

    def leave_early(self) -> None:
        """The script has left the loop, and may now export. Its state is saved only when it ends."""
        points = [*self.timeline.points.values(), *filter(None, [self._at_commit])]
        self._parting = Parting(self._protected, points, self.timeline.copy_limit)

    def fail(self, error: BaseException) -> None:
        self._plane.traffic.gate_follows = False
        self.timeline.may_use_device &= self._processor.classify(error) is not FaultKind.OUT_OF_MEMORY
        if self._processor.classify(error).loses_state:
            self.timeline.points.clear()
            self._at_commit = None
        if self.place is Place.AFTER_GATE and not self.faulted:
            self._known |= Flag.NEEDS_COPY  # Should it happen again, the step can then be repeated.
        self._report(error)
        # The script's code after the block still runs. What that does to protected state is rolled back.
        self._plane.interceptor = Tail(self._rank, self._protected, [], lambda error: True)

    def holdings(self, seen_by_processor: Holdings) -> Holdings:
        if self._parting:
            intact, self._parting = self._parting.undo(), None
            if not intact:
                self.timeline.give_up_live_state()
                self._at_commit = None
        self.advance(leaving=True)  # The loop has already done so on a rank that is still in it.
        points, steps = self.timeline.points, self.timeline.reachable()
        return replace(
            seen_by_processor,
            steps=steps,
            reached=self.step + self._working if points else 0,
            private=self.mirror.copies(),
            verified=self.comparison.verified,
            inexact=points[max(steps)].inexact if steps else "",
            rigid=self.cast.habits.obstacle,
            memory=self.snapshots.copies(),
            unshared=tuple(self.division.findings.assumed) * self.division.unshared,
        )

    @property
    def _may_skip(self) -> bool:
        return self._processor.standing.skip_at == self.step

    def _find_spoilt(self, optimizer: Optimizer) -> str | None:
        if not self._processor.standing.check_gradients:
            return None
        protected, optimizers = self._protected, [optimizer]
        # With no copy, a later update could not be refused. A GradScaler's overflows are its own business.
        if not (self._point.copy or self.place is Place.AFTER_GATE or protected.scaled):
            optimizers += [part.target for part in protected.optimizers if part.target is not optimizer]
        spoilt = first_non_finite(optimizers, protected)
        if spoilt and self._may_skip:
            protected.restore_buffers(self.mirror.notes[self._rank, self.step].blob)
            for rank, note in self.cast.guests.items():
                self.cast.guests[rank] = with_buffers_of(note, self.mirror.notes[rank, self.step].blob)
        return spoilt

    def _refuse_gradients(self, optimizer: Optimizer | None, spoilt: str | None) -> None:
        if not self._may_skip:
            where = f", first in {spoilt}" if spoilt else " on another rank"
            self._raise(NonFiniteGradients(f"the gradients of step {self.step} are not finite{where}"))
        self._skipped = True
        if optimizer:
            drop_gradients(optimizer)

    def _require_agreement(self, heard: Flag, verified: int) -> None:
        if Flag.MISMATCH in heard:
            self._raise(ReplicasDiffer(f"the replicas' checksums differ at step {self.step}"))
        self.comparison.verified = verified

    def _raise(self, error: Exception) -> None:
        self._report(error)  # here, in case the script catches it
        raise error

    def _set_committed(self, inexact: str = "") -> None:
        self.place, self._at_commit = Place.COMMITTED, self.timeline.take_point(inexact)
        self._processor.finish_update(self.step + 1, skipped=self._skipped)

    def _mark(self, note: Note | None = None, inexact: str = "") -> None:
        self.timeline.mark(self.step, inexact)
        self.mirror.notes[self._rank, self.step] = note or Note(self._protected.note(), exact=True)
        self._note_guests(self.step)
        self.place, self._working = Place.BEFORE_GATE, False

    def _note_guests(self, step: int) -> None:
        for rank, note in self.cast.guests.items():
            self.mirror.notes[rank, step] = Note(note, exact=True)

    def _note_next(self, note: bytes, *, unless: Flag) -> None:
        could_repeat = Flag.LEARNING in self._agreed and self._point.copy is not None
        self.mirror.notes[self._rank, self.step + 1] = Note(note, exact=not (self._known & unless or could_repeat))

    def _check_drift(self, step: int, note: bytes, kind: Flag) -> None:
        if note != self.mirror.notes[self._rank, step].blob:
            self.mirror.distrust(step)
            self._known |= kind | Flag.NEEDS_COPY

    def _exchange(self, step: int, balances: Balances = _NO_BALANCES, raised: Flag = _NO_FLAGS) -> Flag:
        learning = self.step < self._learning_until
        # The first comparison tells whether the ranks are replicas at all, so it follows some updates.
        asking = not learning and self.comparison.is_affordable()
        flags = self._known | raised | Flag.LEARNING * learning | Flag.CHECKSUM_DUE * asking | self.snapshots.flags()
        played = (self._rank, *self.cast.guests)
        self.cast.follow_lead()
        self._note_guests(step)
        heard = self.mirror.exchange(self._plane.world, step, played, flags, self._protected.digest(), balances)
        if Flag.DIVERGED in heard:
            self._protected.diverge()
            notes = self.mirror.notes
            notes[self._rank, step] = replace(notes[self._rank, step], blob=self._protected.note())
            heard = self.mirror.exchange(self._plane.world, step, played, flags, 0, balances)
        self._known |= heard & LASTING
        self._agreed = heard
        self.division.unshared |= Flag.UNSHARED in heard
        self.snapshots.hear(heard)
        return heard

    def _try_exchange(self, balances: Balances = _NO_BALANCES, raised: Flag = _NO_FLAGS) -> Flag | None:
        try:
            return self._exchange(self.step + 1, balances, raised)
        except Exception as error:
            self._report(error)
            return None

    def _await_verdict(self) -> None:
        """If any rank got through the exchange, all go on."""
        if not self._processor.wait_at_gate():
            raise Interrupted("the step was abandoned")

    def _on_lost_collective(self, error: Exception) -> bool:
        self._report(error)
        # With a copy, repeating the step gives the true result. Outside the block, nothing would catch the error.
        return self.place is Place.COMMITTED or not self._point.copy

    def _report(self, error: BaseException) -> None:
        if self._plane.traffic.was_aborted and self._processor.classify(error) is FaultKind.OTHER:
            error = Interrupted("the script failed on what an aborted operation had left")  # A bug would come again.
        if not self.faulted or self._processor.classify(error).loses_state:
            self.faulted = True
            self._processor.report_fault(error)
