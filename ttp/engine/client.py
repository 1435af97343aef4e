"""The client of the engine service."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Self, cast

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from ttp.core import requests
from ttp.core.incident import IncidentReport
from ttp.core.requests import JobStatus, News, Offer, RankFault, Result
from ttp.errors import ControllerLost, Refused, UsageError
from ttp.storage.run_dir import RunDir
from ttp.wire import engine
from ttp.wire.addresses import split_address
from ttp.wire.certs import OPERATOR
from ttp.wire.channel import LEADER, OPERATOR_OPTIONS, to_controller
from ttp.wire.credentials import Credentials, Identity

_REACH_S = 5
_TAKEOVER_S = 10
_RETRY_S = 0.1


class Engine:
    """A connection to one job's controller. It may be used from several threads.

    Each call returns when its work is done. It raises `ttp.Refused` if that was refused or failed, `ttp.ControllerLost`
    if there is no controller, and `TimeoutError` after `timeout` seconds, in which case the request stands.
    """

    def __init__(
        self,
        run_dir: str | os.PathLike[str] | None = None,
        *,
        controller: str | None = None,
        credentials: str | os.PathLike[str] | None = None,
        timeout: float | None = None,
    ) -> None:
        directory = RunDir(Path(run_dir)) if run_dir else None
        if directory is None and not controller:
            raise UsageError("no job was named. Give its run directory, or its controller's address and credentials.")
        self._directory = None if controller else directory
        self._addresses = controller.split(",") if controller else directory.live_addresses() if directory else []
        if not self._addresses:
            raise ControllerLost(f"no job is running in {run_dir}. Check the run directory, or start the job.")
        for address in self._addresses:
            split_address(address)
        self._credentials = Credentials.find(directory.credentials if directory else None, credentials)
        self._credentials.identity(OPERATOR)
        self._timeout, self._lock, self._closed = timeout, threading.Lock(), False
        self._channels: dict[str, tuple[Identity, grpc.Channel]] = {}
        self._spent: list[grpc.Channel] = []  # calls may still be using them

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for channel in (*self._spent, *(channel for _, channel in self._channels.values())):
                channel.close()

    def status(self, *, ranks: bool = True) -> JobStatus:
        """In a large job, it is much cheaper without the `ranks`."""
        return cast(JobStatus, self._call(requests.StatusRequest(without_ranks=not ranks)))

    def incidents(self) -> list[IncidentReport]:
        return list(self._call(requests.IncidentsRequest()).incidents)

    def reports(self, *, manage: bool = False) -> Iterator[News]:
        """From now until the job ends. With `manage`, the controller waits for a `choose` after each `Offer`."""
        request = requests.WatchRequest(manage)
        method = engine.METHODS[type(request)]

        def watch(channel: grpc.Channel) -> Any:
            call: Any = channel.unary_stream(method.path, engine.write, method.read_answer)(request)
            if not call.initial_metadata():  # It was refused.
                next(call, None)
            return call

        return self._follow(self._on_leader(watch))

    def pause(self, limit: float | None = None) -> Result:
        """Halts all ranks at one step, for at most `limit` seconds."""
        if limit == 0:
            raise UsageError("a pause cannot last 0 s. Give a positive limit, or None for none.")
        return self._ask(requests.PauseRequest(limit or 0))

    def resume(self) -> Result:
        return self._ask(requests.ContinueRequest())

    def save(self) -> Result:
        return self._ask(requests.SaveRequest())

    def stop(self) -> Result:
        """Saves, and ends the job. If the save fails, the job goes on."""
        return self._ask(requests.SaveAndStopRequest())

    def drain(self, ranks: Iterable[int] = (), *, node: str = "", shrink: bool = False) -> Result:
        """Moves these ranks to new processes, or with `shrink` goes on without them."""
        return self._ask(requests.DrainRequest(tuple(ranks), node, shrink))

    def cancel_drain(self, ranks: Iterable[int] = (), *, node: str = "") -> Result:
        return self._ask(requests.CancelDrainRequest(tuple(ranks), node))

    def grow(self) -> Result:
        """Brings back all the ranks that the job goes without."""
        return self._ask(requests.GrowRequest())

    def allow(self, strategies: Iterable[str], parameter: str = "") -> Result:
        """Changes the strategies that are allowed. Handlers get `parameter` from now on."""
        names = [strategies] if isinstance(strategies, str) else strategies
        return self._ask(requests.AllowRequest(tuple(names), parameter))

    def stop_training(self, faults: Iterable[RankFault] = ()) -> Result:
        """Opens an incident, or adds to the one that is open. Returns at once."""
        return self._ask(requests.StopTrainingRequest(tuple(faults)))

    def choose(self, offer: Offer | None, strategy: str, parameter: str = "") -> Result:
        """Returns at once. The result comes as a report."""
        if offer is None:
            raise Refused("no recovery is waiting, so there is no strategy to choose.")
        return self._ask(requests.ChooseRequest(offer.number, strategy, parameter))

    def _ask(self, request: requests.Request) -> Result:
        return cast(Result, self._call(request))

    def _call(self, request: object) -> Any:
        method = engine.METHODS[type(request)]
        try:
            data = engine.write(request)
        except (TypeError, ValueError) as error:
            raise UsageError(f"{request} cannot be sent: {error}. Check the arguments' types and ranges.") from None
        return self._on_leader(
            lambda channel: channel.unary_unary(method.path, bytes, method.read_answer)(data, timeout=self._timeout)
        )

    def _on_leader(self, call: Callable[[grpc.Channel], Any]) -> Any:
        """A request goes to another controller only if the last cannot have taken it."""
        deadline_s = time.monotonic() + min(self._timeout or _TAKEOVER_S, _TAKEOVER_S)
        candidates, tried, electing = list(self._addresses), set[str](), False
        with self._explaining():
            while True:
                if not candidates and self._directory:
                    candidates = [each for each in self._directory.live_addresses() if each not in tried]
                if not candidates and electing and time.monotonic() < deadline_s:
                    time.sleep(_RETRY_S)
                    candidates, tried, electing = sorted(tried), set(), False
                if not candidates and electing:
                    raise ControllerLost(
                        "the job has no leader, as no majority of its controllers can be reached. Try later."
                    )
                if not candidates:
                    raise self._lost()
                address = candidates.pop(0)
                channel = None if address in tried else self._reach(address)
                tried.add(address)
                if channel is None:
                    continue
                try:
                    answer = call(channel)
                except grpc.RpcError as error:
                    if (leader := dict(cast(Any, error).trailing_metadata() or ()).get(LEADER)) is None:
                        raise
                    candidates[:0], electing = filter(None, [leader]), True
                    continue
                self._addresses = list(dict.fromkeys((address, *getattr(answer, "controllers", self._addresses))))
                return answer

    def _reach(self, address: str) -> grpc.Channel | None:
        channel = self._channel(address)
        try:
            timeout_s = min(self._timeout or _REACH_S, _REACH_S) if len(self._addresses) > 1 else self._timeout
            health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=timeout_s)
        except grpc.RpcError:
            with self._lock:  # or gRPC's back-off would keep it from a controller that is back
                self._channels.pop(address, None)
            return None
        return channel

    def _channel(self, address: str) -> grpc.Channel:
        identity = self._credentials.identity(OPERATOR)
        with self._lock:
            if self._closed:
                raise ControllerLost("this Engine is closed. Make another.")
            if address in self._channels and self._channels[address][0] != identity:  # It has been rotated.
                self._spent.append(self._channels.pop(address)[1])
            if address not in self._channels:
                channel = grpc.secure_channel(*to_controller(address, identity, OPERATOR_OPTIONS))
                self._channels[address] = identity, channel
            return self._channels[address][1]

    def _lost(self) -> ControllerLost:
        return ControllerLost(
            f"the controller at {self._addresses[0]} does not answer. "
            "Check that the job still runs, and that the credentials are its own."
        )

    def _follow(self, call: Any) -> Iterator[News]:
        try:
            with self._explaining():
                for report in call:
                    yield from filter(None, vars(report).values())
        finally:
            call.cancel()

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as error:
            if error.code() in (grpc.StatusCode.FAILED_PRECONDITION, grpc.StatusCode.RESOURCE_EXHAUSTED):
                raise Refused(error.details()) from None
            if error.code() in (grpc.StatusCode.PERMISSION_DENIED, grpc.StatusCode.UNAUTHENTICATED):
                raise UsageError(error.details()) from None
            if error.code() is grpc.StatusCode.DEADLINE_EXCEEDED:
                raise TimeoutError(f"no result came within {self._timeout:g} s. The request stands.") from None
            raise self._lost() from None
