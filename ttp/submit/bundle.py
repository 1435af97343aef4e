"""What travels to the nodes: the description, and one archive of the files that are shipped.

The user's arguments and variables are only ever in here, so no shell or manifest can take them for anything but text.
"""

import contextlib
import io
import json
import os
import shutil
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

from ttp.errors import UsageError
from ttp.storage.task_book import TaskBook
from ttp.submit.description import Description

JOB, ARCHIVE = "job.json", "files.zip"
CONFIG = "ttp-config.toml"  # in the archive
FORMAT = 1
MAX_BYTES = 96 << 20  # Ray takes 100 MiB
_Member = tuple[str, int, Callable[[], bytes]]  # name, size and reader


@dataclass(frozen=True)
class Bundle:
    name: str  # the job's, and a random part
    job: Description
    archive: bytes = b""
    script_is_shipped: bool = False

    @property
    def home(self) -> Path:
        return Path(self.job.run_dir, "submissions", self.name)

    def book(self, attempt: int) -> TaskBook:
        return TaskBook(self.home / f"tasks-{attempt}")

    def text(self) -> str:
        job = self.job.model_dump(exclude_defaults=True)
        fields = {"format": FORMAT, "name": self.name, "script_is_shipped": self.script_is_shipped, "job": job}
        return json.dumps(fields, indent=1) + "\n"

    def as_comment(self) -> str:
        names = zipfile.ZipFile(io.BytesIO(self.archive)).namelist()
        text = f"{JOB}:\n{self.text()}{ARCHIVE}: {json.dumps(names)}"
        return "".join(f"# {line}\n" for line in text.split("\n"))

    def write(self, directory: Path) -> None:
        (directory / JOB).write_text(self.text())
        (directory / ARCHIVE).write_bytes(self.archive)

    @classmethod
    def parse(cls, text: str) -> Self:
        """Without its archive."""
        fields = json.loads(text)
        if fields["format"] > FORMAT:
            raise UsageError("the job was submitted by a newer ttp. Install the same version here.")
        return cls(fields["name"], Description(**fields["job"]), script_is_shipped=fields["script_is_shipped"])

    def unpack(self, directory: Path) -> Path:
        """Into the run directory, where nothing cleans it away during a long job. Returns where the files are."""
        files, staging = self.home / "files", self.home / f"files.{os.urandom(4).hex()}"
        if not files.exists():
            try:
                staging.mkdir(parents=True)
                shutil.unpack_archive(directory / ARCHIVE, staging)
                staging.rename(files)
            except OSError as error:
                shutil.rmtree(staging, ignore_errors=True)
                if not files.exists():  # Another task may have been quicker.
                    remedy = "Give a --run-dir that all nodes can write to."
                    raise UsageError(f"cannot write in {self.home}: {error.strerror}. {remedy}") from None
        return files


def pack(py_files: Iterable[Path], named: dict[str, Path]) -> bytes:
    """Whatever could be imported from `py_files` can be from the archive's root."""
    buffer, origins, total = io.BytesIO(), dict[str, Path](), 0
    sources = [*((path, None) for path in dict.fromkeys(py_files)), *((path, name) for name, path in named.items())]
    with zipfile.ZipFile(buffer, "w") as archive:
        for path, own_name in sources:
            with _explaining(path):
                for name, size, read in [_file(path, own_name)] if own_name else _members(path):
                    if name in origins and archive.read(name) != read():
                        raise UsageError(f"both {origins[name]} and {path} have {name}. Ship only one of them.")
                    if (total := total + size) > MAX_BYTES:
                        raise UsageError(
                            f"with {path}, over {MAX_BYTES >> 20} MiB would be shipped. Install it instead."
                        )
                    if name not in origins:
                        archive.writestr(zipfile.ZipInfo(name), read(), zipfile.ZIP_DEFLATED)
                    origins[name] = path
    return buffer.getvalue()


def _members(path: Path) -> Iterator[_Member]:
    if path.is_dir():
        for file in sorted(path.rglob("*")):
            parts = file.relative_to(path).parts
            if file.is_file() and not any(part == "__pycache__" or part.startswith(".") for part in parts):
                yield _file(file, "/".join((path.resolve().name, *parts)))
    elif path.suffix.lower() in (".zip", ".whl"):
        with zipfile.ZipFile(path) as archive:
            for info in (each for each in archive.infolist() if not each.is_dir()):
                yield info.filename.replace("\\", "/"), info.file_size, partial(archive.read, info)
    elif path.suffix == ".py" or not path.exists():
        yield _file(path, path.name)
    else:
        raise UsageError(f"{path} could not be imported. Give --py-files a .py, .zip or .whl file, or a package.")


def _file(path: Path, name: str) -> _Member:
    return name, path.stat().st_size, path.read_bytes


@contextlib.contextmanager
def _explaining(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"cannot ship {error.filename or path}: {error.strerror}. Check the path.") from None
    except (zipfile.BadZipFile, zlib.error, RuntimeError, EOFError, UnicodeError) as error:
        raise UsageError(f"cannot ship {path}: {error}. Make it a plain zip file, with names in UTF-8.") from None
