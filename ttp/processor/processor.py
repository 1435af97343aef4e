"""`ttp.Processor`: one rank's calls to the controller. `orders` carries out the orders that come back."""

import atexit
import contextlib
import os
import signal
import socket
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NoReturn, Unpack

from ttp.core.messages import (
    Action,
    Committed,
    Differing,
    Done,
    Goodbye,
    Hello,
    Inexact,
    Ready,
    ReplicaGroup,
    StopRequest,
)
from ttp.core.replicas import check_groups, declare
from ttp.errors import ControllerLost, FaultKind, Interrupted, UsageError
from ttp.faults.injector import Injector
from ttp.processor import environment
from ttp.processor.activity import Activity
from ttp.processor.contexts import Context, Handlers
from ttp.processor.dispatch import Dispatch
from ttp.processor.faults import Classifier
from ttp.processor.orders import STOP_HANDLER_S, Orders
from ttp.processor.signals import Preemption
from ttp.processor.standing import Standing
from ttp.processor.store import Store
from ttp.storage import checkpoints
from ttp.storage.journal import check_shared
from ttp.wire.channel import CONNECT_TIMEOUT_S
from ttp.wire.uplink import Uplink

MAX_SETUP_RECORD_BYTES = 16 << 20
_LAUNCHED_PATIENCE_S = 3600


class Processor:
    """One rank's membership of a job. The arguments default to what `ttp run` puts in the environment.

    `stop` runs on a background thread, and must free the training thread from any wait on a peer. So do a snapshot's
    `write`, and the `assemble` and `rename` that follow. All other handlers run on the training thread, inside this
    class's calls.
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
        incarnation = environment.number("TTP_INCARNATION") if "TTP_INCARNATION" in os.environ else None
        self._pid, self._launched = os.getpid(), incarnation is not None
        # `injector`, `standing`, `activity` and `preemption` are for ttp's own adapters, and may change.
        directory = environment.run_directory(run_dir)
        self.injector = Injector(self.rank, directory.injected.absolute())
        hello = Hello(self.rank, self.world_size, socket.gethostname(), self._pid, incarnation)
        self._link = link = Uplink(hello, environment.controllers(directory, controller), environment.dialer(directory))
        # A launcher has checked the address, and ends its ranks if the job does.
        welcome = link.wait_for_welcome(CONNECT_TIMEOUT_S if incarnation is None else _LAUNCHED_PATIENCE_S)
        try:
            host = environment.local_host(link.controllers[0])
            check_shared(welcome.shared * (incarnation is None), welcome.run)
        except UsageError:
            link.close()
            raise
        self.replacement = welcome.replacement
        self.checkpoint = checkpoints.final_path(Path(welcome.checkpoint), welcome.step) if welcome.checkpoint else None
        self.setup_record = welcome.setup_record
        self.standing = standing = Standing(welcome.step, intact=not self.replacement)
        self.activity = Activity()
        self._handlers = Dispatch(self.injector.reach)
        self.preemption = Preemption(self._request_stop, lambda: standing.updating or standing.held)
        self._orders = Orders(hello, link, host, standing, self._handlers, self.activity, self.preemption)
        self._has_private_state = False
        self._told: set[tuple[int, str]] = set()
        self.preemption.install()
        atexit.register(self._at_exit)

    @property
    def step(self) -> int:
        return self.standing.step

    @property
    def store(self) -> Store:
        return self._orders.store

    @property
    def carriers(self) -> Mapping[int, int]:
        """For each rank that the job goes without, the one that does its work."""
        return self.standing.carriers

    @property
    def carried(self) -> tuple[int, ...]:
        """The ranks whose work this one does beside its own."""
        return tuple(rank for rank, carrier in self.standing.carriers.items() if carrier == self.rank)

    @property
    def stopped(self) -> bool:
        """Whether the controller wants this rank to wait for a verdict."""
        return self._orders.stopped

    def register(self, **handlers: Unpack[Handlers]) -> None:
        self._handlers.register(handlers)

    def add_classifier(self, classifier: Classifier) -> None:
        """`classifier(error)` returns a `FaultKind`, or None to leave the error to those added before."""
        if not callable(classifier):
            raise UsageError(
                f"{classifier!r} is no classifier. Pass a function from an error to a ttp.FaultKind or None."
            )
        self._handlers.add(classifier)

    def classify(self, error: BaseException) -> FaultKind:
        return self._handlers.classify(error)

    def start(
        self,
        groups: Sequence[ReplicaGroup | None],
        *,
        has_private_state: bool = False,
        setup_record: bytes = b"",
        donors: int = 1,
        whole_replicas: bool = False,
    ) -> None:
        """Reports this rank's replica groups and waits until training may begin. A replacement is repaired here.

        None stands for a kind of state that only other ranks have. `donors` is how many replicas may each send a part
        of one kind. With `whole_replicas`, a shrinking job drops all ranks of a copy of the model together.
        """
        check_groups(self.rank, self.world_size, groups)
        for name in ("repair", "save"):
            if name not in self._handlers:
                raise UsageError(f"no {name} handler is registered. Register it before calling start.")
        if len(setup_record) > MAX_SETUP_RECORD_BYTES:
            raise UsageError(f"the set-up record has {len(setup_record)} bytes. Keep it to {MAX_SETUP_RECORD_BYTES}.")
        self._has_private_state = has_private_state
        self.preemption.install()
        self.reach("set-up")
        self._orders.declare(
            Ready(
                tuple(map(declare, groups)),
                has_private_state,
                setup_record,
                can_reload="reload" in self._handlers,
                can_shrink="downgrade_rebuild" in self._handlers,
                donors=donors,
                keeps_memory="recall" in self._handlers,
                whole_replicas=whole_replicas,
            )
        )
        try:
            self.wait_for_verdict()
        except (SystemExit, KeyboardInterrupt, ControllerLost) as end:
            if self._launched and not self.standing.intact:
                self._vanish(end)
            raise

    def wait_to_rejoin(self) -> bool:
        """For set-up code whose connection broke. True once the `rejoin` handler has repeated the set-up so far."""
        return self._orders.wait_to_rejoin()

    def begin_update(self, *, agreed: bool = False) -> None:
        """Marks the state as torn until `finish_update`. Call it with complete gradients.

        On a stopped rank this waits to hear whether the step goes ahead, and raises `Interrupted` if not.
        `agreed` says that the ranks have already settled that among themselves.
        """
        if not agreed:
            self.reach("gradients")
            if self.stopped and not self.wait_at_gate():
                raise Interrupted("the step was abandoned")
        self.standing.updating = True
        if not agreed:
            self.reach("update")

    def finish_update(self, step: int, *, skipped: bool = False) -> None:
        """Marks the state as intact, with `step` steps applied. `skipped` is for the incident's report."""
        standing = self.standing
        standing.step, standing.updating = step, False
        self.activity.end_step()
        if standing.unproven and not self.stopped:
            standing.unproven = False
            self._orders.send(Committed(step, skipped))

    def between_steps(self) -> None:
        """Call it at the top of each step. Sets a checkpoint aside if one is due, and waits out a pause.

        Raises `Interrupted` if the ranks are stopped meanwhile, as they are for a drain.
        """
        self.preemption.run_deferred()
        self._take_snapshot()
        if not self._orders.halting.try_to_pass(self.step):
            with self.waiting("a pause"):
                self._orders.halt(self._take_snapshot)

    def complete(self) -> bool:
        """Call it after the last step. True once that step is saved; False if a recovery came first."""
        try:
            self.between_steps()
        except Interrupted:
            self.wait_for_verdict()
            return False
        self._orders.send(Done(self.step))
        with contextlib.suppress(ControllerLost), self.waiting("the end of training"):
            while (action := self._orders.obey()) is Action.SNAPSHOT:
                self._orders.saving.background.wait(1)  # If it is still busy, the order comes again.
                self.preemption.run_deferred()
                self._take_snapshot()
            return action is Action.RELEASE
        return True

    @contextlib.contextmanager
    def waiting(self, call: str) -> Iterator[None]:
        """Marks a wait for all other ranks. The hang timeout runs only during these."""
        serial = self.activity.begin_wait((call, "", 0, 0, ()))
        try:
            yield
        finally:
            self.activity.end_wait(serial)

    @contextlib.contextmanager
    def slow(self, seconds: float) -> Iterator[None]:
        """Declares work that peers may have to wait for. The hang timeout starts only after `seconds`."""
        if not isinstance(seconds, int | float) or not seconds >= 0:
            raise UsageError(f"slow was given {seconds!r}. Give the seconds that the work may take.")
        activity = self.activity
        before_s, activity.excused_until_s = activity.excused_until_s, time.monotonic() + seconds
        self._orders.send_heartbeat()
        self._link.flush()  # The work may hold the GIL.
        try:
            yield
        finally:
            activity.excused_until_s = before_s

    def reach(self, point: str) -> None:
        """Marks a point for fault injection."""
        self.injector.reach(point, self.standing.step)

    def report_differing(self) -> None:
        """Says that the replicas differ by design, so that they are no longer compared. All ranks call it."""
        self.standing.checksum_every = None
        self._orders.send(Differing())

    def report_inexact(self, reason: str) -> None:
        """Says that the run has parted from one with no fault. The log has each reason once for each shrinking."""
        if (told := (self.store.generation, reason)) not in self._told:
            self._told = {each for each in self._told if each[0] == told[0]} | {told}
            self._orders.send(Inexact(reason))

    def report_fault(self, error: BaseException) -> None:
        """Reports whatever cut the step short, a peer's broken connection included. Then wait for the verdict."""
        self._orders.report(error)

    def wait_at_gate(self) -> bool:
        """For a rank that has complete gradients but has reported a fault or is stopped.

        True: another rank went ahead, so finish the step. False: abandon it. Either way, `wait_for_verdict` is next.
        """
        return self._orders.wait_at_gate()

    def wait_for_verdict(self) -> None:
        """Runs handlers until training may go on from `self.step`. Raises `SystemExit` if the job ends instead."""
        while self._orders.obey() is not Action.RESUME:
            pass

    def finish(self, error: BaseException | None = None) -> None:
        """Ends this rank's part, and stays as a possible saver until the job ends. Runs by itself at exit."""
        if self._orders.ended:
            return
        atexit.unregister(self._at_exit)
        standing = self.standing
        if error:
            standing.leaving = "was outside a step, where it cannot be repaired"
            standing.replaceable = self.classify(error) is not FaultKind.OTHER
            self.report_fault(error)
        else:
            standing.leaving, standing.replaceable = "had reached the end of its script", True
            self._orders.send(Goodbye(self.step))
            # Peers that still wait for this rank must find out, as they would if it had exited.
            self._handlers.call("stop", Context(self.step, self.store.generation, time.monotonic() + STOP_HANDLER_S))
        with contextlib.suppress(SystemExit, ControllerLost):
            self.wait_for_verdict()
        self._orders.close()

    def _vanish(self, end: BaseException) -> NoReturn:
        """This process never got the job's state, so a `finally` or `atexit` export would write untrained weights."""
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
        code = end.code if isinstance(end, SystemExit) else 1
        os._exit(code if isinstance(code, int) else 1)

    def _take_snapshot(self) -> None:
        if self._orders.saving.due and not self.stopped:
            self._orders.saving.snapshot_if_due(self.step, (self.rank, *self.carried) * self._has_private_state)

    def _request_stop(self, number: signal.Signals) -> None:
        self._orders.send(StopRequest(f"rank {self.rank} received {number.name}", number))

    def _at_exit(self) -> None:
        if os.getpid() == self._pid:
            self.finish(getattr(sys, "last_value", None))
