"""One generation's gloo communicator, which can be cut at any moment."""

import contextlib
import gc
import os
import select
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ttp.errors import Interrupted
from ttp.processor import Store
from ttp.processor.activity import Label
from ttp.torch.pending import Pending, in_background
from ttp.torch.waits import Waits
from ttp.wire.sockets import connections

_CLOSE_LIMIT_S = 0.025  # gloo never closes a socket whose next message is for a buffer that is gone
_LAST_WRITE_S = 0.01  # for gloo's workers to finish with a chunk that had already arrived

# A forked data loader would crash if it collected a cut communicator, whose threads it does not have.
os.register_at_fork(after_in_child=gc.freeze)


@contextlib.contextmanager
def _starting_patient_threads() -> Iterator[None]:
    """Threads that start meanwhile do not take a core from another when they wake.

    gloo's socket thread spins while a connection is locked, so taking the holder's core wastes a whole time slice.
    """
    policy, priority = os.sched_getscheduler(0), os.sched_getparam(0)
    with contextlib.ExitStack() as undo:
        if policy == os.SCHED_OTHER:
            with contextlib.suppress(OSError):  # Some sandboxes refuse.
                os.sched_setscheduler(0, os.SCHED_BATCH, priority)
                undo.callback(os.sched_setscheduler, 0, policy, priority)
        yield


class RendezvousStore(dist.Store):
    """The part of torch's store that gloo uses, on top of the controller's."""

    def __init__(self, store: Store, prefix: str, size: int, timeout: timedelta) -> None:
        super().__init__()
        self.seen: list[bytes] = []
        self.own: list[bytes] = []
        self._store, self._prefix, self._size, self._timeout_s = store, prefix, size, timeout.total_seconds()

    def set(self, key: str, value: Any) -> None:
        self.own.append(bytes(value))
        self._store.set(self._prefix + key, bytes(value))

    def get(self, key: str) -> bytes:
        # gloo asks for each rank's key in turn. Asking for all at once saves the round trips.
        stem = key.rstrip("0123456789")
        self._store.get([f"{self._prefix}{stem}{rank}" for rank in range(self._size)], self._timeout_s)
        self.seen += self._store.get([self._prefix + key], self._timeout_s)
        return self.seen[-1]

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        """`get` follows, and waits."""


class Communicator:
    def __init__(
        self, store: Store, name: str, rank: int, ranks: Sequence[int], timeout: timedelta, waits: Waits
    ) -> None:
        """`rank` and `ranks` are numbers in the job."""
        self.places, size = {each: place for place, each in enumerate(ranks)}, len(ranks)
        self.name, self.is_cut = name, False
        self.waits = waits
        self.group: Any = None
        self._rendezvous = RendezvousStore(store, f"{name}/", size, timeout)
        self.store, self.place, self.size, self.timeout = store, self.places[rank], size, timeout
        self._outstanding: set[Pending] = set()
        self._exchanging: list[Any] = []
        self._hang_ups = select.poll()
        self._polling = threading.Lock()

    @property
    def host(self) -> str:
        """The address or the interface that it listens on."""
        return os.environ.get("GLOO_SOCKET_IFNAME") or self.store.host

    def received(self) -> int:
        """Bytes, on all its connections. May be called from any thread."""
        return sum(each.received() for each in connections() if self.owns(each.local, each.peer))

    def connect(self) -> None:
        self.group = self.run(self._form, self.waits.plain("connecting")).result()

    @_starting_patient_threads()
    def _form(self) -> dist.ProcessGroup:
        gloo: Any = dist.ProcessGroupGloo
        interfaces = os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")
        options = gloo._Options()
        options._devices = [
            gloo.create_device(interface=name, lazy_init=False)
            if name
            else gloo.create_device(hostname=self.store.host, lazy_init=False)
            for name in interfaces
        ]
        options._timeout, options._threads = self.timeout, 2 * len(interfaces)
        backend = gloo(self._rendezvous, self.place, self.size, options)
        group = dist.ProcessGroup(dist.HashStore(), self.place, self.size)
        group._set_default_backend(dist.ProcessGroup.BackendType.GLOO)
        for device in ("cpu", "cuda"):
            group._register_backend(torch.device(device), dist.ProcessGroup.BackendType.GLOO, backend)
        return group

    def issue(self, operation: str, *args: Any, **kwargs: Any) -> Any:
        self.require_whole()
        return getattr(self.group, operation)(*args, **kwargs)

    def require_whole(self) -> None:
        if self.is_cut or self.group is None:
            raise _cut_error()

    def note_connections(self) -> None:
        with self._polling:
            for each in connections():
                if self.owns(each.local, each.peer):
                    self._hang_ups.register(each.descriptor, select.POLLRDHUP)

    def require_peers(self) -> None:
        """That none of the noted connections has ended. A rank ends its own before it aborts anything else."""
        with self._polling:
            if self._hang_ups.poll(0):
                raise _cut_error()

    def watch(self, future: "torch.futures.Future[Any]", label: Label) -> Pending:
        pending = self.track(label)
        future.add_done_callback(lambda done: pending.settle(done.value))
        return pending

    def run(self, blocking: Callable[[], Any], label: Label) -> Pending:
        pending = self.track(label)
        if not pending.done.is_set():
            in_background(pending, blocking)
        return pending

    def exchange(
        self,
        sends: Iterable[tuple[torch.Tensor, int]],
        receives: Iterable[tuple[torch.Tensor, int]],
        tag: int,
        what: str = "a transfer of state",
    ) -> None:
        """Each tensor comes with the peer's rank in the job. A receiving tensor may be longer than its message."""
        works = [self.issue("recv", [tensor], self.places[peer], tag) for tensor, peer in receives]
        works += [self.issue("send", [tensor], self.places[peer], tag) for tensor, peer in sends]
        self._exchanging = works  # After a failure, gloo needs the rest to read up to the end of the stream.
        if works:
            self.run(lambda: [work.wait() for work in works], self.waits.plain(what)).result()
        self._exchanging = []

    def maxima(self, values: torch.Tensor, what: str) -> list[Any]:
        return self.reduce(values, dist.ReduceOp.MAX, what)

    def reduce(self, values: torch.Tensor, operator: Any, what: str) -> list[Any]:
        """Over all ranks."""
        options = dist.AllreduceOptions()
        options.reduceOp = operator
        self.watch(self.issue("allreduce", [values], options).get_future(), self.waits.plain(what)).result()
        return values.tolist()

    def gather(self, values: torch.Tensor, what: str) -> list[list[Any]]:
        """Those of each rank."""
        rows = values.new_empty(self.size, len(values))
        self.watch(self.issue("allgather", [list(rows)], [values]).get_future(), self.waits.plain(what)).result()
        return rows.tolist()

    def track(self, label: Label) -> Pending:
        pending = Pending()
        self.waits.follow(pending, label)
        self._outstanding.add(pending)
        pending.then(self._outstanding.discard)
        if self.is_cut:
            pending.fail(_cut_error())
        return pending

    def owns(self, local: tuple[str, int], peer: tuple[str, int]) -> bool:
        """Each connection has a listener at one end, and each listener's address went through the store."""
        ends = ((local, self._rendezvous.own), (peer, self._rendezvous.seen))
        return any(_sockaddr(*address) in value for address, values in ends for value in values)

    def abandon(self, deadline: float) -> None:
        for pending in list(self._outstanding):
            if self.group is None or not pending.done.wait(max(0.0, deadline - time.monotonic())):
                pending.fail(_cut_error())

    def dispose(self) -> Pending:
        """In the background, as gloo waits for its workers and one may be stuck."""
        last_reference, self.group, self._exchanging = [self.group, self._exchanging], None, []
        disposal = Pending()
        in_background(disposal, last_reference.clear)
        return disposal


def cut(communicators: Sequence[Communicator]) -> None:
    """Ends their connections and all waits on them. Afterwards gloo no longer writes to any tensor."""
    for communicator in communicators:
        communicator.is_cut = True
    still_open = {}
    for connection in connections() if communicators else ():
        owner = next((each for each in communicators if each.owns(connection.local, connection.peer)), None)
        if owner:
            with contextlib.suppress(OSError):
                connection.socket.shutdown(socket.SHUT_RDWR)
            if owner.group is not None:
                still_open[connection.descriptor] = os.fstat(connection.socket.fileno()).st_ino
    # gloo goes on reading what the kernel had buffered, and gives no sign of the end but closing the socket.
    limit = time.monotonic() + _CLOSE_LIMIT_S
    while any(_inode(descriptor) == inode for descriptor, inode in still_open.items()) and time.monotonic() < limit:
        time.sleep(0.0002)
    deadline = time.monotonic() + _LAST_WRITE_S
    for communicator in communicators:
        communicator.abandon(deadline)


def _inode(descriptor: int) -> int | None:
    try:
        return os.fstat(descriptor).st_ino
    except OSError:
        return None


def _sockaddr(host: str, port: int) -> bytes:
    """The start of the C structure, which gloo publishes as it is."""
    family, flow_label = (socket.AF_INET6, bytes(4)) if ":" in host else (socket.AF_INET, b"")
    address = socket.inet_pton(family, host.partition("%")[0])
    return family.to_bytes(2, sys.byteorder) + port.to_bytes(2, "big") + flow_label + address


def _cut_error() -> Interrupted:
    return Interrupted("communication was cut for a recovery")
