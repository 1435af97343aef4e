"""The program's own code as it was at the start, so that a replacement weeks later runs what its peers run."""

import contextlib
import sys
import types
from collections.abc import Iterable, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path


class Sources:
    """A finder for `sys.meta_path`."""

    def __init__(self, files: Iterable[Path]) -> None:
        self.code: dict[str, types.CodeType] = {}
        for file in map(Path.absolute, files):
            with contextlib.suppress(OSError, SyntaxError, ValueError):  # The program will report it.
                self.code[str(file)] = compile(file.read_bytes(), file, "exec", dont_inherit=True)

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
