"""Converts between the core's dataclasses and the protobuf messages of the same names."""

import dataclasses
import functools
import operator
import types
import typing
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError

from ttp.core import messages
from ttp.wire import control_pb2

_SCALARS = (int, float, str, bytes, bool)
_ONEOF: Any = control_pb2.Envelope.DESCRIPTOR.oneofs_by_name["body"]
_BODIES = {field.message_type.name: field.name for field in _ONEOF.fields}
_CLASSES = {field: getattr(messages, name) for name, field in _BODIES.items()}


class Malformed(ValueError):
    pass


class Envelope(NamedTuple):
    body: object
    term: int = 0
    generation: int = 0
    incarnation: int = 0
    lane: int = 0


def encode(envelope: Envelope) -> bytes:
    return encode_body(*envelope[:3]) + encode_address(*envelope[3:])


def encode_body(body: object, term: int, generation: int) -> bytes:
    """With `encode_address` after it, this is an envelope. So an order for many ranks is encoded once."""
    field = {_BODIES[type(body).__name__]: plain(body)}
    return control_pb2.Envelope(term=term, generation=generation, **field).SerializeToString()


def encode_address(incarnation: int, lane: int) -> bytes:
    return control_pb2.Envelope(incarnation=incarnation, lane=lane).SerializeToString()


def decode(data: bytes) -> Envelope:
    """An envelope of a kind that this version does not know has no body."""
    message = parse(control_pb2.Envelope, data)
    field = message.WhichOneof("body")
    try:
        body = reader(_CLASSES[field])(getattr(message, field)) if field else None
    except ValueError as error:
        raise Malformed(str(error)) from None
    return Envelope(body, message.term, message.generation, message.incarnation, message.lane)


def lane_of(data: bytes) -> tuple[int, bool]:
    """And whether the envelope closes it."""
    message = parse(control_pb2.Envelope, data)
    return message.lane, message.HasField("closed")


def frame(envelopes: Iterable[bytes], alive: Iterable[int] = ()) -> bytes:
    return control_pb2.Frame(envelopes=envelopes, alive=alive).SerializeToString()


def unframe(data: bytes) -> tuple[Sequence[bytes], Sequence[int]]:
    message = parse(control_pb2.Frame, data)
    return message.envelopes, message.alive


def parse(kind: Any, data: bytes) -> Any:
    try:
        return kind.FromString(data)
    except DecodeError as error:
        raise Malformed(str(error)) from None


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
        return tuple if item in _SCALARS else lambda values: tuple(map(item, values))
    if not dataclasses.is_dataclass(annotation):
        return typing.cast(Callable[[Any], Any], typing.get_origin(annotation) or annotation)
    hints = typing.get_type_hints(annotation)
    fields = []  # those that take more than a look-up
    for place, (name, hint) in enumerate(hints.items()):
        optional = isinstance(hint, types.UnionType)
        if optional or hint not in _SCALARS:
            fields.append((place, name * optional, reader(typing.get_args(hint)[0] if optional else hint)))
    build = typing.cast(Callable[..., Any], annotation)
    if not hints:
        return lambda message: build()
    look_up = operator.attrgetter(*hints, "DESCRIPTOR")  # so that one field gives a tuple too

    def read_message(message: Any) -> Any:
        *values, _ = look_up(message)
        for place, optional, read in fields:
            values[place] = None if optional and not message.HasField(optional) else read(values[place])
        return build(*values)

    return read_message
