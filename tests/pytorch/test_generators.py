import random

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from ttp.torch.generators import Generators, get_state, set_state
from ttp.torch.packing import dumps

# A normal draw makes two values, and the second is handed out without a turn of the generator.
DRAWS = {
    "python": (random.Random, [lambda g: g.random(), lambda g: g.gauss()]),
    "numpy": (np.random.RandomState, [lambda g: g.rand(), lambda g: g.randn()]),
    "pcg": (lambda seed: np.random.RandomState(np.random.PCG64(seed)), [lambda g: g.rand(), lambda g: g.randn()]),
    "new": (np.random.default_rng, [lambda g: g.random(dtype=np.float32), lambda g: g.normal()]),
    "torch": (lambda seed: torch.Generator().manual_seed(seed), [lambda g: torch.randn(1, generator=g)] * 2),
}


@given(st.sampled_from(sorted(DRAWS)), st.lists(st.sampled_from([0, 1, 1, "keep", "back", "note"]), max_size=12))
def test_a_note_has_the_present_state_whatever_came_before(kind, moves):
    make, draws = DRAWS[kind]
    generator = make(1)
    generators, kept = Generators({"own": generator}), get_state(generator)
    for move in ["note", *moves, "note"]:
        if move == "note":
            assert generators.note()["own"] == dumps(get_state(generator))
        elif move == "keep":
            kept = get_state(generator)
        elif move == "back":
            set_state(generator, kept)
        else:
            draws[move](generator)


def test_a_waiting_normal_value_is_noted_when_it_goes_and_when_it_is_back():
    generator = np.random.RandomState(1)
    generators = Generators({"own": generator})
    generator.randn()
    kept, waiting = get_state(generator), generators.note()
    generator.randn()
    assert generators.note() != waiting
    set_state(generator, kept)
    assert generators.note() == waiting
