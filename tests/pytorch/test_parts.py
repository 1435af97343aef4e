import pytest
import torch
from torch import nn

from ttp.torch.parts import Module


class Caching(nn.Linear):
    def _load_from_state_dict(self, *arguments):
        super()._load_from_state_dict(*arguments)
        self.loaded = True


def hooked():
    layer = nn.Linear(2, 2)
    layer.register_load_state_dict_post_hook(lambda module, keys: setattr(module, "loaded", True))
    return layer


@pytest.mark.parametrize("layer", [Caching(2, 2), hooked()])
def test_a_modules_own_loading_code_runs_though_its_state_has_arrived_in_place(layer):
    part = Module(nn.Sequential(nn.BatchNorm1d(2), layer))
    part.load(part.state())
    assert layer.loaded


def test_state_that_is_in_place_counts_as_written_and_other_state_is_copied():
    model, other = (nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 2)) for _ in range(2))
    part, weight = Module(model), model[1].weight
    before = weight._version
    part.load(part.state())
    assert weight._version > before
    part.load(part.state() | {"1.weight": other[1].weight.detach()})
    assert torch.equal(weight, other[1].weight)


def test_an_empty_buffer_does_not_make_state_that_is_in_place_load_again():
    model = nn.Linear(2, 2)
    model.register_buffer("none_yet", torch.empty(0))
    part = Module(model)
    assert part._has_in_place(part.state())
