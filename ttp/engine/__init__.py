"""Steers a job from outside. It is for cluster managers, and the operator's commands use it too."""

from ttp.core.incident import IncidentReport
from ttp.core.messages import Notice
from ttp.core.requests import JobStatus, Offer, RankFault, RankStatus, Registered, Result, StopComplete
from ttp.engine.client import Engine

__all__ = [
    "Engine",
    "IncidentReport",
    "JobStatus",
    "Notice",
    "Offer",
    "RankFault",
    "RankStatus",
    "Registered",
    "Result",
    "StopComplete",
]
