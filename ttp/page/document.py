"""Fills the page's template."""

import base64
import datetime
import functools
import hashlib
from importlib import resources

import jinja2
from markupsafe import Markup

from ttp.core.overview import DETAILED, Overview
from ttp.core.words import name_duration, name_ranks
from ttp.page import figures


def render(overview: Overview | None, *, live: bool, leader: str = "") -> bytes:
    """With no overview, it says who leads."""
    return _template().render(job=overview, live=live, leader=leader).encode(errors="backslashreplace")


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"duration": name_duration, "ranks": name_ranks, "moment": _moment}
    style, script = (resources.files(__package__).joinpath(name).read_text() for name in ("page.css", "page.js"))
    names = {
        "style": Markup(style),
        "script": Markup(script),
        "script_hash": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        "figures": figures,
        "detailed": DETAILED,
    }
    return environment.get_template("page.html", globals=names)


def _moment(seconds: float) -> str:
    return f"{datetime.datetime.fromtimestamp(seconds).astimezone():%F %T %Z}"
