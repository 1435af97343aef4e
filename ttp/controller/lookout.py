"""Shows the job: as metrics, as a page, and as a record in the run directory."""

import asyncio
import concurrent.futures
import contextlib
import functools
import time
from collections.abc import Callable, Iterable, Iterator

from ttp.controller import metrics, web
from ttp.controller.settings import Settings
from ttp.core import overview
from ttp.core.council import address_of
from ttp.core.incident import IncidentReport
from ttp.core.seat import Seat
from ttp.storage import overviews
from ttp.storage.run_dir import RunDir
from ttp.wire.gate import Gate

_RECORD_S, _NEWS_S = 30, 2
_PATIENCE_S = 5
_SHARE = 0.05  # of the controller's time that onlookers can take


class Lookout:
    def __init__(self, seat: Seat, gate: Gate, run_dir: RunDir, heartbeats: Callable[[], int]) -> None:
        self.metrics_address = self.page_address = ""
        self._seat, self._gate, self._run_dir, self._heartbeats = seat, gate, run_dir, heartbeats
        self._loop = asyncio.get_running_loop()
        self._metrics = metrics.Metrics()
        self._history: list[IncidentReport] = []
        self._reading: metrics.Reading | None = None
        self._stale_s = 0.0
        self._writer = concurrent.futures.ThreadPoolExecutor(1)  # so that the last record is written last

    def on_incident(self, report: IncidentReport) -> None:
        self._metrics.record(report)
        overview.remember(self._history, report)

    def on_taking_over(self, history: Iterable[IncidentReport]) -> None:
        self._history = []
        for report in history:
            overview.remember(self._history, report)

    @contextlib.contextmanager
    def serve(self, settings: Settings, *, sharing: bool) -> Iterator[None]:
        routes = {"/metrics": self._scrape, "/healthz": self._health}
        serving = functools.partial(web.serving, sharing=sharing)
        with (
            serving(settings.metrics_listen, "metrics-listen", routes) as self.metrics_address,
            serving(settings.page_listen, "page-listen", {"/": self._page}, private=True) as self.page_address,
        ):
            recording = asyncio.create_task(self._keep_record())
            try:
                yield
            finally:
                recording.cancel()
                self._record()
                self._writer.shutdown()

    def _record(self) -> None:
        """A run that never trained leaves the last one's record. A full disk is reported by what matters more."""
        if (found := self._survey()) and found.summary:
            self._writer.submit(overviews.write, self._run_dir, found)

    async def _keep_record(self) -> None:
        recorded: object = None
        while True:
            await asyncio.sleep(_NEWS_S)
            tally = self._seat.job.state.tally if self._seat.job else None
            news = tally and (tally.began_s, tally.incidents, time.monotonic() // _RECORD_S)
            if news != recorded:
                recorded = news
                self._record()

    def _survey(self) -> overview.Overview | None:
        seat = self._seat
        return overview.survey(seat.job, self._history, seat.enlisted, seat.term, time.time()) if seat.job else None

    async def _read(self) -> metrics.Reading:
        if self._reading is None or time.monotonic() >= self._stale_s:
            began_s, leader = time.monotonic(), address_of(self._seat.council.leader)
            self._reading = metrics.Reading(self._survey(), self._heartbeats(), self._gate.expiries(), leader)
            self._stale_s = began_s + (time.monotonic() - began_s) / _SHARE
        return self._reading

    def _fetch(self) -> metrics.Reading:
        """The job's state is touched only on its own thread."""
        reading = self._read()
        try:
            return asyncio.run_coroutine_threadsafe(reading, self._loop).result(_PATIENCE_S)
        except (RuntimeError, concurrent.futures.CancelledError):  # The loop has closed.
            reading.close()
            raise TimeoutError from None

    def _scrape(self) -> tuple[str, bytes]:
        return metrics.CONTENT_TYPE, self._metrics.expose(self._fetch())

    def _health(self) -> tuple[str, bytes]:
        return "text/plain", b"leader\n" if self._fetch().overview else b"backup\n"

    def _page(self) -> tuple[str, bytes]:
        from ttp.page import render

        reading = self._fetch()
        return "text/html; charset=utf-8", render(reading.overview, live=True, leader=reading.leader)
