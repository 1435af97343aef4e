"""The client of the engine service."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Self, cast

import grpc

from ttp.core import requests
from ttp.core.incident import IncidentReport
from ttp.core.requests import JobStatus, News, Offer, RankFault, Result
from ttp.errors import ControllerLost, Refused, UsageError
from ttp.storage.run_dir import RunDir
from ttp.wire import engine
from ttp.wire.channel import OPERATOR_OPTIONS, Identity, split_address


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
        if directory is None and not (controller and credentials):
            raise UsageError("no job was named. Give its run directory, or its controller's address and credentials.")
        if not controller and directory:
            controller = directory.live_address()
        if not controller:
            raise ControllerLost(f"no job is running in {run_dir}. Check the run directory, or start the job.")
        split_address(controller)
        identity = Identity.load(Path(credentials or RunDir(Path(run_dir or "")).credentials), "processor")
        self._address, self._timeout = controller, timeout
        self._channel = grpc.secure_channel(controller, identity.for_client(), OPERATOR_OPTIONS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._channel.close()

    def status(self) -> JobStatus:
        return cast(JobStatus, self._call(requests.StatusRequest()))

    def incidents(self) -> list[IncidentReport]:
        return list(self._call(requests.IncidentsRequest()).incidents)

    def reports(self, *, manage: bool = False) -> Iterator[News]:
        """From now until the job ends. With `manage`, the controller waits for a `choose` after each `Offer`."""
        request = requests.WatchRequest(manage)
        method = engine.METHODS[type(request)]
        call: Any = self._channel.unary_stream(method.path, engine.write, method.read_answer)(request)
        with self._explaining():
            if not call.initial_metadata():  # It was refused.
                next(call, None)
        return self._follow(call)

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
        names = strategies.split(",") if isinstance(strategies, str) else strategies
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
        call: Any = self._channel.unary_unary(method.path, None, method.read_answer)
        with self._explaining():
            return call(data, timeout=self._timeout)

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
            if error.code() is grpc.StatusCode.FAILED_PRECONDITION:
                raise Refused(error.details()) from None
            if error.code() is grpc.StatusCode.DEADLINE_EXCEEDED:
                raise TimeoutError(f"no result came within {self._timeout:g} s. The request stands.") from None
            raise ControllerLost(
                f"the controller at {self._address} does not answer. "
                "Check that the job still runs, and that the credentials are its own."
            ) from None
