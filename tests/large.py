"""The real core, with many ranks that say only what a test tells them to."""

from ttp.core.events import FromRank
from ttp.core.machine import Job
from ttp.core.messages import Heartbeat, Hello, Lost, Ready, ReplicaGroup
from ttp.core.overview import survey
from ttp.core.policy import Policy
from ttp.core.replicas import declare


def large_overview(size, *, lost=(), incidents=()):
    """After ten seconds of training, with eight ranks on each node."""
    job, ready = Job(size, Policy()), Ready((declare(ReplicaGroup(range(size), size)),))
    for rank in range(size):
        job.handle(Hello(rank, size, f"gpu-{rank // 8:04d}"), 0)
        job.handle(FromRank(rank, 0, 0, ready), 0)
    for second in range(1, 11):
        job.handle(FromRank(0, 0, 0, Heartbeat(2 * second)), second)
    for rank in lost:
        job.handle(Lost(rank, 0, "was killed by SIGKILL"), 10)
    return survey(job, incidents, ("10.0.0.1:29400",), 1, 1.8e9)
