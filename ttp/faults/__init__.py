"""Fault injection. It is off unless `ttp run --inject`, TTP_INJECT or `inject` asks for it."""

from ttp.faults.injector import inject

__all__ = ["inject"]
