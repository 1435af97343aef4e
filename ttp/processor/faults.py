"""Describes an exception to the controller."""

import traceback

from ttp.core.messages import Fault

_MAX_SUMMARY = 200
_MAX_TRACEBACK = 64_000


def describe(error: BaseException, step: int) -> Fault:
    name = type(error).__name__
    details = traceback.TracebackException.from_exception(error)
    text = " ".join(str(details).split())
    if len(text) > _MAX_SUMMARY:
        text = text[: _MAX_SUMMARY - 3] + "..."
    location = f"{name} at {details.stack[-1].filename}:{details.stack[-1].lineno}" if details.stack else name
    frames = "" if isinstance(error, SystemExit) else "".join(details.format())[-_MAX_TRACEBACK:]
    return Fault(step, f"{name}: {text}" if text else name, frames, location)
