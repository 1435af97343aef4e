"""Does a program's imports once, ahead of time, where that cannot change what the program does."""

import ast
import contextlib
import importlib
import os
import re
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from unittest import mock

from ttp.agent.spec import RANK_VARIABLES, Program

# Every optimizer imports the first of these, which takes longer than torch itself.
_COMPANIONS = {"torch": ("torch._dynamo", "torch.nn.parallel", "torch.utils.data", "numpy.random")}
_CHANGES_ENVIRONMENT = re.compile(
    r"environ\[.*\] *\|?= |environ\.(setdefault|update|pop)\b|putenv|dotenv\(|monkey\.|monkey_patch"
)


class NotShareable(Exception):
    """Importing this module did something that each rank must do for itself."""


def import_root(program: Program) -> str:
    """What Python would put first on `sys.path`."""
    return os.path.dirname(os.path.realpath(program.target)) if program.kind == "script" else os.getcwd()


def preload(program: Program, limit: int) -> None:
    """Imports the program's first `limit` libraries. `NotShareable` carries the limit to start afresh with."""
    if program.kind == "executable":
        return
    root, seen = import_root(program), set[Path]()
    if program.kind == "script":
        found = _scan(Path(program.target), root, seen)
    else:
        found = _follow(f"{program.target}.__main__", root, seen)
    for index, name in enumerate(found):
        if name is None or index == limit:
            return
        # If this fails, the program will meet the error itself and report it in its own way.
        with _watching_for_ranks() as reads, contextlib.suppress(Exception, SystemExit):
            for module in (name, *_COMPANIONS.get(name.partition(".")[0], ())):
                importlib.import_module(module)
        torch = sys.modules.get("torch")
        if reads or len(sys._current_frames()) > 1 or (torch and torch.cuda.is_initialized()):
            raise NotShareable(index)


def _scan(file: Path, root: str, seen: set[Path]) -> Iterator[str | None]:
    """Libraries in the order of their import. None marks code that may configure the imports after it."""
    if file in seen:
        return
    seen.add(file)
    try:
        statements = ast.parse(file.read_bytes()).body
    except (OSError, SyntaxError, ValueError):
        yield None
        return
    for statement in statements:
        match statement:
            case ast.Import(names):
                for alias in names:
                    yield from _follow(alias.name, root, seen)
            case ast.ImportFrom(module, names, level):
                base = str(file.parents[level - 1]) if level else root
                if module:
                    yield from _follow(module, base, seen)
                for alias in names:
                    yield from _follow(f"{module}.{alias.name}" if module else alias.name, base, seen, library=False)
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                pass
            case _ if _CHANGES_ENVIRONMENT.search(ast.unparse(statement)):
                yield None


def _follow(name: str, root: str, seen: set[Path], *, library: bool = True) -> Iterator[str | None]:
    """The program's own modules are read and never run: they may depend on the rank in any way."""
    search, spec = [root], None
    for part in name.split("."):
        found: ModuleSpec | None = PathFinder.find_spec(part, search)
        if found is None or (spec is None and found.origin is None and PathFinder.find_spec(part)):
            break
        spec, search = found, list(found.submodule_search_locations or ())
        if spec.origin and spec.origin.endswith(".py") and part != "ttp":
            yield from _scan(Path(spec.origin), root, seen)
    if library and (spec is None or name.partition(".")[0] == "ttp") and not name.endswith(".__main__"):
        yield name


@contextlib.contextmanager
def _watching_for_ranks() -> Iterator[list[str]]:
    reads: list[str] = []
    original = type(os.environ).__getitem__

    def watched(environment: "os._Environ[str]", name: str) -> str:
        if name in RANK_VARIABLES:
            reads.append(name)
        return original(environment, name)

    with mock.patch.object(type(os.environ), "__getitem__", watched):
        yield reads
