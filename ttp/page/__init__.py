"""The status page: one HTML file with nothing outside it."""

from ttp.page.document import render

__all__ = ["render"]
