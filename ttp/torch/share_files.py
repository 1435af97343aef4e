"""One share on disk, as a checkpoint in torch.distributed.checkpoint's format.

Plain PyTorch finds each protected object under its name. `ttp-structure` holds what that flat form loses, such as
types of keys and containers, and the places of a DTensor's parts.
"""

import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

# `torch.save` would import it on the writer's thread. A loader's worker that was forked just then would inherit the
# module's lock, and hang in `torch.load`.
import torch.utils.serialization

from ttp.errors import TtpError
from ttp.torch.dtensors import Place
from ttp.torch.packing import Packed, Spec, allocate, checksum, dumps, loads, unpack
from ttp.torch.shares import Legend, Share

_STRUCTURE = "ttp-structure"

Piece = tuple[tuple[int, ...], tuple[int, ...], int]  # the whole tensor's shape, the offset in it, and a checksum


@dataclass(frozen=True)
class Structure:
    legend: Legend
    objects: dict[str, tuple[bytes, list[tuple[str, Spec]]]]  # the blob, and each tensor's key
    sharded: list[str]  # the objects that hold DTensors
    pieces: dict[str, Piece]  # by key; none in a job's only share
    groups: dict[str, list[Any]]  # the members of each optimizer's group, by key

    @classmethod
    def read(cls, folder: Path) -> "Structure":
        fields = loads((folder / _STRUCTURE).read_bytes())
        return cls(**fields | {"legend": Legend(**fields["legend"])})


def write(folder: Path, share: Share, legend: Legend, step: int) -> None:
    places: dict[int, Place] = {}
    sharded = set()
    plain: dict[str, Any] = {"ttp": {"step": step}}
    for name, packed in share.packs.items():

        def note_place(own: torch.Tensor, place: Place, name: str = name) -> torch.Tensor:
            places[id(own)] = place
            sharded.add(name)
            return own

        if name.isidentifier():  # or it is ttp's own
            state = unpack(packed, note_place)
            _refuse_nan(name, state, legend.trained.get(name, ()))
            plain[name] = _keyed_by_name(state, legend.optimizers[name][1]) if name in legend.optimizers else state
    tensors = dict(_reachable(plain, ""))
    keys = {id(tensor): key for key, tensor in tensors.items()}
    objects = {}
    for name, packed in share.packs.items():
        for index, tensor in enumerate(packed.large):
            if id(tensor) not in keys:
                plain["ttp"][f"{name}-{index}"] = tensor
                keys[id(tensor)] = f"ttp.{name}-{index}"
        objects[name] = (packed.blob, list(zip((keys[id(each)] for each in packed.large), packed.specs(), strict=True)))
    pieces = {} if legend.whole else {key: _piece(each, places.get(id(each))) for key, each in tensors.items()}
    groups = {
        f"{name}.param_groups.{number}.params": group["params"]
        for name in legend.optimizers.keys() & plain.keys()
        for number, group in enumerate(plain[name].get("param_groups", ()))
        if "params" in group
    }
    save_plain(folder, plain)
    structure = Structure(legend, objects, sorted(sharded), pieces, groups)
    (folder / _STRUCTURE).write_bytes(dumps(vars(structure) | {"legend": vars(legend)}))


def read(folder: Path, structure: Structure, names: Collection[str]) -> Share:
    objects = {name: each for name, each in structure.objects.items() if name in names}
    tensors = {key: allocate(spec) for _, entries in objects.values() for key, spec in entries}
    load_plain(folder, tensors)
    return Share(
        {name: Packed(blob, [tensors[key] for key, _ in entries]) for name, (blob, entries) in objects.items()}
    )


def save_plain(folder: Path, state: dict[str, Any]) -> None:
    _in_this_process(dcp.save, state, storage_writer=dcp.FileSystemWriter(folder))


def load_plain(folder: Path, state: dict[str, Any]) -> None:
    _in_this_process(dcp.load, state, storage_reader=dcp.FileSystemReader(folder))


def _in_this_process(operation: Callable[..., object], state: dict[str, Any], **storage: object) -> None:
    # `catch_warnings` would undo the training thread's filters.
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    try:
        operation(state, no_dist=True, **storage)
    except dcp.CheckpointException as failure:  # which is not an `Exception`
        raise next(iter(failure.failures.values()))[0] from None


def _refuse_nan(name: str, state: Any, trained: Collection[str]) -> None:
    """Such a checkpoint would be the one to resume from, and would push out the good ones."""
    for key in trained:
        value = state.get(key)
        if isinstance(value, torch.Tensor) and value.sum().isnan() and value.isnan().any():
            raise TtpError(f"{name}.{key} holds NaN, so the state is not worth saving")


def _piece(tensor: torch.Tensor, place: Place | None) -> Piece:
    shape, offset = (place.shape, place.offset) if place else (tuple(tensor.shape), (0,) * tensor.dim())
    return shape, offset, checksum([tensor])


def _keyed_by_name(state: Any, names: Sequence[str]) -> Any:
    """The form that torch.distributed.checkpoint.state_dict.get_state_dict gives."""
    if "" in names or len(set(names)) < len(names) or not {"state"} <= state.keys() <= {"state", "param_groups"}:
        return state
    keyed: dict[str, Any] = {
        "state": {names[key] if isinstance(key, int) else key: value for key, value in state["state"].items()}
    }
    if "param_groups" in state:
        keyed["param_groups"] = [
            each | {"params": [names[i] for i in each["params"]]} for each in state["param_groups"]
        ]
    return keyed


def _reachable(value: Any, key: str) -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors that the format stores by themselves, with their flat keys."""
    if isinstance(value, torch.Tensor):
        yield key, value
    elif isinstance(value, Mapping | list):
        for name, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _reachable(item, f"{key}.{name}" if key else str(name))
