"""Checkpoints in torch.distributed.checkpoint's format, with ttp's own additions beside them.

Plain PyTorch finds each protected object under its name. `ttp-structure` holds what that flat form loses, such as
types of keys and containers, and `private/` has each rank's private state.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

from ttp.errors import TtpError, UsageError
from ttp.torch import parts
from ttp.torch.packing import Packed, allocate, dumps, loads, pack, spec_of, unpack
from ttp.torch.protected import Protected

_STRUCTURE = "ttp-structure"


def save(directory: Path, states: Mapping[str, Any], protected: Protected, step: int) -> None:
    _refuse_nan(states, protected)
    packs = {name: pack(state, small_bytes=-1) for name, state in states.items()}
    plain: dict[str, Any] = {"ttp": {"step": step}}
    for name in packs.keys() & protected.named.keys():
        state, part = unpack(packs[name]), protected.named[name]
        plain[name] = _keyed_by_name(state, part, protected) if isinstance(part, parts.Optimizer) else state
    keys = {id(tensor): key for key, tensor in _reachable(plain, "")}
    structure = {}
    for name, packed in packs.items():
        for index, tensor in enumerate(packed.large):
            if id(tensor) not in keys:
                plain["ttp"][f"{name}-{index}"] = tensor
                keys[id(tensor)] = f"ttp.{name}-{index}"
        structure[name] = (
            packed.blob,
            [(keys[id(tensor)], spec_of(tensor)) for tensor in packed.large],
            _kind(protected, name),
        )
    (directory / _STRUCTURE).write_bytes(dumps(structure))
    try:
        _in_this_process(dcp.save, plain, directory)
    except dcp.CheckpointException as failure:
        raise _cause(failure) from None


def read_private(directory: Path, ranks: Iterable[int]) -> tuple[dict[int, bytes], bytes]:
    """The notes of those of the ranks that have one, and that of some rank."""
    notes = {rank: path.read_bytes() for rank in ranks if (path := _private_path(directory, rank)).exists()}
    return notes, next(iter(notes.values()), None) or min(_private_path(directory, 0).parent.iterdir()).read_bytes()


def save_private(directory: Path, rank: int, note: bytes) -> None:
    path = _private_path(directory, rank)
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(note)


def load_replicated(directory: Path, protected: Protected) -> None:
    structure = loads((directory / _STRUCTURE).read_bytes())
    remedy = "Resume with the script that saved it, or give another --run-dir to start afresh."
    if structure.keys() != protected.replicated.keys():
        saved = ", ".join(name for name in structure if not name.startswith("ttp-"))
        raise UsageError(f"{directory} holds {saved}, which is not what this script protects. {remedy}")
    for name, (_, _, kind) in structure.items():
        if kind != _kind(protected, name):
            raise UsageError(
                f"{directory} has {name} as {kind or 'no optimizer'}, which this script does not. {remedy}"
            )
    tensors = {key: allocate(spec) for _, entries, _ in structure.values() for key, spec in entries}
    try:
        _in_this_process(dcp.load, tensors, directory)
    except dcp.CheckpointException as failure:
        raise UsageError(f"{directory} cannot be read: {_cause(failure)}. Move it away to use an older one.") from None
    states = {
        n: unpack(Packed(blob, [tensors[key] for key, _ in entries])) for n, (blob, entries, _) in structure.items()
    }
    try:
        protected.load_states(states)
    except (RuntimeError, ValueError, KeyError) as error:
        raise UsageError(f"{directory} does not fit this script. {remedy} ({error})") from None


def _refuse_nan(states: Mapping[str, Any], protected: Protected) -> None:
    """Such a checkpoint would be the one to resume from, and would push out the good ones."""
    for name in states.keys() & protected.models.keys():
        for key in protected.trained_names[name] & states[name].keys():
            value = states[name][key]
            if isinstance(value, torch.Tensor) and value.sum().isnan() and value.isnan().any():
                raise TtpError(f"{name}.{key} holds NaN, so the state is not worth saving")


def _kind(protected: Protected, name: str) -> str:
    """An optimizer would load another kind's state without complaint."""
    part = protected.replicated[name]
    return type(part.target).__name__ if isinstance(part, parts.Optimizer) else ""


def _private_path(directory: Path, rank: int) -> Path:
    return directory / "private" / f"rank-{rank}"


def _in_this_process(operation: Callable[..., object], state: dict[str, Any], directory: Path) -> None:
    # `catch_warnings` would undo the training thread's filters.
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    operation(state, checkpoint_id=directory, no_dist=True)


def _cause(failure: Any) -> Exception:
    """torch wraps errors in one that is not an `Exception`."""
    error: Exception = next(iter(failure.failures.values()))[0]
    return error


def _keyed_by_name(state: Any, optimizer: parts.Optimizer, protected: Protected) -> Any:
    """The form that torch.distributed.checkpoint.state_dict.get_state_dict gives."""
    names = [protected.parameter_names.get(id(parameter), "") for parameter in optimizer.numbered]
    if "" in names or len(set(names)) < len(names) or state.keys() != {"state", "param_groups"}:
        return state
    return {
        "state": {names[key] if isinstance(key, int) else key: value for key, value in state["state"].items()},
        "param_groups": [{**group, "params": [names[i] for i in group["params"]]} for group in state["param_groups"]],
    }


def _reachable(value: Any, key: str) -> Iterator[tuple[str, torch.Tensor]]:
    """Tensors that can be reached through mappings alone, with their flat keys."""
    if isinstance(value, torch.Tensor):
        yield key, value
    elif isinstance(value, Mapping):
        for name, item in value.items():
            yield from _reachable(item, f"{key}.{name}" if key else name)
