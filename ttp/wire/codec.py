"""Converts between the core's dataclasses and the protobuf messages of the same names."""

import dataclasses
import functools
import types
import typing
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ttp.core import messages
from ttp.wire import control_pb2

_ONEOF: Any = control_pb2.Envelope.DESCRIPTOR.oneofs_by_name["body"]
_BODIES = {field.message_type.name: field.name for field in _ONEOF.fields}
_CLASSES = {field: getattr(messages, name) for name, field in _BODIES.items()}


@dataclass(frozen=True)
class Envelope:
    body: object
    term: int = 0
    generation: int = 0
    incarnation: int = 0


def encode(envelope: Envelope) -> bytes:
    body = {_BODIES[type(envelope.body).__name__]: plain(envelope.body)}
    message = control_pb2.Envelope(
        term=envelope.term, generation=envelope.generation, incarnation=envelope.incarnation, **body
    )
    return message.SerializeToString()


def decode(data: bytes) -> Envelope:
    """An envelope of a kind that this version does not know has no body."""
    message = control_pb2.Envelope.FromString(data)
    field = message.WhichOneof("body")
    body = reader(_CLASSES[field])(getattr(message, field)) if field else None
    return Envelope(body, message.term, message.generation, message.incarnation)


def plain(value: Any) -> Any:
    if isinstance(value, str):
        # File names in a traceback may hold surrogates, which protobuf refuses.
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, tuple) and value and not isinstance(value[0], int):
        return [plain(item) for item in value]
    if dataclasses.is_dataclass(value):
        return {name: plain(item) for name, item in vars(value).items()}
    return value


@functools.cache
def reader(annotation: Any) -> Callable[[Any], Any]:
    if typing.get_origin(annotation) is tuple:
        item = reader(typing.get_args(annotation)[0])
        return lambda values: tuple(map(item, values))
    if not dataclasses.is_dataclass(annotation):
        return typing.cast(Callable[[Any], Any], typing.get_origin(annotation) or annotation)
    fields = []
    for name, hint in typing.get_type_hints(annotation).items():
        optional = isinstance(hint, types.UnionType)
        fields.append((name, optional, reader(typing.get_args(hint)[0] if optional else hint)))
    build = typing.cast(Callable[..., Any], annotation)
    return lambda message: build(
        *(None if optional and not message.HasField(n) else read(getattr(message, n)) for n, optional, read in fields)
    )
