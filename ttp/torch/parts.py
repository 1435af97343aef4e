"""How each kind of protected object gives up and takes back its state."""

import collections
import math
from collections.abc import Collection, MutableMapping, MutableSequence, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from torch.utils.data import DataLoader

from ttp.errors import UsageError
from ttp.torch import generators
from ttp.torch.dtensors import local
from ttp.torch.packing import extent


class Part:
    """Anything with a state dict."""

    open_ended = True  # the script may feed it anything, such as the result of a collective
    may_differ = False  # between replicas, as timings do, though one rank's will do for all

    def __init__(self, target: Any) -> None:
        self.target = target

    def state(self) -> Any:
        return self.target.state_dict()

    def load(self, state: Any) -> None:
        self.target.load_state_dict(state)

    def light_state(self) -> Any:
        """All that may change without an optimizer's update."""
        return self.state()

    def load_light(self, state: Any) -> None:
        self.load(state)

    def is_suspect(self) -> bool:
        """Whether the NaN that stood in for a lost result may have had an effect on it."""
        return self.open_ended

    def state_with(self, light: Any) -> Any:
        """The whole state as it was when `light` was taken."""
        return light


class Closed(Part):
    open_ended = False


class Scaler(Closed):
    def load(self, state: Any) -> None:
        self.target.load_state_dict(state)
        if self.target.is_enabled():
            self.target._per_optimizer_states.clear()  # or it would refuse to unscale in the repeated step


class Module(Closed):
    def __init__(self, target: torch.nn.Module) -> None:
        # Without wrappers, the keys are those of the plain model.
        while isinstance(target, DistributedDataParallel) or "_orig_mod" in target._modules:
            target = target.get_submodule("_orig_mod" if "_orig_mod" in target._modules else "module")
        super().__init__(target)
        self._left_out: set[str] = set()

    def parameters_by_key(self) -> dict[str, torch.Tensor]:
        """Wrappers and hooks may give them other keys than their names."""
        by_address = {_address(parameter): parameter for parameter in self.target.parameters()}
        tensors = {key: value for key, value in self.state().items() if isinstance(value, torch.Tensor)}
        return {key: by_address[at] for key, value in tensors.items() if (at := _address(value)) and at in by_address}

    def leave_out(self, parameters: Collection[int]) -> None:
        """By id. They are no part of its state from now on."""
        if parameters:
            self._left_out |= {key for key, each in self.parameters_by_key().items() if id(each) in parameters}

    def state(self) -> Any:
        state = super().state()
        for key in self._left_out:
            del state[key]
        return state

    def load(self, state: Any) -> None:
        if self._left_out or not hasattr(state, "_metadata"):  # Modules take state without it for an old version's.
            given, state = state, super().state()
            for key in state.keys() - given.keys() - self._left_out:
                del state[key]
            state.update(given)
        if self._has_in_place(state):
            torch.autograd.graph.increment_version([each for each in state.values() if not each.is_inference()])
        else:
            super().load(state)

    def _has_in_place(self, state: Any) -> bool:
        """As after a transfer. Loading would change nothing, in a time that grows with the square of the layers."""
        if not all(map(_loads_plainly, self.target.modules())):
            return False
        own = self.target.state_dict()
        return own.keys() == state.keys() and all(_is_same(each, state[key]) for key, each in own.items())

    def light_state(self) -> None:
        return None

    def load_light(self, state: None) -> None:
        pass

    def state_with(self, light: None) -> Any:
        return self.state()


def _loads_plainly(module: torch.nn.Module) -> bool:
    methods = (module.state_dict, module._save_to_state_dict, module.load_state_dict, module._load_from_state_dict)
    hooks = module._state_dict_hooks or module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks
    stock = all(getattr(method, "__module__", "").startswith("torch.nn.modules.") for method in methods)
    return stock and not hooks and type(module).set_extra_state is torch.nn.Module.set_extra_state


def _is_same(own: object, given: object) -> bool:
    if type(own) is not torch.Tensor or type(given) is not torch.Tensor or own.layout is not torch.strided:
        return False
    return given.layout is torch.strided and extent(own) == extent(given)


def _address(tensor: torch.Tensor) -> int:
    own = local(tensor)
    return own.data_ptr() if own.layout is torch.strided and own.numel() else 0


class Optimizer(Closed):
    # As of the last `state`. For a checkpoint's writer, which must not read the groups while a step changes them.
    numbered: Sequence[torch.Tensor] = ()

    def state(self) -> Any:
        self.numbered = self.parameters()
        return super().state()

    def parameters(self) -> list[torch.Tensor]:
        return [parameter for group in self.target.param_groups for parameter in group["params"]]

    @property
    def inner(self) -> Any:
        """The optimizer that does this rank's updates."""
        return self.target

    @property
    def kind(self) -> str:
        return type(self.inner).__name__

    def keep_groups(self, count: int) -> None:
        del self.target.param_groups[count:]

    def own_parameters(self) -> list[torch.Tensor]:
        return [parameter for group in self.inner.param_groups for parameter in group["params"]]

    def load(self, state: Any) -> None:
        self.target.load_state_dict(state)
        # Loading casts to the parameter's type, which would round a full-precision state of a half-precision model.
        for index, parameter in enumerate(self.parameters()):
            for key, value in state.get("state", {}).get(index, {}).items():
                if isinstance(value, torch.Tensor) and self.target.state[parameter][key].dtype != value.dtype:
                    self.target.state[parameter][key] = value.to(parameter.device)

    def light_state(self) -> Any:
        return [{key: value for key, value in group.items() if key != "params"} for group in self.target.param_groups]

    def load_light(self, state: Any) -> None:
        for group, settings in zip(self.target.param_groups, state, strict=True):
            group.update(settings)

    def is_suspect(self) -> bool:
        settings = (value for group in self.target.param_groups for value in group.values())
        return any(isinstance(value, float | torch.Tensor) and math.isnan(value) for value in settings)

    def state_with(self, light: Any) -> Any:
        self.load_light(light)
        return self.state()


class Value(Part):
    """A dict, list, tensor or array, restored in place because the script holds references to it."""

    def state(self) -> Any:
        return self.target

    def load(self, state: Any) -> None:
        if isinstance(self.target, torch.Tensor):
            self.target.detach().copy_(state)
        elif isinstance(self.target, np.ndarray):
            self.target[...] = state
        else:
            _merge(self.target, state)


def _merge(old: Any, new: Any) -> Any:
    if isinstance(old, torch.nn.Parameter) and isinstance(new, torch.Tensor) and old.shape == new.shape:
        old.detach().copy_(new)
    elif isinstance(old, MutableMapping) and type(old) is type(new):
        merged = {key: _merge(old.get(key), value) for key, value in new.items()}
        old.clear()
        for key, value in merged.items():
            old[key] = value
    elif isinstance(old, MutableSequence | set) and type(old) is type(new):
        old.clear()
        old.update(new) if isinstance(old, set) else old.extend(new)
    else:
        return new
    return old


class Generator(Closed):
    def state(self) -> Any:
        return generators.get_state(self.target)

    def load(self, state: Any) -> None:
        generators.set_state(self.target, state)


class Parameters(Closed):
    """What state dicts leave out: which are frozen, which have a gradient, and the optimizer's group of each."""

    def __init__(self, parameters: Sequence[torch.Tensor], optimizers: Sequence[Optimizer]) -> None:
        super().__init__(parameters)
        self._optimizers = optimizers
        self._numbers = {id(parameter): number for number, parameter in enumerate(parameters)}

    def state(self) -> dict[str, Any]:
        return {
            # Optimizers treat no gradient and a zero one differently.
            "flags": bytes(p.requires_grad + 2 * (p.grad is not None) for p in self.target),
            "groups": [
                [[self._numbers.get(id(p)) for p in group["params"]] for group in optimizer.target.param_groups]
                for optimizer in self._optimizers
            ],
        }

    def load(self, state: dict[str, Any]) -> None:
        for parameter, flags in zip(self.target, state["flags"], strict=True):
            parameter.requires_grad_(bool(flags & 1))
            if not flags & 2:
                parameter.grad = None
            elif parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            else:
                local(parameter.grad).detach().zero_()
        for optimizer, groups in zip(self._optimizers, state["groups"], strict=True):
            optimizer.keep_groups(len(groups))
            for numbers in groups[len(optimizer.target.param_groups) :]:
                optimizer.target.add_param_group({"params": [self.target[number] for number in numbers]})


def part_for(name: str, target: object) -> Part:
    if isinstance(target, Part):
        return target
    if isinstance(target, DataLoader):
        raise UsageError(f"{name} is a data loader. Pass it as job.steps(..., data={name}), which keeps its position.")
    if isinstance(target, torch.nn.Module):
        return Module(target)
    if isinstance(target, torch.optim.Optimizer):
        return Optimizer(target)
    if isinstance(target, torch.amp.GradScaler):
        return Scaler(target)
    if isinstance(target, LRScheduler) and not isinstance(target, ReduceLROnPlateau):
        return Closed(target)
    if isinstance(target, generators.KINDS):
        return Generator(target)
    if hasattr(target, "state_dict") and hasattr(target, "load_state_dict"):
        return Part(target)
    if isinstance(target, dict | list | set | collections.deque | torch.Tensor | np.ndarray):
        return Value(target)
    raise UsageError(
        f"{name} is a {type(target).__qualname__}, which ttp cannot restore in place. "
        "Put plain values in a dict, or give the object state_dict and load_state_dict methods."
    )
