"""Publishes, verifies and prunes checkpoints. What is inside one, beside the manifest, is the savers' business."""

import contextlib
import hashlib
import json
import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from ttp.errors import DamagedCheckpoint, UsageError

FORMAT = 1
MANIFEST = "ttp-manifest.json"
_PARTIAL, _REMOVED = ".partial-", ".removed"


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    step: int
    world_size: int
    inexact: str


def final_path(directory: Path, step: int) -> Path:
    return directory / f"step-{step:09d}"


def staging_path(directory: Path, step: int, generation: int, attempt: int = 0) -> Path:
    return directory / f"{_PARTIAL}{generation:09d}-{attempt:020d}-{step:012d}"


def steps(directory: Path) -> list[int]:
    """Of all that were published, oldest first."""
    numbers = (path.name.removeprefix("step-") for path in directory.glob("step-*"))
    return sorted(int(n) for n in numbers if n.isdecimal() and final_path(directory, int(n)).name == f"step-{n}")


def remove_partial(directory: Path, before: Path | None = None) -> None:
    """A later one is left alone, as the caller may be a process that was frozen for a while."""
    for path in directory.glob(f"{_REMOVED}*"):
        shutil.rmtree(path, ignore_errors=True)
    for path in directory.glob(f"{_PARTIAL}*"):
        if before is None or path.name < before.name:
            remove(path)


def remove(path: Path) -> None:
    """Out of sight first, so that nobody takes what is left of it for a checkpoint."""
    with contextlib.suppress(OSError):
        shutil.rmtree(path.rename(path.with_name(f"{_REMOVED}{os.getpid()}{path.name}")), ignore_errors=True)


def seal(staging: Path, step: int, world_size: int, inexact: str) -> None:
    """Adds the manifest and makes everything durable."""
    files = {
        str(path.relative_to(staging)): {"size": path.stat().st_size, "xxh3": _digest(path)}
        for path in sorted(staging.rglob("*"))
        if path.is_file()
    }
    manifest = {"format": FORMAT, "step": step, "world_size": world_size, "inexact": inexact, "files": files}
    (staging / MANIFEST).write_text(json.dumps(manifest | {"xxh3": _digest_manifest(manifest)}, indent=1))
    for path in [*staging.rglob("*"), staging]:
        _sync(path)


def publish(staging: Path, final: Path) -> None:
    # A resumed job may stop again before it has gone any further.
    if final.exists():
        with contextlib.suppress(DamagedCheckpoint):
            verify(final)
            remove(staging)
            return
        remove(final)
    staging.rename(final)
    _sync(final.parent)


def prune(directory: Path, published: int, keep: int) -> None:
    """Removes only what is older than a whole checkpoint that was just published."""
    kept = 0
    for step in reversed([step for step in steps(directory) if step <= published]):
        path = final_path(directory, step)
        try:
            verify(path, contents=False)
            whole = True
        except DamagedCheckpoint:
            whole = False
        except UsageError:
            continue
        if kept >= keep or (kept and not whole):
            remove(path)
        kept += whole


def last_published(directory: Path) -> Path | None:
    """Those saved with no majority count too. It is not verified."""
    places = [*_sides(directory), directory]
    found = [(step, order, final_path(place, step)) for order, place in enumerate(places) for step in steps(place)]
    return max(found)[2] if found else None


def gather(directory: Path, newest_step: int) -> tuple[Checkpoint | None, list[str]]:
    """Moves in the newest of those saved with no majority, if it is newer. Also says what is wrong with newer ones."""
    sides = {side: newest(side) for side in reversed(_sides(directory))}
    found = [each for each, _ in sides.values() if each and each.step > newest_step]
    best = max(found, key=lambda each: (each.step, not each.inexact), default=None)
    if best:
        publish(best.path, final_path(directory, best.step))
    problems = []
    for side, (_, damaged) in sides.items():
        if max(steps(side), default=-1) > (best.step if best else newest_step):
            problems += damaged
        else:
            remove(side)
    return best, problems


def _sides(directory: Path) -> list[Path]:
    """In the order of their terms."""
    terms = {path: re.fullmatch(r"term-([0-9]+)-[0-9a-f]+", path.name) for path in directory.glob("term-*")}
    return [path for _, path in sorted((int(match[1]), path) for path, match in terms.items() if match)]


def newest(directory: Path) -> tuple[Checkpoint | None, list[str]]:
    """The newest good checkpoint, and what is wrong with each newer one."""
    problems: list[str] = []
    for step in reversed(steps(directory)):
        try:
            return verify(final_path(directory, step)), problems
        except DamagedCheckpoint as problem:
            problems.append(str(problem))
    return None, problems


def verify(path: Path, *, contents: bool = True) -> Checkpoint:
    try:
        manifest = json.loads((path / MANIFEST).read_bytes())
        if manifest.pop("xxh3") != _digest_manifest(manifest):  # Every format has this, so damage never looks new.
            raise ValueError
        if manifest["format"] > FORMAT:
            raise UsageError(f"{path} has format {manifest['format']}, from a newer ttp. Upgrade ttp to resume it.")
        if final_path(path.parent, manifest["step"]) != path:
            raise ValueError
        for name, expected in manifest["files"].items():
            if (size := (path / name).stat().st_size) != expected["size"]:
                raise DamagedCheckpoint(f"{path / name} has {size} bytes, and should have {expected['size']}")
            if contents and _digest(path / name) != expected["xxh3"]:
                raise DamagedCheckpoint(f"{path / name} has the wrong checksum")
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError) as error:
        raise DamagedCheckpoint(f"{error.filename} is missing") from None
    except OSError as error:  # It may be whole, and going back further would lose its steps.
        raise UsageError(
            f"cannot read {error.filename or path}: {error.strerror}. Make it readable, or move it away."
        ) from None
    except (ValueError, KeyError, TypeError, AttributeError):
        raise DamagedCheckpoint(f"{path / MANIFEST} is corrupt, or is that of another step") from None
    return Checkpoint(path, manifest["step"], manifest["world_size"], manifest["inexact"])


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()


def _digest_manifest(manifest: dict[str, Any]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(manifest, sort_keys=True).encode())


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
