"""What each action of an order asks of the training thread: which handlers run, and what state they leave."""

from dataclasses import replace

from ttp.core.messages import (
    Action,
    Checksums,
    Fault,
    Holdings,
    Reply,
)
from ttp.processor.activity import Activity
from ttp.processor.contexts import (
    CleanContext,
    Context,
    RebuildContext,
    RecallContext,
    ReloadContext,
    RepairContext,
)
from ttp.processor.dispatch import Dispatch
from ttp.processor.faults import release_frames
from ttp.processor.halting import Halting
from ttp.processor.inbox import Delivery
from ttp.processor.saving import Saving
from ttp.processor.standing import Standing
from ttp.storage import checkpoints


class Duties:
    def __init__(
        self, rank: int, standing: Standing, handlers: Dispatch, activity: Activity, saving: Saving, halting: Halting
    ) -> None:
        self._rank, self._standing, self._handlers, self._activity = rank, standing, handlers, activity
        self._saving, self._halting = saving, halting
        self._paused = False

    def pause(self, context: Context) -> None:
        if not self._paused:
            self._paused = True
            self._handlers.call("pause", context)

    def resume(self, context: Context, *, anyway: bool = False) -> None:
        if self._paused or anyway:
            self._paused = False
            self._handlers.call("resume", context)

    def answer_stop(self, delivery: Delivery, *, at_gate: bool, at_boundary: bool) -> Reply:
        standing, self._activity.phase = self._standing, "a recovery"
        basics = (standing.step, *delivery.basics[1:])
        holdings = Holdings(
            steps=(standing.step,) if standing.intact and not standing.updating else (),
            after_gate=standing.step + 1 if at_gate and standing.intact else None,
            reached=standing.step + (not at_boundary) if standing.intact else 0,
        )
        failure = None
        try:
            if delivery.stop_error:
                raise delivery.stop_error
            self.pause(Context(*basics))
            holdings = self._handlers.call("clean", CleanContext(*basics, holdings)) or holdings
        except Exception as error:  # It cannot train on, but its state may be all that is left to save.
            failure = self.describe(error)
            holdings = replace(
                holdings, after_gate=None, leaving=f"could not stop ({failure.summary})", replaceable=True
            )
        if not standing.intact:
            holdings = replace(holdings, steps=(), after_gate=None, salvage=None)
        if not holdings.leaving:
            holdings = replace(holdings, leaving=standing.leaving, replaceable=standing.replaceable)
        try:
            checksums = tuple(filter(None, (self.checksums(step, delivery) for step in holdings.steps)))
        except Exception as error:
            return Reply(delivery.order.number, self.describe(error))
        stuck_in = self._activity.stuck_in()
        holdings = replace(holdings, corrupted=standing.corrupted, checksums=checksums, stuck_in=stuck_in)
        return Reply(delivery.order.number, failure, holdings)

    def act(self, action: Action, delivery: Delivery) -> str:
        """Returns why the result is not exact, if it is not."""
        order, standing, call = delivery.order, self._standing, self._handlers.call
        variants = ("upgrade",) * order.growing + ("downgrade",) * bool(order.carried)
        match action:
            case Action.REBUILD:
                standing.carriers = {each.rank: each.carrier for each in order.carried}
                call("rebuild", RebuildContext(*delivery.basics, delivery.store, standing.carriers), *variants)
            case Action.REPAIR:
                if any(transfer.destination == self._rank for transfer in order.transfers):
                    standing.intact = False
                call("repair", RepairContext(*delivery.basics, order.transfers, order.private), *variants)
            case Action.RELOAD:
                found = checkpoints.verify(delivery.checkpoint)
                damaged, standing.intact, standing.corrupted = standing.updating or not standing.intact, False, False
                call("reload", ReloadContext(*delivery.basics, found.path, damaged))
                return found.inexact
            case Action.RECALL if order.recalled is not None:
                standing.intact = standing.corrupted = False
                call("recall", RecallContext(*delivery.basics, order.transfers, order.private, order.recalled))
            case Action.ROLLBACK:
                inexact = call("rollback", Context(*delivery.basics), *variants)
                self._halting.start_again()
                standing.step, standing.intact, standing.updating = order.step, True, False
                return inexact if isinstance(inexact, str) else ""
            case Action.SAVE:
                self._saving.write(delivery)
            case Action.RENAME:
                self._saving.publish(delivery)
        return ""

    def checksums(self, step: int, delivery: Delivery) -> Checksums | None:
        values = self._handlers.call("checksum", Context(step, *delivery.basics[1:]))
        return Checksums(step, tuple(values)) if values else None

    def describe(self, error: BaseException) -> Fault:
        fault = self._handlers.describe(error, self._standing.step)
        release_frames(error)
        self._standing.intact &= not fault.kind.loses_state
        self._standing.corrupted |= fault.kind.taints_everyone
        return fault
