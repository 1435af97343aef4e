import dataclasses
import types
import typing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ttp.core import messages
from ttp.wire import control_pb2
from ttp.wire.codec import Envelope, decode, encode

CLASSES = [value for value in vars(messages).values() if dataclasses.is_dataclass(value)]
CLASSES.remove(messages.ReplicaGroup)  # It travels as a Declaration.
BODIES = [getattr(messages, field.message_type.name) for field in control_pb2.Envelope.DESCRIPTOR.oneofs[0].fields]


def values(hint):
    if isinstance(hint, types.UnionType):
        return st.none() | values(typing.get_args(hint)[0])
    if typing.get_origin(hint) is tuple:
        return st.lists(values(typing.get_args(hint)[0]), max_size=3).map(tuple)
    if dataclasses.is_dataclass(hint):
        return st.builds(hint, **{name: values(item) for name, item in typing.get_type_hints(hint).items()})
    return {int: st.integers(0, 2**31 - 1), float: st.floats(0, 1e9)}.get(hint, st.from_type(hint))


@pytest.mark.parametrize("kind", CLASSES)
def test_the_proto_file_has_the_fields_of_each_dataclass(kind):
    declared = getattr(control_pb2, kind.__name__).DESCRIPTOR.fields
    assert [field.name for field in declared] == [field.name for field in dataclasses.fields(kind)]


@pytest.mark.parametrize("kind", BODIES)
@settings(max_examples=15)
@given(data=st.data())
def test_messages_survive_the_wire(kind, data):
    envelope = Envelope(data.draw(values(kind)), term=1, generation=2, incarnation=3)
    assert decode(encode(envelope)) == envelope


def test_text_that_is_not_unicode_is_still_sent():
    assert decode(encode(Envelope(messages.Notice("bad \udcff name")))).body.text == "bad \\udcff name"
