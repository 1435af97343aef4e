"""Turns state into bytes and back. Only plain data and tensors pass, so a peer's bytes can never run code."""

import argparse
import collections
import contextlib
import ctypes
import datetime
import decimal
import fractions
import io
import itertools
import math
import mmap
import pathlib
import pickle
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import xxhash
from torch.distributed.tensor import DTensor

from ttp.torch import devices, dtensors

SMALL_BYTES = 64 << 10
_HUGE_PAGE = 2 << 20
_ALIGNMENT = 64  # as torch's own allocator has it

# dtype, shape, dimensions from outermost to innermost in memory, device type
Spec = tuple[str, tuple[int, ...], tuple[int, ...], str]
Assembler = Callable[[torch.Tensor, dtensors.Place], Any]
Read = Callable[[Sequence[torch.Tensor]], list[torch.Tensor]]

_PLAIN_TYPES: frozenset[Any] = frozenset(
    {
        *(bool, int, float, complex, str, list, dict, set, tuple, range, slice),
        *(collections.OrderedDict, collections.Counter, collections.defaultdict, collections.deque),
        *(datetime.date, datetime.datetime, datetime.timedelta, datetime.timezone),
        *(decimal.Decimal, fractions.Fraction, pathlib.PosixPath, argparse.Namespace, types.SimpleNamespace),
        *(torch.Size, torch.device),
    }
)


@dataclass(frozen=True)
class Packed:
    """Small tensors are copied into `blob`. Large ones are referred to, and can be moved in place."""

    blob: bytes
    large: Sequence[torch.Tensor] = ()
    complete: bool = True  # if not, some objects were replaced by their descriptions
    sharded: Sequence[torch.Tensor] = ()  # the DTensors around some of `large`, whose versions alone show a write
    homes: Sequence[str] = ()  # in a copy, the type of device that each of `large` came from

    def device_types(self) -> Sequence[str]:
        return self.homes or ["cpu" if tensor.is_cpu else tensor.device.type for tensor in self.large]

    def specs(self) -> list[Spec]:
        specs = map(spec_of, self.large)
        return [(*spec[:3], home) for spec, home in zip(specs, self.homes, strict=True)] if self.homes else list(specs)

    def cloned(
        self, spent: "Packed | None" = None, room: Callable[[torch.Tensor], torch.Tensor] | None = None
    ) -> "Packed":
        """In the memory of `spent` if it fits, as fresh pages cost more than the copying.

        Otherwise in host memory, or in what `room` gives. With that, a device fills the copy in its own time.
        """
        if spent and list(map(_form, spent.large)) == list(map(_form, self.large)):
            large = list(spent.large)
        else:
            large = [room(tensor) if room else torch.empty_like(tensor, device="cpu") for tensor in self.large]
        if large:
            torch._foreach_copy_(large, list(self.large), non_blocking=room is not None)
        return replace(self, large=large, sharded=(), homes=self.device_types())

    def at_home(self) -> "Packed":
        """A copy of a copy, on the devices of the original."""
        large = [allocate(spec).copy_(tensor) for spec, tensor in zip(self.specs(), self.large, strict=True)]
        return replace(self, large=large, homes=())


def _form(tensor: torch.Tensor) -> object:
    return (tensor.dtype, tensor.shape) if tensor.is_contiguous() else spec_of(tensor)[:3]


def _read(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return devices.Reader()(tensors)


def pack(value: object, *, small_bytes: float = SMALL_BYTES, read: Read | None = _read) -> Packed:
    """`read` brings small tensors to the host. With none, all that are on a device count as large."""
    stream = io.BytesIO()
    pickler = _Pickler(stream, small_bytes, host_only=read is None)
    pickler.dump(value)
    data = torch.cat((read or list)(pickler.small)).numpy().tobytes() if pickler.small else b""
    blob = len(data).to_bytes(8, "little") + data + stream.getvalue()
    return Packed(blob, pickler.large, pickler.complete, pickler.sharded)


def unpack(packed: Packed, assemble: Assembler = dtensors.assemble) -> Any:
    end = 8 + int.from_bytes(packed.blob[:8], "little")
    data = bytearray(memoryview(packed.blob)[8:end])
    return _Unpickler(io.BytesIO(packed.blob[end:]), data, packed.large, assemble).load()


def dumps(value: object) -> bytes:
    return pack(value, small_bytes=math.inf).blob


def loads(blob: bytes) -> Any:
    return unpack(Packed(blob))


def find_obstacle(value: object, path: str) -> str | None:
    """Says where in `value` there is something that cannot be packed."""
    if pack(value, small_bytes=-1).complete:
        return None
    inner = (find_obstacle(item, f"{path}[{key!r}]") for key, item in _children(value))
    return next(filter(None, inner), f"{path} is a {type(value).__module__}.{type(value).__qualname__}")


def _children(value: object) -> Iterator[tuple[object, object]]:
    if isinstance(value, Mapping):
        yield from value.items()
    elif isinstance(value, list | tuple | collections.deque):
        yield from enumerate(value)


def spec_of(tensor: torch.Tensor) -> Spec:
    # The layout is kept because kernels round differently on different ones.
    order = range(tensor.dim())
    if not tensor.is_contiguous():
        order = sorted(order, key=tensor.stride, reverse=True)  # type: ignore[assignment]
    return str(tensor.dtype), tuple(tensor.shape), tuple(order), "cpu" if tensor.is_cpu else tensor.device.type


def extent(tensor: torch.Tensor) -> tuple[object, ...]:
    """Equal for two tensors that show the same memory in the same way."""
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def allocate(spec: Spec) -> torch.Tensor:
    dtype, shape, order, device = spec
    return torch.empty_permuted(shape, order, dtype=_dtype(dtype), device=devices.of_type(device))


def allocate_together(specs: Sequence[Spec]) -> list[torch.Tensor]:
    """Host tensors share huge pages, as faults on small ones would take as long as filling them."""
    ends = list(itertools.accumulate(aligned(size_of(spec)) * (spec[3] == "cpu") for spec in specs))
    if not ends or ends[-1] < _HUGE_PAGE:
        return list(map(allocate, specs))
    memory = mmap.mmap(-1, ends[-1], mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # The kernel may have none.
        memory.madvise(mmap.MADV_HUGEPAGE)
    view, starts = memoryview(memory), [0, *ends[:-1]]
    return [
        view_of(view, at, spec) if spec[3] == "cpu" else allocate(spec) for at, spec in zip(starts, specs, strict=True)
    ]


def aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


def size_of(spec: Spec) -> int:
    return math.prod(spec[1]) * _dtype(spec[0]).itemsize


def view_of(memory: memoryview, start: int, spec: Spec) -> torch.Tensor:
    """In host memory, whatever the device in `spec`."""
    dtype, shape, order, _ = spec
    if not (count := math.prod(shape)):
        return allocate((dtype, shape, order, "cpu"))
    strides, stride = [0] * len(shape), 1
    for dim in reversed(order):
        strides[dim], stride = stride, stride * shape[dim]
    return torch.frombuffer(memory, dtype=_dtype(dtype), count=count, offset=start).as_strided_(shape, strides)


def is_dense(tensor: torch.Tensor) -> bool:
    return tensor.is_contiguous() or tensor.permute(spec_of(tensor)[2]).is_contiguous()


def raw_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """In memory order. A view if the tensor is dense, and otherwise a copy."""
    tensor = tensor.detach()
    if not tensor.is_contiguous():
        tensor = tensor.permute(spec_of(tensor)[2]).contiguous()
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def host_bytes(tensor: torch.Tensor) -> Any:
    """A buffer that is valid while the tensor is. Views cost more than hashing a small tensor does."""
    if tensor.is_cpu and tensor.is_contiguous():
        return (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
    return raw_bytes(tensor).cpu().numpy()


def checksum(values: Iterable[Any]) -> int:
    """Of those that are ordinary tensors, and of this rank's part of DTensors."""
    digest = xxhash.xxh3_64()
    for value in map(dtensors.local, values):
        if type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout is torch.strided:
            for chunk in devices.chunks(raw_bytes(value)) if value.is_cuda and value.numel() else [host_bytes(value)]:
                digest.update(chunk)
    return digest.intdigest()


def _small_tensor(offset: int, spec: Spec) -> None:
    """Stands for the unpickler's method of this name."""


def _large_tensor(index: int) -> None:
    """Stands for the unpickler's method of this name."""


def _sharded(own: torch.Tensor, place: tuple[Any, ...]) -> None:
    """Stands for the unpickler's method of this name."""


def _array(dtype: str, shape: tuple[int, ...], data: bytes, is_scalar: bool) -> Any:
    array = np.frombuffer(data, dtype).reshape(shape).copy()
    return array[()] if is_scalar else array


def _dtype(name: str) -> torch.dtype:
    dtype = vars(torch).get(name.removeprefix("torch."))
    if not isinstance(dtype, torch.dtype):
        raise pickle.UnpicklingError(f"{name} is not a dtype")
    return dtype


def _sparse(indices: torch.Tensor, values: torch.Tensor, shape: tuple[int, ...], coalesced: bool) -> torch.Tensor:
    return torch.sparse_coo_tensor(indices, values, shape, is_coalesced=coalesced, check_invariants=True)


_BUILDERS: frozenset[Any] = frozenset({_small_tensor, _large_tensor, _sharded, _array, _dtype, _sparse})
# Named here and not by module, so that stored bytes outlive a move of the code or of the standard library.
_BY_NAME = {each.__name__: each for each in _PLAIN_TYPES | _BUILDERS}


class _Pickler(pickle.Pickler):
    def __init__(self, stream: io.BytesIO, small_bytes: float, *, host_only: bool) -> None:
        super().__init__(stream, protocol=5)
        self.fast = True  # no memo, so that equal values give equal bytes
        self.small: list[torch.Tensor] = []
        self.large: list[torch.Tensor] = []
        self.sharded: list[torch.Tensor] = []
        self.complete = True
        self._small_bytes, self._host_only, self._offset = small_bytes, host_only, 0
        self._indices: dict[object, int] = {}

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind in (torch.Tensor, torch.nn.Parameter) and value.layout in (torch.strided, torch.sparse_coo):
            return self._reduce_tensor(value)
        if kind in _PLAIN_TYPES or (kind in (type, types.FunctionType) and _BY_NAME.get(value.__name__) is value):
            return NotImplemented
        if kind is DTensor and (place := dtensors.place_of(value)):
            own = dtensors.local(value)
            self.sharded += [value] * (not self._is_small(own))
            return _sharded, (own, tuple(place))
        if kind is torch.dtype:
            return _dtype, (str(value),)
        if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufcSUmM":
            return _array, (value.dtype.str, value.shape, value.tobytes(), kind is not np.ndarray)
        self.complete = False
        return str, (f"<{kind.__qualname__}, which could not be saved>",)

    def _is_small(self, tensor: torch.Tensor) -> bool:
        return tensor.nbytes <= self._small_bytes and (tensor.is_cpu or not self._host_only)

    def _reduce_tensor(self, tensor: torch.Tensor) -> Any:
        if tensor.is_sparse:
            return _sparse, (tensor._indices(), tensor._values(), tuple(tensor.shape), tensor.is_coalesced())
        if self._is_small(tensor):
            if padding := -self._offset % tensor.element_size():  # so that it can be read where it lies
                self.small.append(torch.zeros(padding, dtype=torch.uint8, device="cpu"))
            self.small.append(raw_bytes(tensor))
            self._offset += padding + tensor.nbytes
            return _small_tensor, (self._offset - tensor.nbytes, spec_of(tensor))
        identity = extent(tensor) if tensor.data_ptr() else (id(tensor),)  # tied weights
        if identity not in self._indices:
            self._indices[identity] = len(self.large)
            self.large.append(tensor.detach())
        return _large_tensor, (self._indices[identity],)


class _Unpickler(pickle.Unpickler):
    def __init__(self, stream: io.BytesIO, data: bytearray, large: Sequence[torch.Tensor], assemble: Assembler) -> None:
        super().__init__(stream)

        def small_tensor(offset: int, spec: Spec) -> torch.Tensor:
            tensor = allocate(spec)
            if count := tensor.numel():
                source = torch.frombuffer(data, dtype=tensor.dtype, count=count, offset=offset)
                tensor.as_strided((count,), (1,)).copy_(source)
            return tensor

        self._globals = _BY_NAME | {
            "_small_tensor": small_tensor,
            "_large_tensor": lambda index: large[index],
            "_sharded": lambda own, place: assemble(own, dtensors.Place(*place)),
        }

    def find_class(self, module: str, name: str) -> Any:
        if name not in self._globals:
            raise pickle.UnpicklingError(f"{module}.{name} is not plain data")
        return self._globals[name]
