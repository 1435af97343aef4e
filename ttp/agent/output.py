"""Copies a worker's output to its rank's log and to the console."""

import contextlib
import datetime
import json
import os
import select
import threading
from collections.abc import Mapping
from pathlib import Path

_PATIENCE_S = 0.05  # for the rest of a line, so that ranks' lines do not mix


def json_line(**fields: object) -> str:
    return json.dumps({"time": datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds"), **fields})


class Pump(threading.Thread):
    """A thread for each stream, so that a console that is not being read never holds up a recovery."""

    def __init__(
        self, pipe: int, log: Path, console: int, prefix: str | None, labels: Mapping[str, object], heading: str = ""
    ) -> None:
        """With `labels`, each line goes to the console as JSON. The `heading` is for the log alone."""
        super().__init__(name="ttp-output", daemon=True)
        self._pipe, self._log, self._console = pipe, log, console
        self._prefix = None if prefix is None else prefix.encode()
        self._labels, self._heading, self._at_line_start = labels, heading, True

    def run(self) -> None:
        if self._heading:
            self._keep(f"{self._heading}\n".encode())
        waiting = select.poll()
        waiting.register(self._pipe, select.POLLIN)
        held = b""
        while True:
            if held and not waiting.poll(_PATIENCE_S * 1000):
                self._write(held)
                held = b""
            data = os.read(self._pipe, 1 << 16)
            if not data:
                break
            data = held + data
            end = len(data) if len(data) > 1 << 16 else max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
            self._write(data[:end])
            held = data[end:]
        self._write(held)
        os.close(self._pipe)

    def _keep(self, data: bytes) -> None:
        # Neither a full disk nor a closed console is a reason to stop training.
        with contextlib.suppress(OSError), self._log.open("ab") as log:
            log.write(data)

    def _write(self, data: bytes) -> None:
        if not data:
            return
        self._keep(data)
        if self._prefix is None:
            return
        if self._labels:
            lines = (line.decode(errors="backslashreplace") for line in data.splitlines())
            data = "".join(f"{json_line(**self._labels, message=line)}\n" for line in lines if line).encode()
        elif self._prefix:
            starts = self._prefix * self._at_line_start
            self._at_line_start = data.endswith(b"\n")
            data = starts + data[:-1].replace(b"\n", b"\n" + self._prefix) + data[-1:]
        with contextlib.suppress(OSError), open(self._console, "wb", closefd=False) as console:
            console.write(data)
