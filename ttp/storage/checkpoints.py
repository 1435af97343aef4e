"""Publishes and finds checkpoint directories. What is inside them, beside the manifest, is the savers' business."""

import json
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from ttp.errors import UsageError

FORMAT = 1
MANIFEST = "ttp-manifest.json"


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    step: int
    world_size: int
    inexact: str


def final_path(directory: Path, step: int) -> Path:
    return directory / f"step-{step:09d}"


def staging_path(directory: Path, step: int, generation: int) -> Path:
    return directory / f".partial-{step}-{generation}"


def remove_partial(directory: Path, keep: Path | None = None) -> None:
    for path in set(directory.glob(".partial-*")) - {keep}:
        shutil.rmtree(path, ignore_errors=True)


def seal(staging: Path, step: int, world_size: int, inexact: str) -> None:
    """Adds the manifest and makes everything durable."""
    files = {str(path.relative_to(staging)): path.stat().st_size for path in staging.rglob("*") if path.is_file()}
    manifest = {"format": FORMAT, "step": step, "world_size": world_size, "inexact": inexact, "files": files}
    (staging / MANIFEST).write_text(json.dumps(manifest, indent=1))
    for path in [*staging.rglob("*"), staging]:
        _sync(path)


def publish(staging: Path, final: Path) -> None:
    # A resumed job may fail again before it has gone any further.
    superseded = staging.with_name(f"{staging.name}-old")
    if final.exists():
        if _is_whole(final):
            shutil.rmtree(staging)
            return
        final.rename(superseded)
    staging.rename(final)
    _sync(final.parent)
    shutil.rmtree(superseded, ignore_errors=True)


def newest(directory: Path) -> tuple[Checkpoint | None, list[Path]]:
    """The newest whole checkpoint, and the newer ones that are damaged."""
    damaged: list[Path] = []
    for path in sorted(directory.glob("step-" + "[0-9]" * 9), reverse=True):
        if _is_whole(path):
            manifest = json.loads((path / MANIFEST).read_text())
            return Checkpoint(path, manifest["step"], manifest["world_size"], manifest["inexact"]), damaged
        damaged.append(path)
    return None, damaged


def _is_whole(path: Path) -> bool:
    try:
        manifest = json.loads((path / MANIFEST).read_text())
        if manifest["format"] > FORMAT:
            raise UsageError(f"{path} has format {manifest['format']}, from a newer ttp. Upgrade ttp to resume it.")
        return all((path / name).stat().st_size == size for name, size in manifest["files"].items())
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return False


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
