"""`ttp.Processor`: reports to the controller, and runs the handlers that it orders."""

import atexit
import contextlib
import os
import socket
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

from ttp.core.messages import (
    Action,
    Committed,
    Entries,
    Goodbye,
    Hello,
    Holdings,
    Order,
    Ready,
    Refusal,
    ReplicaGroup,
    Reply,
)
from ttp.core.replicas import check_groups
from ttp.errors import ControllerLost, Interrupted, StateLost, UsageError
from ttp.processor import environment
from ttp.processor.contexts import (
    CleanContext,
    Context,
    ExitContext,
    Handlers,
    RebuildContext,
    RenameContext,
    RepairContext,
    SaveContext,
)
from ttp.processor.faults import describe
from ttp.processor.inbox import Delivery, Inbox
from ttp.processor.link import Link
from ttp.processor.store import Store
from ttp.storage import checkpoints
from ttp.wire.codec import Envelope

MAX_SETUP_RECORD_BYTES = 16 << 20


class Processor:
    """One rank's membership of a job. The arguments default to what `ttp run` puts in the environment.

    `stop` runs on a background thread, and must free the training thread from any wait on a peer. All other handlers
    run on the training thread, inside the calls that wait for the controller.
    """

    def __init__(
        self,
        rank: int | None = None,
        world_size: int | None = None,
        *,
        run_dir: str | os.PathLike[str] | None = None,
        controller: str | None = None,
    ) -> None:
        self.rank = environment.number("RANK", rank)
        self.world_size = environment.number("WORLD_SIZE", world_size)
        self.step = 0
        self._launched = "TTP_INCARNATION" in os.environ
        incarnation = environment.number("TTP_INCARNATION") if self._launched else None
        self._pid = os.getpid()
        channel = environment.channel(run_dir, controller)
        hello = Hello(self.rank, self.world_size, socket.gethostname(), self._pid, incarnation)
        self._link = Link(channel, hello, lambda: self.step)
        welcome = self._link.welcome
        self.step = welcome.step
        self.replacement = welcome.replacement
        self.checkpoint = Path(welcome.checkpoint) if welcome.checkpoint else None
        self.setup_record = welcome.setup_record
        self.store = self._newest_store = Store(self._link.first_generation, channel.local_host, self._link.send)
        self._handlers: dict[str, Any] = {"rename": lambda c: checkpoints.publish(c.source, c.destination)}
        self._inbox = Inbox()
        self._intact = not self.replacement
        self._updating = False
        self._paused = False
        self._unproven = False  # no step has been committed since the last recovery
        self._advancing: Delivery | None = None
        self._leaving = ""
        self._ended = False
        self._last_order = 0
        self._stopped_generation = self._resumed_generation = self._link.first_generation
        self._reader = self._link.listen(self._receive)
        atexit.register(self._at_exit)

    @property
    def stopped(self) -> bool:
        """Whether the controller wants this rank to wait for a verdict."""
        return self._stopped_generation > self._resumed_generation

    def register(self, **handlers: Unpack[Handlers]) -> None:
        if unknown := handlers.keys() - Handlers.__annotations__.keys():
            raise UsageError(f"there is no {min(unknown)} handler. Use {', '.join(Handlers.__annotations__)}.")
        self._handlers.update(handlers)

    def start(
        self, groups: Sequence[ReplicaGroup], *, has_private_state: bool = False, setup_record: bytes = b""
    ) -> None:
        """Reports this rank's replica groups and waits until training may begin. A replacement is repaired here."""
        groups = tuple(replace(group, ranks=tuple(sorted(group.ranks)), shift=group.shift or None) for group in groups)
        check_groups(self.rank, self.world_size, groups)
        if missing := {"repair", "save"} - self._handlers.keys():
            raise UsageError(f"no {min(missing)} handler is registered. Register it before calling start.")
        if len(setup_record) > MAX_SETUP_RECORD_BYTES:
            raise UsageError(f"the set-up record has {len(setup_record)} bytes. Keep it to {MAX_SETUP_RECORD_BYTES}.")
        self._send(Ready(groups, has_private_state, setup_record))
        self.wait_for_verdict()

    def begin_update(self, *, agreed: bool = False) -> None:
        """Marks the state as torn until `finish_update`. Call it with complete gradients.

        On a stopped rank this waits to hear whether the step goes ahead, and raises `Interrupted` if not.
        `agreed` says that the ranks have already settled that among themselves.
        """
        if self.stopped and not agreed and not self.wait_at_gate():
            raise Interrupted("the step was abandoned")
        self._updating = True

    def finish_update(self, step: int) -> None:
        """Marks the state as intact, with `step` steps applied."""
        self.step, self._updating = step, False
        if self._unproven and not self.stopped:
            self._unproven = False
            self._send(Committed(step))

    def report_fault(self, error: BaseException) -> None:
        """Reports whatever cut the step short, a peer's broken connection included. Then wait for the verdict."""
        if isinstance(error, StateLost):
            self._intact = False
        if not self.stopped:
            self._send(describe(error, self.step))

    def wait_at_gate(self) -> bool:
        """For a rank that has complete gradients but has reported a fault or is stopped.

        True: another rank went ahead, so finish the step. False: abandon it. Either way, `wait_for_verdict` is next.
        """
        while self._advancing is None:
            delivery = self._inbox.take()
            if delivery.order.actions == (Action.ADVANCE,):
                self._advancing = delivery
            elif delivery.order.actions == (Action.STOP,):
                self._answer_stop(delivery, at_gate=True)
            else:
                self._inbox.put_back(delivery)
                return False
        return True

    def wait_for_verdict(self) -> None:
        """Runs handlers until training may go on from `self.step`. Raises `SystemExit` if the job ends instead."""
        if self._advancing:
            delivery, self._advancing = self._advancing, None
            self._answer_stop(delivery)
        while True:
            delivery = self._inbox.take()
            match delivery.order.actions:
                case (Action.STOP | Action.ADVANCE,):
                    self._answer_stop(delivery)
                case (Action.RESUME,) if self._leaving:
                    pass
                case (Action.RESUME,):
                    self._resume(delivery)
                    return
                case (Action.EXIT,):
                    self._exit(delivery)
                case _:
                    self._carry_out(delivery)

    def finish(self, error: BaseException | None = None) -> None:
        """Ends this rank's part, and stays as a possible saver until the job ends. Runs by itself at exit."""
        if self._ended:
            return
        if error:
            self._leaving = "was outside a step, where it cannot be repaired"
            self.report_fault(error)
        else:
            self._leaving = "had reached the end of its script"
            self._send(Goodbye(self.step))
            # Peers that still wait for this rank must find out, as they would if it had exited.
            self._call("stop", Context(self.step, self.store.generation, time.monotonic()))
        with contextlib.suppress(SystemExit, ControllerLost):
            self.wait_for_verdict()
        self._close()

    def _at_exit(self) -> None:
        if os.getpid() == self._pid:
            self.finish(getattr(sys, "last_value", None))

    def _send(self, body: object) -> None:
        self._link.send(body, self._newest_store.generation)

    def _call(self, handler: str, context: Context) -> Any:
        return self._handlers[handler](context) if handler in self._handlers else None

    def _receive(self, envelope: Envelope | None) -> None:
        """On the link's thread."""
        if envelope is None:
            self._newest_store._close()
            self._inbox.close()
            if not self._ended and self._last_order < sys.maxsize:
                print(f"ttp: rank {self.rank} lost the controller, so no fault can be repaired", file=sys.stderr)
            return
        match envelope.body:
            case Entries() as entries if envelope.generation == self._newest_store.generation:
                self._newest_store._receive(entries)
            case Order() as order if order.number > self._last_order:
                self._deliver(order, envelope.generation)
            case Refusal(reason):
                self._deliver(Order(0, (Action.EXIT,), 0, failure=reason), envelope.generation)

    def _deliver(self, order: Order, generation: int) -> None:
        ending = Action.EXIT in order.actions
        self._last_order = sys.maxsize if ending else order.number
        stopping = Action.STOP in order.actions or bool(order.failure)
        if stopping:
            self._stopped_generation = sys.maxsize if ending else generation
        if ending or generation > self._newest_store.generation:
            self._newest_store._close()
            self._newest_store = Store(generation, self.store.host, self._link.send)
        delivery = Delivery.now(order, self._newest_store)
        if stopping:
            try:
                self._call("stop", Context(self.step, generation, delivery.deadline))
            except Exception as error:
                delivery = replace(delivery, stop_error=error)
        self._inbox.put(delivery, supersedes=stopping)

    def _answer_stop(self, delivery: Delivery, *, at_gate: bool = False) -> None:
        basics = (self.step, delivery.store.generation, delivery.deadline)
        intact = self._intact and not self._updating
        holdings = Holdings(
            steps=(self.step,) if intact else (),
            after_gate=self.step + 1 if at_gate and self._intact else None,
            reached=self.step + 1 if self._intact else 0,
        )
        try:
            if delivery.stop_error:
                raise delivery.stop_error
            if not self._paused:
                self._paused = True
                self._call("pause", Context(*basics))
            holdings = self._call("clean", CleanContext(*basics, holdings)) or holdings
            if not self._intact:
                holdings = replace(holdings, steps=(), after_gate=None, salvage=None)
        except Exception as error:
            self._send(Reply(delivery.order.number, error=describe(error, self.step)))
        else:
            self._send(
                Reply(delivery.order.number, holdings=replace(holdings, leaving=holdings.leaving or self._leaving))
            )

    def _carry_out(self, delivery: Delivery) -> None:
        inexact = ""
        try:
            for action in delivery.order.actions:
                if delivery.store is not self._newest_store:
                    return  # A newer stop has made the rest pointless.
                inexact = self._act(action, delivery) or inexact
        except Exception as error:
            self._send(Reply(delivery.order.number, error=describe(error, self.step)))
        else:
            self._send(Reply(delivery.order.number, inexact=inexact))

    def _act(self, action: Action, delivery: Delivery) -> str:
        """Returns why the result is not exact, if it is not."""
        order = delivery.order
        basics = (order.step, delivery.store.generation, delivery.deadline)
        staging = checkpoints.staging_path(Path(order.checkpoints), order.step, delivery.store.generation)
        match action:
            case Action.REBUILD:
                self.store = delivery.store
                self._call("rebuild", RebuildContext(*basics, delivery.store))
            case Action.REPAIR:
                if any(transfer.destination == self.rank for transfer in order.transfers):
                    self._intact = False
                self._call("repair", RepairContext(*basics, order.transfers, order.private))
            case Action.ROLLBACK:
                inexact = self._call("rollback", Context(*basics))
                self.step, self._intact, self._updating = order.step, True, False
                return inexact if isinstance(inexact, str) else ""
            case Action.SAVE:
                checkpoints.remove_partial(staging.parent, keep=staging)  # A failed attempt may have filled the disk.
                staging.mkdir(parents=True, exist_ok=True)
                owners = tuple(move.owner for move in order.private)
                self._call("save", SaveContext(*basics, staging, order.savers, owners))
            case Action.RENAME:
                checkpoints.seal(staging, order.step, self.world_size, order.inexact)
                final = checkpoints.final_path(Path(order.checkpoints), order.step)
                self._call("rename", RenameContext(*basics, staging, final))
        return ""

    def _resume(self, delivery: Delivery) -> None:
        generation = self._resumed_generation = delivery.store.generation
        self._unproven = generation > 0
        if self._paused or self.replacement:
            self._paused = False
            self._call("resume", Context(self.step, generation, delivery.deadline))

    def _exit(self, delivery: Delivery) -> None:
        failure = delivery.order.failure
        try:
            self._call("exit", ExitContext(self.step, delivery.store.generation, delivery.deadline, failure))
        finally:
            self._close()
        # The launcher gives the reason once, for all ranks.
        raise SystemExit((1 if self._launched else f"ttp: {failure}") if failure else 0)

    def _close(self) -> None:
        self._ended = True
        atexit.unregister(self._at_exit)
        self._link.close()
        # A thread that is inside gRPC while the interpreter shuts down can crash it.
        self._reader.join(timeout=5)
