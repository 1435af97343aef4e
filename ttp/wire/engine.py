"""The methods of proto/ttp/wire/engine.proto, with the core's dataclasses for their messages."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ttp.core import requests
from ttp.wire import engine_pb2
from ttp.wire.codec import parse, plain, reader

_DESCRIPTOR: Any = engine_pb2.DESCRIPTOR.services_by_name["Engine"]
SERVICE: str = _DESCRIPTOR.full_name


@dataclass(frozen=True)
class Method:
    name: str
    read_request: Callable[[bytes], Any]
    read_answer: Callable[[bytes], Any]

    @property
    def path(self) -> str:
        return f"/{SERVICE}/{self.name}"


def write(message: object) -> bytes:
    data: bytes = getattr(engine_pb2, type(message).__name__)(**plain(message)).SerializeToString()
    return data


def _read(name: str, data: bytes) -> Any:
    return reader(getattr(requests, name))(parse(getattr(engine_pb2, name), data))


# By the class of their request.
METHODS: dict[type, Method] = {
    getattr(requests, method.input_type.name): Method(
        method.name, functools.partial(_read, method.input_type.name), functools.partial(_read, method.output_type.name)
    )
    for method in _DESCRIPTOR.methods
}
