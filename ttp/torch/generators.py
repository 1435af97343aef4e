"""Finds random generators, and notes and restores their state."""

import contextlib
import ctypes
import functools
import itertools
import pickle
import random
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from ttp.torch import devices
from ttp.torch.packing import dumps, loads

KINDS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
States = dict[str, bytes]

_MAX_DEPTH = 6
_MAX_ITEMS = 64  # looked at in each list or dict, which may be a whole data set
_MAX_OBJECTS = 20_000


def get_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy()
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate()


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, torch.Generator):
        generator.set_state(torch.from_numpy(state))
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        generator.setstate(state)


def _mark(generator: Any) -> object:
    """Changes whenever the state does. Most generators stand still, and reading a twister's state is slow."""
    kind = type(generator)
    if kind is random.Random:
        return _fields(generator), generator.gauss_next
    if kind is np.random.RandomState and type(generator._bit_generator) is np.random.MT19937:
        return _fields(generator), _fields(generator._bit_generator)
    state = get_state(generator)
    return state.tobytes() if kind is torch.Generator else pickle.dumps(state, 5)


def _fields(value: object) -> bytes:
    """Those of an object that is written in C, without its reference count."""
    return ctypes.string_at(id(value) + object.__basicsize__, type(value).__basicsize__ - object.__basicsize__)


class Generators:
    """The global generators, the script's module-level ones, and those that can be reached from `roots`."""

    def __init__(self, roots: Mapping[str, object]) -> None:
        self._found: dict[str, Any] = {
            "torch": torch.default_generator,
            "numpy": np.random.mtrand._rand,
            "python": random._inst,
        }
        self._marks: dict[str, object] = {}
        self._noted: States = {}
        self._seen = {id(generator) for generator in self._found.values()}
        self._search_globals("__main__")
        for name, root in roots.items():
            self._search(name, root, _MAX_DEPTH)
        if torch.cuda.is_initialized() and (device := devices.own()):  # but not in a forked data loader
            self._found["cuda"] = torch.cuda.default_generators[device.index]

    def note(self) -> States:
        for name, generator in self._found.items():
            if self._marks.get(name) != (mark := _mark(generator)):
                self._marks[name], self._noted[name] = mark, dumps(get_state(generator))
        return dict(self._noted)

    def restore(self, states: States) -> None:
        for name in states.keys() & self._found.keys():
            set_state(self._found[name], loads(states[name]))

    @contextlib.contextmanager
    def preserved(self) -> Iterator[None]:
        states = self.note()
        try:
            yield
        finally:
            self.restore(states)

    def _first_sight(self, value: object) -> bool:
        first = id(value) not in self._seen and len(self._seen) < _MAX_OBJECTS
        self._seen.add(id(value))
        return first

    def _search_globals(self, name: str) -> None:
        module = sys.modules.get(name)
        if module and self._first_sight(module):
            for key, value in list(vars(module).items()):
                if issubclass(type(value), KINDS):
                    self._search(f"{name}.{key}", value, 0)

    def _search(self, path: str, value: Any, depth: int) -> None:
        kind = type(value)
        if issubclass(kind, KINDS):
            if self._first_sight(value) and kind is not random.SystemRandom:
                self._found[path] = value
        elif depth and not issubclass(kind, _LEAVES) and self._first_sight(value):
            self._search_globals(value.__module__ if kind is types.FunctionType else kind.__module__)
            for key, item in _parts(value):
                self._search(f"{path}.{key}", item, depth - 1)


_LEAVES = (str, bytes, int, float, types.NoneType, type, types.ModuleType, torch.Tensor, np.ndarray, np.generic)


def _parts(value: Any) -> list[tuple[object, object]]:
    if isinstance(value, dict):
        return list(itertools.islice(value.items(), _MAX_ITEMS))
    if isinstance(value, list | tuple):
        return list(enumerate(value[:_MAX_ITEMS]))
    if isinstance(value, torch.nn.Module):
        members = ((f"{name}.{key}", item) for name, part in value.named_modules() for key, item in vars(part).items())
        return [(path, item) for path, item in members if issubclass(type(item), KINDS)]
    if isinstance(value, types.FunctionType):
        with contextlib.suppress(ValueError):  # an empty cell
            return [(index, cell.cell_contents) for index, cell in enumerate(value.__closure__ or ())]
    if isinstance(value, types.MethodType):
        return [("self", value.__self__)]
    if isinstance(value, functools.partial):
        return [("function", value.func), ("args", value.args), ("keywords", value.keywords)]
    return list(getattr(value, "__dict__", {}).items())
