"""Converts between the core's dataclasses and the protobuf messages of the same names."""

import dataclasses
import functools
import itertools
import types
import typing
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError

from ttp.core import messages
from ttp.wire import control_pb2

_SCALARS = (int, float, str, bytes, bool)
_REQUIRED = object()
_COMMON_BYTES = 512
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


class Frame(NamedTuple):
    letters: Iterable[tuple[int, bytes]]  # each a lane and an envelope
    alive: Sequence[int]


def encode(envelope: Envelope) -> bytes:
    body, term, generation, incarnation = envelope
    field = {_BODIES[type(body).__name__]: plain(body)}
    return control_pb2.Envelope(term=term, generation=generation, incarnation=incarnation, **field).SerializeToString()


def encode_incarnation(incarnation: int) -> bytes:
    """Added to the end of an envelope, it sets that field. So an order for many ranks is encoded once."""
    return control_pb2.Envelope(incarnation=incarnation).SerializeToString()


def decode(data: bytes) -> Envelope:
    """An envelope of a kind that this version does not know has no body."""
    return _decode_common(data) if len(data) < _COMMON_BYTES else _decode(data)


def _decode(data: bytes) -> Envelope:
    message = parse(control_pb2.Envelope, data)
    field = message.WhichOneof("body")
    try:
        body = reader(_CLASSES[field])(getattr(message, field)) if field else None
    except ValueError as error:
        raise Malformed(str(error)) from None
    return Envelope(body, message.term, message.generation, message.incarnation)


# In a recovery most ranks say the same.
_decode_common = functools.lru_cache(64)(_decode)


def kind_of(data: bytes) -> type | None:
    return _CLASSES.get(parse(control_pb2.Envelope, data).WhichOneof("body"))


def frame(envelopes: Iterable[bytes], lanes: Iterable[int] = (), alive: Iterable[int] = ()) -> bytes:
    return control_pb2.Frame(envelopes=envelopes, lanes=lanes, alive=alive).SerializeToString()


def unframe(data: bytes) -> Frame:
    message = parse(control_pb2.Frame, data)
    envelopes, lanes = message.envelopes[:], message.lanes[:]
    if lanes and len(lanes) != len(envelopes):
        raise Malformed("a frame needs one lane for each envelope")
    return Frame(zip(lanes or itertools.repeat(0), envelopes, strict=False), message.alive[:])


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
    unset: dict[str, Any] = {}
    readers: dict[str, Callable[[Any], Any]] = {}
    for name, hint in hints.items():
        optional = isinstance(hint, types.UnionType)
        if (kind := typing.get_args(hint)[0] if optional else hint) not in _SCALARS:
            readers[name] = reader(kind)
        unset[name] = None if optional else _empty(kind)
    required = [name for name, value in unset.items() if value is _REQUIRED]
    build = typing.cast(type, annotation)

    def read_message(message: Any) -> Any:
        # A frozen dataclass's own constructor would take most of the time.
        result: object = object.__new__(build)
        fields = result.__dict__
        fields.update(unset)
        for field, value in message.ListFields():
            name = field.name
            fields[name] = readers[name](value) if name in readers else value
        for name in required:
            if fields[name] is _REQUIRED:
                fields[name] = readers[name](getattr(message, name))
        return result

    return read_message


def _empty(kind: Any) -> object:
    if typing.get_origin(kind) is tuple:
        return ()
    return kind() if kind in _SCALARS else _REQUIRED
