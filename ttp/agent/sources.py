"""The program's own code as it was at the start, so that a replacement weeks later runs what its peers run."""

import contextlib
import marshal
import os
import sys
import types
from collections.abc import Iterable, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from typing import Self


class Sources:
    """A finder for `sys.meta_path`."""

    def __init__(self, texts: dict[str, bytes]) -> None:
        self._texts = texts
        self.code: dict[str, types.CodeType] = {}
        for file, text in texts.items():
            with contextlib.suppress(SyntaxError, ValueError):  # The program will report it.
                self.code[file] = compile(text, file, "exec", dont_inherit=True)

    @classmethod
    def read(cls, files: Iterable[Path]) -> Self:
        texts = {}
        for file in map(Path.absolute, files):
            with contextlib.suppress(OSError):
                texts[str(file)] = file.read_bytes()
        return cls(texts)

    def bequeath(self) -> int:
        """Returns a descriptor for `inherit`, in the interpreter that is to replace this one."""
        with open(os.memfd_create("ttp-sources", 0), "wb", closefd=False) as file:
            marshal.dump(self._texts, file)
            file.seek(0)
            return file.fileno()

    @classmethod
    def inherit(cls, descriptor: int) -> Self:
        with open(descriptor, "rb") as file:
            return cls(marshal.load(file))

    def install(self) -> None:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), self)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: types.ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target)
        if spec and spec.origin in self.code:
            spec.loader = _Loader(name, spec.origin, self.code[spec.origin])
        return spec


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: str, code: types.CodeType) -> None:
        super().__init__(name, path)
        self._code = code

    def get_code(self, fullname: str) -> types.CodeType:
        return self._code
