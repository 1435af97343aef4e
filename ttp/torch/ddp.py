"""Everything that depends on the private side of DistributedDataParallel.

DDP lays its buckets out again after its first backward pass. The layout decides the order of additions, and so the
bits of the gradients, which makes it replicated state like any other.
"""

import array
import functools
import sys
import traceback
import types
import weakref
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

from ttp.errors import UsageError
from ttp.torch.averaging import average
from ttp.torch.plane import DataPlane

_CONSTRUCTOR_STEPS = ("_verify_param_shape_across_processes", "_sync_module_states")
_STOCK_HOOKS = "torch.distributed.algorithms.ddp_comm_hooks.default_hooks"  # which average, with more or less rounding


def in_constructor() -> bool:
    """Whether the running collective is DDP's check of shapes or its broadcast of the first weights."""
    frame: types.FrameType | None = sys._getframe()
    while frame and frame.f_code.co_name not in _CONSTRUCTOR_STEPS:
        frame = frame.f_back
    return frame is not None


def is_calling() -> bool:
    """Whether the running collective is DDP's own. On a device's autograd thread, it has no Python caller."""
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe(1))]
    callers = [name for name in modules if name == __name__ or not name.startswith(("ttp.torch.", "torch._dynamo."))]
    own = ("torch.autograd", "torch.nn.parallel", __name__)
    return not callers or callers[0].startswith(own) or _STOCK_HOOKS in callers


class _NoZeros(TorchDispatchMode):
    """DDP shows its buckets only along with zeros as large as all gradients."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0].new_empty(0) if func is torch.ops.aten.zeros_like.default else func(*args, **kwargs or {})


class Wrappers:
    """All DDP wrappers made during set-up, whether `protect` was given them or the modules inside."""

    def __init__(self, plane: DataPlane) -> None:
        self._plane = plane
        self._made: list[weakref.ref[DistributedDataParallel]] = []
        self._layouts: dict[int, tuple[bytes, bytes, bool]] = {}
        self.all: list[Any] = []
        self._frozen: list[torch.Tensor] = []
        self._hook = torch.nn.modules.module.register_module_module_registration_hook(self._notice)

    def _notice(self, parent: torch.nn.Module, name: str, child: torch.nn.Module) -> None:
        if isinstance(parent, DistributedDataParallel) and name == "module":
            self._made.append(weakref.ref(parent))

    def end_setup(self, protected: Collection[int]) -> None:
        """`protected` has the ids of the protected objects."""
        self._hook.remove()
        self.all = [wrapper for made in self._made if hasattr(wrapper := made(), "reducer")]
        for wrapper in self.all:
            if wrapper.static_graph:
                raise UsageError(
                    "ttp cannot repair a DistributedDataParallel with static_graph=True, whose first step differs "
                    "from the rest. Leave it out; use find_unused_parameters=True if some parameters go unused."
                )
            if any(wrapper._build_params_for_reducer()[1]):
                raise UsageError("ttp cannot read DDP's buckets when gradients are sparse. Use sparse=False.")
            for _, state in wrapper._comm_hooks:
                if not (state is None or isinstance(state, torch.distributed.ProcessGroup) or id(state) in protected):
                    raise UsageError(
                        f"a DDP communication hook has state ({type(state).__name__}) that is not protected. "
                        "Pass it to job.protect with per_rank=True, or use a hook without state."
                    )
            if wrapper.process_group.size() == self._plane.world_size:
                self._frozen += [each for each in wrapper._module_parameters if not each.requires_grad]
        self.settle()

    def parameters(self) -> list[torch.Tensor]:
        """Those that DDP keeps equal on all ranks."""
        return [parameter for wrapper in self.all for parameter in wrapper._module_parameters]

    def unaveraged(self) -> list[torch.Tensor]:
        """The gradients of parameters that were frozen when DDP was made, which it never averages."""
        return [parameter.grad for parameter in self._frozen if parameter.grad is not None]

    def obstacle(self) -> str:
        """To shrinking, which averages the gradients without DDP."""
        hooks = [hook for wrapper in self.all for hook, _ in wrapper._comm_hooks]
        own = any(getattr(hook, "__module__", "") != _STOCK_HOOKS for hook in hooks)
        return "its DDP model has a communication hook" * (
            own or any(hasattr(each, "buffer_hook") for each in self.all)
        )

    def settle(self) -> None:
        """Does now the new layout that DDP would do at its next forward pass, so that none is left pending."""
        for wrapper in self.all:
            if not wrapper._has_rebuilt_buckets and wrapper.reducer._rebuild_buckets():
                wrapper._has_rebuilt_buckets = True

    def inexact_when_new(self) -> str:
        """DDP divides a gradient that is a view of its bucket, and multiplies any other by the reciprocal."""
        for wrapper in (each for each in self.all if each.process_group.size().bit_count() > 1):
            kept = any(parameter.grad is not None for parameter in wrapper.parameters())
            if kept and wrapper.gradient_as_bucket_view and wrapper.find_unused_parameters:
                return "gradients that are kept as views of DDP's buckets round differently for one step"
        return ""

    def state_dict(self) -> dict[int, Any]:
        return {i: (self._layout(i), wrapper.require_forward_param_sync) for i, wrapper in enumerate(self.all)}

    def load_state_dict(self, state: dict[int, Any]) -> None:
        for index, wrapper in enumerate(self.all):
            (order, sizes, final), wrapper.require_forward_param_sync = state[index]
            reducer = wrapper.reducer
            reducer._reset_state()
            # The reducer takes its layout from two broadcasts.
            answers = [[*array.array("i", order), len(sizes) // 4], list(array.array("i", sizes))]
            with self._plane.answering([torch.tensor(answer, dtype=torch.int32) for answer in answers]):
                reducer._push_all_rebuilt_params()
                reducer._rebuild_buckets()
            if not final:
                reducer._reset_state()
            wrapper._has_rebuilt_buckets = final
            self._layouts[index] = (order, sizes, final)

    def _layout(self, index: int) -> tuple[bytes, bytes, bool]:
        wrapper = self.all[index]
        if index not in self._layouts or self._layouts[index][2] != wrapper._has_rebuilt_buckets:
            with _NoZeros():  # type: ignore[no-untyped-call]
                buckets = [bucket.parameters() for bucket in wrapper.reducer._get_zeros_like_grad_buckets()]
            # As the reducer numbered them when it was made, whichever have been frozen since.
            reduced = {id(parameter) for bucket in buckets for parameter in bucket}
            numbers = {
                key: n for n, key in enumerate(filter(reduced.__contains__, map(id, wrapper.module.parameters())))
            }
            order = array.array("i", [numbers[id(parameter)] for bucket in buckets for parameter in bucket])
            sizes = array.array("i", map(len, buckets))
            self._layouts[index] = (order.tobytes(), sizes.tobytes(), wrapper._has_rebuilt_buckets)
        return self._layouts[index]


class LocalPasses:
    """While it is open, DDP leaves gradients where they are made.

    Before a forward pass DDP gives every rank the buffers of rank 0. The first rank that a process plays takes part in
    that, and the others get the same values at the same passes.
    """

    def __init__(self, wrappers: Sequence[Any], *, repeated: bool) -> None:
        self._wrappers, self._repeated = wrappers, repeated
        self._broadcasts: list[tuple[Any, list[torch.Tensor]]] = []  # for each forward pass
        self._replaying: Iterator[tuple[Any, list[torch.Tensor]]] | None = None
        self._will_broadcast = {wrapper: wrapper.require_forward_param_sync for wrapper in wrappers}
        self._synchronising: dict[Any, list[bool]] = {wrapper: [] for wrapper in wrappers}  # for each training pass
        for wrapper in wrappers:  # Hooks would miss a call of `forward`.
            vars(wrapper)["_pre_forward"] = torch.compiler.disable(functools.partial(self._before, wrapper))
            vars(wrapper)["_post_forward"] = torch.compiler.disable(functools.partial(self._after, wrapper))

    @property
    def half_synchronised(self) -> bool:
        return any(any(passes) and not passes[-1] for passes in self._synchronising.values())

    def end_first_turn(self) -> None:
        pass

    def average(self) -> bool:
        """The gradients that DDP would have averaged, if any."""
        due = [p for wrapper, passes in self._synchronising.items() if any(passes) for p in wrapper._module_parameters]
        average(due, torch.distributed.group.WORLD)
        return bool(due)

    def repeat(self) -> None:
        self._replaying = iter(self._broadcasts)

    def close(self) -> None:
        for wrapper in self._wrappers:
            del vars(wrapper)["_pre_forward"], vars(wrapper)["_post_forward"]
            wrapper.require_forward_param_sync = self._will_broadcast[wrapper]
            if wrapper.find_unused_parameters:  # or the next synchronised pass would count these
                wrapper.reducer._get_local_used_map().zero_()

    def _before(self, wrapper: Any, /, *inputs: Any, **keywords: Any) -> Any:
        if self._replaying is None:
            wrapper.require_forward_param_sync = self._will_broadcast[wrapper]
            if due := wrapper.will_sync_module_buffers():
                wrapper._sync_buffers()
            kept = [buffer.clone() for buffer in wrapper.modules_buffers] if due and self._repeated else []
            self._broadcasts.append((wrapper, kept))
            self._will_broadcast[wrapper] = torch.is_grad_enabled() and wrapper.require_backward_grad_sync
            self._synchronising[wrapper] += [wrapper.require_backward_grad_sync] * torch.is_grad_enabled()
        elif (broadcast := next(self._replaying, None)) and broadcast[0] is wrapper and broadcast[1]:
            wrapper._assign_modules_buffers()
            for buffer, value in zip(wrapper.modules_buffers, broadcast[1], strict=True):
                buffer.data.copy_(value)
        wrapper.require_forward_param_sync = False
        with wrapper.no_sync():
            return type(wrapper)._pre_forward(wrapper, *inputs, **keywords)

    def _after(self, wrapper: Any, output: Any) -> Any:
        with wrapper.no_sync():
            return type(wrapper)._post_forward(wrapper, output)
