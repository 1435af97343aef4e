import collections
import os
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ttp.torch.packing import dumps, find_obstacle, loads, pack, unpack

scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary()
trees = st.recursive(
    scalars | st.dates() | st.sets(st.integers()),
    lambda inner: (
        st.lists(inner)
        | st.tuples(inner, inner)
        | st.dictionaries(st.text() | st.integers(), inner)
        | st.dictionaries(st.text(), inner).map(collections.OrderedDict)
    ),
    max_leaves=10,
)


@given(trees)
def test_plain_data_comes_back_equal(value):
    restored = loads(dumps(value))
    assert (restored, type(restored)) == (value, type(value))


@given(
    shape=st.lists(st.integers(0, 4), max_size=4),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.complex64]),
    small_bytes=st.sampled_from([-1, 16, 1 << 20]),
    data=st.data(),
)
def test_tensors_keep_their_values_type_and_memory_layout(shape, dtype, small_bytes, data):
    tensor = torch.randn(shape, generator=torch.Generator().manual_seed(0)).mul(9).to(dtype)
    tensor = tensor.permute(data.draw(st.permutations(range(len(shape)))))
    _, restored = unpack(pack([torch.ones(3, dtype=torch.uint8), tensor], small_bytes=small_bytes))
    assert restored.dtype == dtype
    assert torch.equal(restored, tensor)
    assert 0 in shape or 1 in shape or restored.stride() == tensor.stride()


def test_what_state_dicts_really_hold():
    value = {
        "milestones": collections.Counter([3, 3]),
        "lists": collections.defaultdict(list, a=[1]),
        "numpy": np.float32(1.5),
        "types": (torch.float16, torch.Size([2]), torch.device("cpu")),
    }
    assert repr(loads(dumps(value))) == repr(value)
    assert loads(dumps(torch.arange(10)[::3])).tolist() == [0, 3, 6, 9]
    assert loads(dumps(torch.eye(3).to_sparse())).to_dense().equal(torch.eye(3))


def test_an_obstacle_is_named_by_its_path():
    assert find_obstacle({"a": [0, {"b": object()}]}, "stats") == "stats['a'][1]['b'] is a builtins.object"


def test_a_peers_bytes_cannot_call_anything(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with pytest.raises(pickle.UnpicklingError, match="not plain data"):
        loads(bytes(8) + pickle.dumps(Payload()))
    assert not (tmp_path / "made").exists()
