"""Does the harm. What needs a framework's tensors or connections is left to that framework's effects."""

import os
import resource
import signal
import threading
import time
from collections.abc import Callable, Mapping

import psutil

from ttp.errors import FaultKind, KnownFault, UsageError
from ttp.faults.spec import Injection

Effects = Mapping[str, Callable[[], object]]

_HEADROOM_BYTES = 4 << 30  # of address space, for the process's other threads
_ERRORS = {
    "exception": (FaultKind.OTHER, "an error"),
    "communication": (FaultKind.COMMUNICATION, "a broken connection"),
    "uce-intact": (FaultKind.STATE_INTACT, "an uncorrectable memory error outside the state"),
    "uce-lost": (FaultKind.STATE_LOST, "an uncorrectable memory error in the state"),
    "uce-corrupted": (FaultKind.STATE_CORRUPTED, "an uncorrectable memory error that may have spread"),
    "precision": (FaultKind.PRECISION, "a precision error"),
}


class InjectedFault(KnownFault):
    def __init__(self, kind: FaultKind, text: str) -> None:
        super().__init__(text)
        self.kind = kind


def cause(injection: Injection, effects: Effects) -> None:
    match injection.failure:
        case "exit":
            os._exit(1)
        case "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        case "freeze":
            os.kill(os.getpid(), signal.SIGSTOP)
        case "hang":
            threading.Event().wait()
        case "slow":
            time.sleep(injection.seconds)
        case "oom":
            _exhaust_memory()
        case failure if failure in _ERRORS:
            if failure in effects:
                effects[failure]()
            raise InjectedFault(*_ERRORS[failure])
        case failure if failure in effects:
            effects[failure]()
        case failure:
            raise UsageError(
                f"{failure} needs the model of a ttp.torch job. Inject it during training, or choose another."
            )


def _exhaust_memory() -> None:
    """A real failed allocation, under a cap on the address space so that the machine gives up nothing."""
    limits = resource.getrlimit(resource.RLIMIT_AS)
    cap = psutil.Process().memory_info().vms + _HEADROOM_BYTES
    resource.setrlimit(
        resource.RLIMIT_AS, (cap if limits[0] == resource.RLIM_INFINITY else min(cap, limits[0]), limits[1])
    )
    try:
        bytes(2 * cap)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
