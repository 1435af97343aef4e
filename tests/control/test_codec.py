import contextlib
import dataclasses
import types
import typing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ttp.core import messages
from ttp.core.replicas import declare, layout_of
from ttp.errors import UsageError
from ttp.wire import control_pb2, engine
from ttp.wire.codec import Envelope, Malformed, decode, encode, frame, unframe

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


def mutants(valid):
    """Valid bytes with some overwritten, cut off or repeated."""
    edits = st.lists(st.tuples(st.integers(0, 400), st.integers(0, 3), st.binary(max_size=3)), max_size=3)

    def edit(data, changes):
        for place, length, new in changes:
            place %= len(data) + 1
            data = data[:place] + new + data[place + length :]
        return data

    return st.binary(max_size=40) | st.builds(edit, valid, edits)


ENVELOPES = st.one_of(*map(values, BODIES)).map(lambda body: encode(Envelope(body, 1)))


@settings(max_examples=300)
@given(mutants(ENVELOPES))
def test_any_bytes_are_an_envelope_or_malformed(data):
    with contextlib.suppress(Malformed):
        body = decode(data).body
        assert body is None or encode(Envelope(body)) == encode(decode(encode(Envelope(body))))


@given(mutants(st.lists(st.binary(max_size=9), max_size=4).map(lambda each: frame(each, range(len(each)), [7]))))
def test_any_bytes_are_a_frame_or_malformed(data):
    with contextlib.suppress(Malformed):
        letters, alive = unframe(data)
        assert all(isinstance(envelope, bytes) and lane >= 0 for lane, envelope in letters)
        assert all(lane >= 0 for lane in alive)


@pytest.mark.parametrize("kind", engine.METHODS)
@settings(max_examples=20)
@given(data=st.data())
def test_any_bytes_are_a_request_or_malformed(kind, data):
    request, read = data.draw(values(kind)), engine.METHODS[kind].read_request
    assert read(engine.write(request)) == request
    with contextlib.suppress(Malformed):
        assert isinstance(read(data.draw(mutants(st.just(engine.write(request))))), kind)


@given(st.sets(st.integers(0, 39), min_size=1))
def test_a_group_is_declared_whole(ranks):
    rest = set(range(40)) - ranks
    groups = {rank: messages.ReplicaGroup(tuple(side), len(side)) for side in (ranks, rest) for rank in side}
    layout = layout_of([[declare(groups[rank])] for rank in range(40)])
    assert {shards.holders for shards in layout} == {(tuple(sorted(side)),) for side in (ranks, rest) if side}


def test_a_declaration_does_not_grow_with_the_job_and_cannot_outgrow_it():
    assert declare(messages.ReplicaGroup(range(3, 131_072, 8), 2)).spans == (3, 131_068, 8)
    with pytest.raises(UsageError, match="larger than the job"):
        layout_of([[messages.Declaration((0, 2**31 - 1, 1), 1)]])
